"""The benchmark's rules: which objects count, how they overlap and are matched, and where precision is sampled.

The greedy matching is compiled, and takes all frames' labels and detections, laid end to end.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numba
import numpy as np

from zerotrain.errors import InputError
from zerotrain.perception.datasets.kitti.camera import image_areas
from zerotrain.perception.datasets.kitti.labels import DONT_CARE, Objects, class_indices
from zerotrain.perception.ops.box_overlap import bev_iou, iou_3d

log = logging.getLogger(__name__)

COUNTS = 0
IGNORED = 1
OTHER = -1
"""An object's role. An ignored one may be matched, but the match is neither right nor wrong."""


class Pairs(NamedTuple):
    """The labels and detections that overlap. Label i has the pairs from `starts[i]` up to `starts[i + 1]`."""

    starts: np.ndarray
    detections: np.ndarray
    overlaps: np.ndarray

    def above(self, least: float) -> "Pairs":
        kept = np.flatnonzero(self.overlaps > least)
        return Pairs(np.searchsorted(kept, self.starts), self.detections[kept], self.overlaps[kept])


@numba.njit(cache=True)
def _matched_scores(close: Pairs, label_roles: np.ndarray, roles: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The scores of the true positives, when each label in turn takes the best-scored detection that is close."""
    taken = roles == OTHER
    found = np.zeros(len(roles), dtype=np.bool_)
    for label in np.flatnonzero(label_roles != OTHER):
        best = -1
        for i in close.detections[close.starts[label] : close.starts[label + 1]]:
            if not taken[i] and (best < 0 or scores[i] > scores[best]):
                best = i
        if best >= 0:
            taken[best] = True
            found[best] = label_roles[label] == COUNTS and roles[best] == COUNTS
    return scores[found]


@numba.njit(cache=True)
def _count_hits(close: Pairs, label_roles: np.ndarray, free: np.ndarray) -> int:
    """The number of true positives, when each label in turn takes the free detection that overlaps it most.

    The detections that are taken are cleared in `free`.
    """
    hits = 0
    for label in np.flatnonzero(label_roles != OTHER):
        best = -1
        for pair in range(close.starts[label], close.starts[label + 1]):
            if free[close.detections[pair]] and (best < 0 or close.overlaps[pair] > close.overlaps[best]):
                best = pair
        if best >= 0:
            free[close.detections[best]] = False
            hits += label_roles[label] == COUNTS
    return hits


@dataclass(frozen=True)
class Difficulty:
    min_height: float
    max_occlusion: float
    max_truncation: float


MIN_IOU = {"Car": 0.7, "Pedestrian": 0.5, "Cyclist": 0.5}
_OTHER_MIN_IOU = 0.5
_LOOKALIKES = {"car": ["Van"], "pedestrian": ["Person_sitting"]}
_DIFFICULTIES = {"easy": Difficulty(40, 0, 0.15), "moderate": Difficulty(25, 1, 0.3), "hard": Difficulty(25, 2, 0.5)}
_ALL = Difficulty(-np.inf, np.inf, np.inf)
_RECALL_STEPS = 40
_PAIRS_AT_ONCE = 2**18


def average_precisions(
    frames: Sequence[tuple[Objects, Objects]],
    classes: Sequence[str],
    min_iou: Mapping[str, float] | None = None,
    has_camera: bool = True,
) -> dict[str, float]:
    """Score pairs of (labels, detections). Keys are like `Car/3d/moderate/R40`, and values are in percent.

    Beside R40 and R11 stands `recall`, the share of the counted objects that any detection finds. The difficulties
    rest on the image. Where that cannot rate every label, there is the level `all`, at which each one counts.
    """
    frame_labels, frame_detections = zip(*frames, strict=True)
    labels = _joined(frame_labels)
    detections = _joined(frame_detections)
    views = {"3d": _volume_iou, "bev": _ground_iou}
    if has_camera:
        views["2d"] = _image_iou
    overlaps = {view: _overlapping(frames, iou) for view, iou in views.items()}
    covered = np.concatenate([_share_in_dont_care(*frame) for frame in frames])

    scores = {}
    for name, least in least_overlaps(classes, min_iou or {}).items():
        own = labels[class_indices(labels.names, [name]) == 0]
        if len(own) == 0 and (class_indices(detections.names, [name]) == 0).any():
            types = ", ".join(np.unique(labels.names)) or "no objects"
            log.warning("No label counts for %s, so its scores are 0. The labels have %s.", name, types)
        levels = _levels(own, name) if has_camera else {"all": _ALL}
        roles = {level: _roles(labels, detections, name, limits) for level, limits in levels.items()}
        for view, overlap in overlaps.items():
            close = overlap.above(least)
            # DontCare regions have no 3D extent.
            excused = (covered > least) & (view == "2d")
            view_levels = _DIFFICULTIES if view == "2d" else levels
            for level in view_levels:
                precision, recall = _curve(close, *roles[level], detections.scores, excused)
                figures = {"R40": precision[1:].mean(), "R11": precision[::4].mean(), "recall": recall}
                for kind, value in figures.items():
                    scores[f"{name}/{view}/{level}/{kind}"] = 100 * float(value)
    return scores


def least_overlaps(classes: Sequence[str], min_iou: Mapping[str, float]) -> dict[str, float]:
    """For each class, the IoU that a detection must exceed."""
    for name, least in min_iou.items():
        if name.lower() not in map(str.lower, classes) or not 0 <= least < 1:
            raise InputError(
                f"min_iou cannot hold {name}={least}. "
                f"It maps classes ({', '.join(classes)}) to numbers from 0 to under 1."
            )
    known = {name.lower(): least for name, least in [*MIN_IOU.items(), *min_iou.items()]}
    return {name: known.get(name.lower(), _OTHER_MIN_IOU) for name in classes}


def _overlapping(frames: Sequence[tuple[Objects, Objects]], iou: Callable[[Objects, Objects], np.ndarray]) -> Pairs:
    """Only the pairs that touch are kept, since all pairs would grow with the square of a frame's objects."""
    counts = []
    detections = []
    overlaps = []
    first = 0
    for truth, found in frames:
        for labels in _in_groups(truth, found):
            overlap = iou(labels, found)
            touch = overlap > 0
            counts.append(touch.sum(axis=1))
            detections.append(first + np.nonzero(touch)[1])
            overlaps.append(overlap[touch])
        first += len(found)
    starts = np.append(0, np.concatenate(counts).cumsum())
    return Pairs(starts, np.concatenate(detections), np.concatenate(overlaps))


def _in_groups(labels: Objects, detections: Objects) -> Iterator[Objects]:
    """As many labels at a time as can be compared with all the detections in little memory. There is always a group."""
    step = max(_PAIRS_AT_ONCE // max(len(detections), 1), 1)
    for start in range(0, max(len(labels), 1), step):
        yield labels[start : start + step]


def _levels(own: Objects, name: str) -> dict[str, Difficulty]:
    """The levels for one class's labels."""
    # KITTI has cars beside the camera whose centre is behind it, and marks them as cut off.
    unrated = own.undrawn | ((own.bottoms[:, 2] <= 0) & ~own.beyond_hard)
    if len(own) and not _within(own, _DIFFICULTIES["hard"]).any():
        problem = (
            f"No label counts for {name} at any difficulty, since each of the {len(own)} has a 2D box of at most 25 "
            "pixels' height, is more than half cut off, or has occlusion 3"
        )
    elif unrated.any():
        problem = f"{unrated.sum()} of the {len(own)} labels of {name} have no 2D box or are behind the camera"
    else:
        return _DIFFICULTIES
    log.warning("%s. Difficulties rest on the image, so read %s/3d/all/R40, where all labels count.", problem, name)
    return _DIFFICULTIES | {"all": _ALL}


def _within(labels: Objects, limits: Difficulty) -> np.ndarray:
    plain = (labels.occlusion <= limits.max_occlusion) & (labels.truncation <= limits.max_truncation)
    return plain & (_heights(labels) > limits.min_height)


def _curve(
    close: Pairs, label_roles: np.ndarray, roles: np.ndarray, scores: np.ndarray, excused: np.ndarray
) -> tuple[np.ndarray, float]:
    """The precision envelope at the 41 recall samples, and the highest recall."""
    total = int((label_roles == COUNTS).sum())
    matched = _matched_scores(close, label_roles, roles, scores)
    precision = np.zeros(_RECALL_STEPS + 1)
    for sample, threshold in enumerate(_thresholds(matched, total)):
        # A label takes an ignored detection only for want of another, which changes neither count.
        free = (roles == COUNTS) & (scores >= threshold)
        hits = _count_hits(close, label_roles, free)
        precision[sample] = hits / max(hits + (free & ~excused).sum(), 1)
    recall = _count_hits(close, label_roles, roles == COUNTS) / max(total, 1)
    return np.maximum.accumulate(precision[::-1])[::-1], recall


def _thresholds(matched: np.ndarray, total: int) -> list[float]:
    """For each recall sample in turn, the unused score that comes nearest to it."""
    thresholds = []
    wanted = 0.0
    for rank, score in enumerate(sorted(matched.tolist(), reverse=True), start=1):
        if rank == len(matched) or (rank + 1) / total - wanted >= wanted - rank / total:
            thresholds.append(score)
            wanted += 1 / _RECALL_STEPS
    return thresholds


def _roles(labels: Objects, detections: Objects, name: str, limits: Difficulty) -> tuple[np.ndarray, np.ndarray]:
    indices = class_indices(labels.names, [name, *_LOOKALIKES.get(name.lower(), [])])
    counts = (indices == 0) & _within(labels, limits)
    small = _heights(detections) < limits.min_height
    of_class = class_indices(detections.names, [name]) == 0
    label_roles = np.select([counts, indices >= 0], [COUNTS, IGNORED], OTHER)
    detection_roles = np.select([small, of_class], [IGNORED, COUNTS], OTHER)
    return label_roles, detection_roles


def _joined(parts: Sequence[Objects]) -> Objects:
    return Objects(np.concatenate([part.names for part in parts]), np.concatenate([part.values for part in parts]))


def _heights(objects: Objects) -> np.ndarray:
    return np.abs(objects.image_boxes[:, 3] - objects.image_boxes[:, 1])


def _shared_pixels(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    extent = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    return np.maximum(extent, 0).prod(axis=2)


def _image_iou(labels: Objects, detections: Objects) -> np.ndarray:
    shared = _shared_pixels(labels.image_boxes, detections.image_boxes)
    union = np.add.outer(image_areas(labels.image_boxes), image_areas(detections.image_boxes)) - shared
    return shared / np.maximum(union, 1e-9)


def _share_in_dont_care(labels: Objects, detections: Objects) -> np.ndarray:
    groups = _in_groups(labels[labels.names == DONT_CARE], detections)
    shared = [_shared_pixels(group.image_boxes, detections.image_boxes).max(axis=0, initial=0) for group in groups]
    return np.max(shared, axis=0) / np.maximum(image_areas(detections.image_boxes), 1e-9)


def _ground_iou(labels: Objects, detections: Objects) -> np.ndarray:
    return bev_iou(labels.upright_boxes, detections.upright_boxes)


def _volume_iou(labels: Objects, detections: Objects) -> np.ndarray:
    return iou_3d(labels.upright_boxes, detections.upright_boxes)
