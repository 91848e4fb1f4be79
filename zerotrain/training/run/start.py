"""From a config to a running trainer. Nothing in the run folder changes until every check has passed."""

import contextlib
import dataclasses
import logging
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zerotrain import outputs
from zerotrain.checkpoint import store
from zerotrain.checkpoint.sources import CheckpointSource
from zerotrain.checkpoint.store import WEIGHTS
from zerotrain.config.read.resolving import to_json, variables_checksums
from zerotrain.config.schema import Config
from zerotrain.engine.state.loading import load_weights
from zerotrain.errors import InputError
from zerotrain.runtime import console
from zerotrain.runtime.faults import watchdog
from zerotrain.runtime.mesh import ranks
from zerotrain.training.evaluation.evaluator import Evaluator
from zerotrain.training.hooks import Hooks
from zerotrain.training.job.building import build_seeded
from zerotrain.training.job.job import Job
from zerotrain.training.run import data_checks, provenance, resuming, summary
from zerotrain.training.run.sparsity import Sparsity
from zerotrain.training.run.trainer import Trainer
from zerotrain.training.run_folder import ledger
from zerotrain.training.run_folder.folder import RunFolder, default_folder, run_of, shown
from zerotrain.utils.phrases import some
from zerotrain.weights.choice import Choice

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    """What `zerotrain.train` returns.

    Attributes:
        work_dir: The run folder.
        step: The steps done, those before a resume included.
        finished: False if a stop signal came before the end.
        scores: Those of the last evaluation that this call ran.

    Example:
        if result.finished:
            weights = safetensors.torch.load_file(result.work_dir / "model.safetensors")
    """

    work_dir: Path
    step: int
    finished: bool
    scores: dict[str, float]


def train(
    config: Config,
    name: str,
    resume: bool | Path = False,
    finetune: Path | None = None,
    choice: Choice | None = None,
    overwrite: bool = False,
    config_files: Sequence[str | Path] = (),
) -> TrainResult:
    """Train on a joined rank. `name` names the run folder if the config does not. `config_files` gave the config."""
    choice = choice or Choice()
    if finetune is None and (choice.rename or choice.exclude):
        raise InputError("--rename and --exclude say how to read the weights of --finetune. Give that too.")
    resume = resume.absolute() if isinstance(resume, Path) else resume
    if isinstance(resume, Path) and not resume.is_dir():
        raise InputError(f"--resume {resume}: there is no such checkpoint or run folder.")
    path = _choose_folder(config, name, resume)
    in_place = resume is True or (isinstance(resume, Path) and run_of(resume).resolve() == path.resolve())
    inputs = _inputs(config, config_files, finetune)
    with contextlib.closing(RunFolder(path, in_place, inputs, overwrite)) as folder:
        source = _find_checkpoint(folder.path, resume)
        config, progress = resuming.starting_point(config, name, source) if source else (config, None)
        weights = store.open_weights(finetune, wanted=choice.first_parts) if finetune and source is None else None
        evaluator = Evaluator(config) if config.data.val is not None else None
        hooks = Hooks([build_seeded(config, spec, f"hooks[{i}]") for i, spec in enumerate(config.hooks)])
        job = Job(config, progress, weights.classes if weights else None)
        with contextlib.closing(job.engine):
            job.progress.id = job.progress.id or ranks.broadcast_object(uuid.uuid4().hex)
            job.progress.variables = variables_checksums(job.config, job.progress.id)
            validation = evaluator.use_classes(job.progress.classes) if evaluator else {}
            datasets = {"data.train": job.dataset} | validation
            contents = data_checks.survey_all(datasets)
            geometry = data_checks.for_training(
                config, job.engine.model, datasets, source or weights, job.progress.began_with > 1
            )
            if config.sparsity:
                hooks.built_in = [
                    Sparsity(config.sparsity, job.engine.state, config.train.seed, bool(weights or source))
                ]
            trainer = Trainer(job, evaluator, hooks, folder)
            trainer.saver.geometry = geometry
            taken = None
            superseded = resuming.Superseded()
            if source:
                superseded = resuming.resume(trainer, source)
                taken = ledger.description(run_of(source.path)).get("finetune")
            elif weights:
                _say_if_classes_differ(weights.classes, job.progress.classes)
                taken = {"path": str(weights.path)} | load_weights(job.engine.state, weights, False, choice).record()
            trainer.saver.starts_from(source.path if source else None)
            del source, weights
            return _run(trainer, folder, taken, contents, superseded)


def _inputs(config: Config, config_files: Sequence[str | Path], finetune: Path | None) -> Iterator[str | Path]:
    yield from config_files
    yield from outputs.named_paths(config.model, config.data, config.evaluation.metric)
    if finetune:
        yield finetune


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
    if source is None and (folder / WEIGHTS).exists() and ledger.holds_a_run(folder):
        raise InputError(f"{folder} holds a finished run but no checkpoint. Use --finetune, with another --work-dir.")
    return source


def _say_if_classes_differ(learned: list[str] | None, wanted: list[str] | None) -> None:
    if learned and wanted and learned != wanted:
        log.warning(f"The weights have learned the classes {some(learned)}. This run teaches them {some(wanted)}.")


def _run(
    trainer: Trainer, folder: RunFolder, taken: Any, contents: list[str], superseded: resuming.Superseded
) -> TrainResult:
    job = trainer.job
    progress = trainer.progress
    watch = watchdog.current()
    description = summary.describe_run(job) | {"finetune": taken}
    watch.describe_saves = trainer.saver.__str__
    with _saying_what_stands(trainer):
        _record_start(job, folder, description, superseded)
        log.info("\n".join([summary.start_block(job, description, folder.path), *contents]))
        finished = trainer.train()
        ending = {"finished": finished, "last_step": progress.step, "best_step": progress.best_step}
        folder.write_json(ledger.DESCRIPTION, description | ending | {"bad_samples": progress.bad_samples})
    if progress.bad_samples:
        log.warning(f"Samples that could not be read were replaced {progress.bad_samples} times. The log names them.")
    if finished:
        log.info(f"Finished at step {progress.step}. The weights are in {shown(folder.path / WEIGHTS)}.")
    return TrainResult(folder.path, progress.step, finished, trainer.scores)


def _record_start(job: Job, folder: RunFolder, description: dict[str, Any], superseded: resuming.Superseded) -> None:
    step = job.progress.step
    folder.begin()
    with folder.writing():
        if ranks.rank() == 0:
            resuming.set_aside(folder, step, superseded)
        console.log_to(folder.path / "logs" / f"rank{ranks.rank()}.log")
        folder.write_json(ledger.DESCRIPTION, description)
        folder.write_json(ledger.CONFIG, to_json(dataclasses.replace(job.config, work_dir=None)))
        if ranks.rank() == 0:
            objects = [job.engine.model, job.dataset]
            provenance.record_start(folder.path / "starts" / f"step_{step:08d}", job.config.import_paths, objects)
    ranks.barrier()


@contextlib.contextmanager
def _saying_what_stands(trainer: Trainer) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if trainer.progress.step:
            error.add_note(str(trainer.saver))
        raise
    finally:
        watchdog.current().stop_clock()
