"""The report on labelled scans that precedes training."""

from collections import Counter
from collections.abc import Sized
from typing import TYPE_CHECKING, cast

import numpy as np

from zerotrain.errors import InputError
from zerotrain.perception.datasets.point_labels import IGNORED

if TYPE_CHECKING:
    from zerotrain.recipes.lsk3dnet.data import LabelledScans

# The second number of scans is read only if the first shows nothing to learn.
SURVEYED_SCANS = (16, 256)


def survey_scans(scans: "LabelledScans", training: bool) -> str:
    """The points per class in some evenly spread scans. Raises if none of them has a labelled point in range."""
    total = len(cast(Sized, scans))
    for most in SURVEYED_SCANS:
        chosen = range(0, total, -(-total // most))
        counts, outside, faults = _count(scans, chosen, training)
        if set(counts) - {IGNORED}:
            break
    else:
        if len(faults) == len(chosen):
            raise faults[0]
        found = f"There is nothing to {'train on' if training else 'score'} in {len(chosen):,} evenly spread scans"
        if counts:
            raise InputError(
                f"{found}: none of their {counts.total():,} points in range has a class's label. Check the label files."
            )
        raise InputError(
            f"{found}: none of their {outside:,} points is in the point_range {scans.point_range}. Scans must be in "
            "metres from the lidar. If they are, set the point_range of the data sets and of the model to fit them."
        )
    names = scans.label_names(max(counts))
    per_class = ", ".join(f"{name} ({counts[label]:,})" for label, name in enumerate(names) if label != IGNORED)
    lines = [f"{total:,} scans. Points per class in {len(chosen):,} evenly spread ones: {per_class}."]
    if training:
        lines.append(f"Left out: points outside point_range ({outside:,}), points with no class ({counts[IGNORED]:,}).")
    else:
        lines.append(
            f"Left out: points with no class ({counts[IGNORED]:,}). Points outside point_range ({outside:,}) are "
            "scored by the label of the nearest one inside."
        )
    if faults:
        lines.append(f"{len(faults)} of those scans cannot be read. The first: {faults[0]}")
    return "\n".join(lines)


def _count(scans: "LabelledScans", chosen: range, training: bool) -> tuple[Counter[int], int, list[InputError]]:
    """The points in range by label, the number of the others, and what was wrong with any training scans."""
    counts = Counter[int]()
    outside = 0
    faults = []
    for index in chosen:
        try:
            _, points, labels = scans.load(index)
        except InputError as error:
            # With data.on_error="skip", a run gets past a bad training scan.
            if not training:
                raise
            faults.append(error)
            continue
        inside = scans.in_range(points)
        found, numbers = np.unique(labels[inside], return_counts=True)
        counts.update(dict(zip(found.tolist(), numbers.tolist(), strict=True)))
        outside += int((~inside).sum())
    return counts, outside, faults
