"""How the ranks of one save talk to each other, and fail together."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from zerotrain.errors import InputError, TrainingError
from zerotrain.runtime import ranks

T = TypeVar("T")


class Peers:
    """A save on another thread brings a `group` of its own, since two threads' collectives have no common order."""

    def __init__(self, group: Any = None) -> None:
        self._group = group

    def all_gather(self, value: T) -> list[T]:
        if self._group is None:
            return ranks.all_gather_object(value)
        values = [value] * ranks.size()
        dist.all_gather_object(values, value, group=self._group)
        return values

    def gather(self, value: T) -> list[T]:
        """Every rank's `value` on rank 0, and an empty list elsewhere."""
        if self._group is None:
            return ranks.gather_object(value)
        values = [value] * ranks.size() if ranks.rank() == 0 else None
        dist.gather_object(value, values, dst=0, group=self._group)
        return values or []

    @contextlib.contextmanager
    def together(self, partial: Path) -> Iterator[None]:
        """If the body fails on any rank, drop the unfinished save and raise on all."""
        problem = None
        try:
            yield
        except Exception as error:
            problem = cannot_write(partial, error)
        if problems := [found for found in self.all_gather(problem) if found]:
            shutil.rmtree(partial, ignore_errors=True)
            raise problems[0]


def cannot_write(partial: Path, error: Exception) -> TrainingError:
    why = str(error) if isinstance(error, OSError | InputError) else f"{type(error).__name__}: {error}"
    way_out = "Make room, or make the folder writable. " if isinstance(error, OSError) else ""
    return TrainingError(
        f"Cannot write the checkpoint {partial.with_suffix('')} (rank {ranks.rank()}: {why}). "
        f"{way_out}Earlier checkpoints are as they were."
    )
