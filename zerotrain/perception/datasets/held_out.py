"""Keeps what the model trains on out of its validation."""

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from zerotrain.utils import departures

_VAL_SHARE = 0.2
_GAP_SHARE = 0.1
# Ten seconds of a lidar that turns at 10 Hz.
_LONGEST_GAP = 100
_NUMBER = re.compile(r"(\d+)")


def split_in_time(names: Iterable[str]) -> tuple[list[str], list[str]]:
    """The first frames for training, and the last fifth for validation. A gap between them goes to neither.

    There are none for validation if the frames are too few, or if their names do not number them.
    """
    ordered = sorted(names, key=_by_numbers)
    held_out = math.ceil(_VAL_SHARE * len(ordered))
    gap = min(math.ceil(_GAP_SHARE * len(ordered)), _LONGEST_GAP)
    if held_out + gap >= len(ordered) or not _are_numbered(ordered):
        return ordered, []
    return ordered[: -held_out - gap], ordered[-held_out:]


def refuse_shared(validation: Sequence[Path], training: Sequence[Path], may_repeat: bool) -> None:
    """With `may_repeat`, a set of training files alone is taken to be meant, as in a check that the model learns."""
    # Folders are few, and resolving each of 100,000 files would take long on a network's disk.
    folders = {path.parent for path in (*validation, *training)}
    real = {folder: folder.resolve() for folder in folders}
    trained_on = {(real[path.parent], path.name) for path in training}
    shared = [path for path in validation if (real[path.parent], path.name) in trained_on]
    if shared and not (may_repeat and len(shared) == len(validation)):
        departures.current().require(
            "leaky_validation",
            f"{len(shared):,} of the {len(validation):,} validation samples are in data.train too, such as "
            f"{shared[0]}, so the scores would be too high.",
            "Take them out of the training split, or train with data.val=None.",
        )


def _by_numbers(name: str) -> list[str | int]:
    """So that frame 10 comes after frame 9."""
    return [int(part) if place % 2 else part for place, part in enumerate(_NUMBER.split(name))]


def _are_numbered(names: Sequence[str]) -> bool:
    """Words and hashes differ in more than their digits, and say nothing of the order in time."""
    return 2 * len({_NUMBER.sub("", name) for name in names}) <= len(names)
