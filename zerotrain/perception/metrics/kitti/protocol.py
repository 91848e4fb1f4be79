"""The benchmark's rules: which objects count, how they overlap, and where precision is sampled."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from zerotrain.perception.datasets.kitti.camera import image_areas
from zerotrain.perception.datasets.kitti.labels import DONT_CARE, Objects
from zerotrain.perception.metrics.kitti.matching import COUNTS, IGNORED, OTHER, count_hits, matched_scores
from zerotrain.perception.ops.box_overlap import bev_iou, iou_3d


@dataclass(frozen=True)
class Difficulty:
    min_height: float
    max_occlusion: int
    max_truncation: float


MIN_IOU = {"Car": 0.7, "Pedestrian": 0.5, "Cyclist": 0.5}
_LOOKALIKES = {"Car": ["Van"], "Pedestrian": ["Person_sitting"], "Cyclist": []}
_DIFFICULTIES = {"easy": Difficulty(40, 0, 0.15), "moderate": Difficulty(25, 1, 0.3), "hard": Difficulty(25, 2, 0.5)}
_RECALL_STEPS = 40


def average_precisions(frames: Sequence[tuple[Objects, Objects]], classes: Sequence[str]) -> dict[str, float]:
    """Score pairs of (labels, detections). Keys are like `Car/3d/moderate/R40`, and values are in percent.

    Beside R40 and R11 stands `recall`, the share of the counted objects that any detection finds.
    """
    labels, detections = (_joined(side) for side in zip(*frames, strict=True))
    sizes = [(len(truth), len(found), len(truth) * len(found)) for truth, found in frames]
    starts = np.cumsum([(0, 0, 0), *sizes], axis=0)
    views = {"3d": _volume_iou, "bev": _ground_iou, "2d": _image_iou}
    overlaps = {view: np.concatenate([iou(*frame).ravel() for frame in frames]) for view, iou in views.items()}
    covered = np.concatenate([_share_in_dont_care(*frame) for frame in frames])

    scores = {}
    for name in classes:
        roles = {level: _roles(labels, detections, name, limits) for level, limits in _DIFFICULTIES.items()}
        for view, overlap in overlaps.items():
            close = np.where(overlap > MIN_IOU[name], overlap, 0.0)
            # DontCare regions have no 3D extent.
            excused = (covered > MIN_IOU[name]) & (view == "2d")
            for level in _DIFFICULTIES:
                precision, recall = _curve(starts, close, *roles[level], detections.scores, excused)
                for kind, value in (("R40", precision[1:].mean()), ("R11", precision[::4].mean()), ("recall", recall)):
                    scores[f"{name}/{view}/{level}/{kind}"] = 100 * float(value)
    return scores


def _curve(
    starts: np.ndarray,
    close: np.ndarray,
    label_roles: np.ndarray,
    roles: np.ndarray,
    scores: np.ndarray,
    excused: np.ndarray,
) -> tuple[np.ndarray, float]:
    """The precision envelope at the 41 recall samples, and the highest recall."""
    total = int((label_roles == COUNTS).sum())
    matched = matched_scores(starts, close, label_roles, roles, scores)
    precision = np.zeros(_RECALL_STEPS + 1)
    for sample, threshold in enumerate(_thresholds(matched, total)):
        # A label takes an ignored detection only for want of another, which changes neither count.
        free = (roles == COUNTS) & (scores >= threshold)
        hits = count_hits(starts, close, label_roles, free)
        precision[sample] = hits / max(hits + (free & ~excused).sum(), 1)
    recall = count_hits(starts, close, label_roles, roles == COUNTS) / max(total, 1)
    return np.maximum.accumulate(precision[::-1])[::-1], recall


def _thresholds(matched: np.ndarray, total: int) -> list[float]:
    """For each recall sample in turn, the unused score that comes nearest to it."""
    thresholds, wanted = [], 0.0
    for rank, score in enumerate(sorted(matched.tolist(), reverse=True), start=1):
        if rank == len(matched) or (rank + 1) / total - wanted >= wanted - rank / total:
            thresholds.append(score)
            wanted += 1 / _RECALL_STEPS
    return thresholds


def _roles(labels: Objects, detections: Objects, name: str, limits: Difficulty) -> tuple[np.ndarray, np.ndarray]:
    plain = (labels.occlusion <= limits.max_occlusion) & (labels.truncation <= limits.max_truncation)
    counts = (labels.names == name) & plain & (_heights(labels) > limits.min_height)
    alike = np.isin(labels.names, [name, *_LOOKALIKES[name]])
    small = _heights(detections) < limits.min_height
    return (
        np.select([counts, alike], [COUNTS, IGNORED], OTHER),
        np.select([small, detections.names == name], [IGNORED, COUNTS], OTHER),
    )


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
    shared = _shared_pixels(labels.image_boxes[labels.names == DONT_CARE], detections.image_boxes)
    return shared.max(axis=0, initial=0) / np.maximum(image_areas(detections.image_boxes), 1e-9)


def _ground_iou(labels: Objects, detections: Objects) -> np.ndarray:
    return bev_iou(_upright(labels), _upright(detections))


def _volume_iou(labels: Objects, detections: Objects) -> np.ndarray:
    return iou_3d(_upright(labels), _upright(detections))


def _upright(objects: Objects) -> np.ndarray:
    """The camera's boxes with the axes renamed to ahead, left and up."""
    right, down, ahead = objects.bottoms.T
    return np.column_stack([ahead, -right, objects.sizes[:, 2] / 2 - down, objects.sizes, objects.yaws])
