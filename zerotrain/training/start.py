"""From a config to a running trainer. Nothing in the run folder changes until every check has passed."""

import contextlib
import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path

from zerotrain.checkpoint import store
from zerotrain.checkpoint.load import load_checkpoint, load_weights, open_weights
from zerotrain.checkpoint.sources import CheckpointSource
from zerotrain.config.resolving import to_json
from zerotrain.config.schema import Config
from zerotrain.errors import InputError
from zerotrain.runtime import console, ranks
from zerotrain.training import provenance, summary
from zerotrain.training.evaluation import Evaluator
from zerotrain.training.hooks import Hooks
from zerotrain.training.job import Job, Progress, build_seeded
from zerotrain.training.run_folder import WEIGHTS, RunFolder, default_folder, run_of
from zerotrain.training.sparsity import Sparsity
from zerotrain.training.trainer import Trainer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    """`finished` is False after a stop signal. `scores` are those of the last evaluation that this call ran."""

    work_dir: Path
    step: int
    finished: bool
    scores: dict[str, float]


def train(config: Config, name: str, resume: bool | Path = False, finetune: Path | None = None) -> TrainResult:
    """Train on a joined rank. `name` names the run folder if the config does not."""
    resume = resume.absolute() if isinstance(resume, Path) else resume
    if isinstance(resume, Path) and not resume.is_dir():
        raise InputError(f"--resume {resume}: there is no such checkpoint or run folder.")
    path = _choose_folder(config, name, resume)
    in_place = resume is True or (isinstance(resume, Path) and run_of(resume).resolve() == path.resolve())
    with contextlib.closing(RunFolder(path, may_hold_a_run=in_place)) as folder:
        source = _find_checkpoint(folder.path, resume)
        weights = open_weights(finetune) if finetune and source is None else None
        evaluator = Evaluator(config) if config.data.val is not None else None
        hooks = [build_seeded(config, spec, f"hooks[{i}]") for i, spec in enumerate(config.hooks)]
        job = Job(config, Progress(**source.manifest.progress) if source else None)
        with contextlib.closing(job.engine):
            if config.sparsity:
                hooks.insert(0, Sparsity(config.sparsity, job.engine.state, config.train.seed, bool(weights or source)))
            trainer = Trainer(job, evaluator, Hooks(hooks), folder.path)
            if source:
                _resume(trainer, source)
            elif weights:
                load_weights(job.engine.state, weights, strict=False)
            del source, weights
            return _run(trainer, folder)


def _choose_folder(config: Config, name: str, resume: bool | Path) -> Path:
    if config.work_dir:
        return Path(config.work_dir)
    if isinstance(resume, Path) and not store.is_checkpoint(run_of(resume)):
        return run_of(resume)
    return default_folder(name, resuming=resume is True)


def _find_checkpoint(folder: Path, resume: bool | Path) -> CheckpointSource | None:
    if resume is False:
        return None
    source = store.open_sound(folder if resume is True else resume)
    if source is None and resume is not True:
        raise InputError(f"--resume {resume}: it holds no checkpoint.")
    if source is None and (folder / WEIGHTS).exists():
        raise InputError(f"{folder} holds a finished run but no checkpoint. Use --finetune, with another --work-dir.")
    return source


def _resume(trainer: Trainer, source: CheckpointSource) -> None:
    job = trainer.job
    if job.progress.step > job.total_steps:
        raise InputError(f"{source.path} is already past step {job.total_steps}. Raise --steps.")
    trainer.hooks.load_state_dict(load_checkpoint(job.engine, source))
    now, saved = to_json(job.config), source.manifest.config
    changed = [key for key in ("model", "data", "optimizer", "schedule", "sparsity") if now[key] != saved.get(key)]
    changed += ["train.seed"] if now["train"]["seed"] != source.manifest.random["seed"] else []
    if changed:
        log.warning(f"The config differs from the checkpoint's in: {', '.join(changed)}. The new values apply.")


def _run(trainer: Trainer, folder: RunFolder) -> TrainResult:
    job, progress = trainer.job, trainer.progress
    console.log_to(folder.path / "logs" / f"rank{ranks.rank()}.log")
    description = summary.describe_run(job)
    folder.write_json("run.json", description)
    folder.write_json("config.json", to_json(dataclasses.replace(job.config, work_dir=None)))
    if ranks.rank() == 0:
        store.clear_future(folder.path, progress.step)
        objects = [job.engine.model, job.dataset]
        provenance.record_start(folder.path / "starts" / f"step_{progress.step:08d}", job.config.import_paths, objects)
    ranks.barrier()
    log.info(summary.start_block(job, description, folder.path))
    finished = trainer.train()
    ending = {"finished": finished, "last_step": progress.step, "best_step": progress.best_step}
    folder.write_json("run.json", description | ending)
    if finished:
        log.info(f"Finished at step {progress.step}. The weights are in {summary.shown(folder.path / WEIGHTS)}.")
    return TrainResult(folder.path, progress.step, finished, trainer.scores)
