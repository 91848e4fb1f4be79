"""The checkpoints of one run folder: finding a sound one, and removing old ones."""

import logging
import re
import shutil
from pathlib import Path

from zerotrain.checkpoint.manifest import MANIFEST, DamagedError, check_files, read_manifest
from zerotrain.checkpoint.save import PARTIAL_SUFFIX, WEIGHT_FILES
from zerotrain.checkpoint.sources import CheckpointSource
from zerotrain.errors import InputError
from zerotrain.runtime import ranks

log = logging.getLogger(__name__)

CHECKPOINTS = "checkpoints"
_NAME = re.compile(r"step_(\d{8,})")


def checkpoint_path(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / f"step_{step:08d}"


def saved_steps(run: Path) -> list[int]:
    """Steps with a committed checkpoint, oldest first."""
    names = (_NAME.fullmatch(path.name) for path in (run / CHECKPOINTS).glob("step_*"))
    return sorted(int(match[1]) for match in names if match)


def is_checkpoint(path: Path) -> bool:
    return (path / MANIFEST).exists() or (path.is_dir() and _NAME.fullmatch(path.name) is not None)


def open_sound(path: Path, weights_only: bool = False) -> CheckpointSource | None:
    """The checkpoint at `path`, or the newest sound one of the run there. None if the run never wrote one.

    All ranks call this, and share the work of checking.
    """
    candidates = [path] if is_checkpoint(path) else [checkpoint_path(path, step) for step in saved_steps(path)[::-1]]
    damage = []
    for folder in ranks.broadcast_object(candidates):
        problem = None
        try:
            manifest = read_manifest(folder)
            names = [name for name in manifest.files if name.startswith(WEIGHT_FILES) or not weights_only]
            check_files(folder, manifest, names[ranks.rank() :: ranks.size()])
        except DamagedError as error:
            problem = str(error)
        if problems := [found for found in ranks.all_gather_object(problem) if found]:
            damage.append(problems[0])
            continue
        for found in damage:
            log.warning(f"Passing over a damaged checkpoint: {found}.")
        return CheckpointSource(folder, manifest)
    if damage:
        raise InputError(f"No sound checkpoint in {path}. All are damaged:\n  " + "\n  ".join(damage))
    return None


def clear_future(run: Path, step: int) -> None:
    """Before training on from `step`: drop unfinished saves, and set aside later ones, which it will write anew."""
    for partial in (run / CHECKPOINTS).glob(f"*{PARTIAL_SUFFIX}"):
        shutil.rmtree(partial)
    for later in (checkpoint_path(run, saved) for saved in saved_steps(run) if saved > step):
        number = len(list(later.parent.glob(f"{later.name}.aside*"))) + 1
        log.info(f"Keeping {later.name} as {later.rename(later.with_suffix(f'.aside{number}')).name}.")


def retain(run: Path, keep: int, best: int | None) -> None:
    """Keep the newest `keep` and the best. Call it only after a save, when the newest is known to be sound."""
    for step in saved_steps(run)[:-keep]:
        if step != best:
            # The rename comes first, so that a kill cannot leave half a checkpoint under a committed name.
            folder = checkpoint_path(run, step)
            shutil.rmtree(folder.rename(folder.with_suffix(PARTIAL_SUFFIX)))
