"""How the ranks of one save fail together."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from zerotrain.errors import InputError, TrainingError
from zerotrain.runtime.mesh import ranks


@contextlib.contextmanager
def together(partial: Path, group: Any) -> Iterator[None]:
    """If the body fails on any rank, drop the unfinished save and raise on all."""
    problem = None
    try:
        yield
    except Exception as error:
        problem = cannot_write(partial, error)
    if problems := [found for found in ranks.all_gather_object(problem, group) if found]:
        shutil.rmtree(partial, ignore_errors=True)
        raise problems[0]


def cannot_write(partial: Path, error: Exception) -> TrainingError:
    why = str(error) if isinstance(error, OSError | InputError) else f"{type(error).__name__}: {error}"
    way_out = "Make room, or make the folder writable. " if isinstance(error, OSError) else ""
    return TrainingError(
        f"Cannot write the checkpoint {partial.with_suffix('')} (rank {ranks.rank()}: {why}). "
        f"{way_out}Earlier checkpoints are as they were."
    )
