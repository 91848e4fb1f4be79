"""Scoring result files against label files."""

import contextlib
import logging
from collections.abc import Collection, Mapping
from pathlib import Path

from zerotrain.errors import InputError
from zerotrain.perception.datasets.kitti.labels import DONT_CARE, TYPES, Objects, read_objects
from zerotrain.perception.datasets.kitti.plain_labels import read_boxes
from zerotrain.perception.datasets.kitti.splits import by_any_name, read_listing
from zerotrain.perception.limits import MAX_SCORED_CLASSES
from zerotrain.perception.metrics.kitti.protocol import MIN_IOU, average_precisions
from zerotrain.utils.phrases import some

log = logging.getLogger(__name__)


def score_folders(
    label_dir: str | Path,
    result_dir: str | Path,
    min_iou: Mapping[str, float] | None = None,
    has_camera: bool = True,
    listing: str | Path | None = None,
) -> dict[str, float]:
    """Percentages under keys like `Car/3d/moderate/R40`, over a whole split. A frame with no result file is empty.

    The split is that of the file `listing`. With none, it is the shortest list in the labels' ImageSets/ that has every
    result's frame, or else all the labels.

    It scores KITTI's three classes, those that the results name, and the labels' types that KITTI does not have.
    Without `has_camera`, the files hold boxes in the lidar's frame, and each class in them is scored.
    """
    labels = _frame_files(Path(label_dir), "label")
    results = _frame_files(Path(result_dir), "result")
    if unlabelled := sorted(results.keys() - labels.keys()):
        raise InputError(
            f"{results[unlabelled[0]]} has no label file of the same name in {label_dir} "
            f"({len(unlabelled)} of {len(results)} result files have none). Give the labels of the same split."
        )
    listing = Path(listing) if listing else _shortest_listing(Path(label_dir), labels, results.keys())
    if listing:
        labels = _listed(labels, listing)
        log.info("Scoring the %d frames of %s.", len(labels), listing)
    if absent := labels.keys() - results.keys():
        log.warning(
            "%d of the %d frames have no result file, and count as having no detection: %s. To score another split, "
            "give its list with --frames.",
            len(absent),
            len(labels),
            some(sorted(absent), 5),
        )
    read = read_objects if has_camera else read_boxes
    frames = []
    for name, path in labels.items():
        detections = read(results[name], scored=True) if name in results else Objects.of([], [])
        frames.append((read(path), detections))
    labelled = {name for truth, _ in frames for name in truth.names.tolist()}
    found = {name for _, detections in frames for name in detections.names.tolist()}
    classes = {}
    if has_camera:
        classes = {name.lower(): name for name in MIN_IOU}
        labelled -= set(TYPES)
    for name in sorted(labelled) + sorted(found - {DONT_CARE}):
        classes.setdefault(name.lower(), name)
    if not classes:
        raise InputError(f"No file of {label_dir} or {result_dir} holds an object, so there is nothing to score.")
    if len(classes) > MAX_SCORED_CLASSES:
        raise InputError(
            f"The files of {label_dir} and {result_dir} name {len(classes):,} classes, and the limit is "
            f"{MAX_SCORED_CLASSES}. Check that the class is in the right column."
        )
    return average_precisions(frames, list(classes.values()), min_iou, has_camera)


def _shortest_listing(label_dir: Path, labels: Mapping[str, Path], scored: Collection[str]) -> Path | None:
    """KITTI keeps the labels of train and val in one folder, so only a list tells which of them the results are for."""
    lengths = {}
    for root in label_dir.absolute().parents[:2]:
        for listing in sorted(root.glob("ImageSets/[!.]*.txt")):
            # KITTI's test frames have the names of labelled ones.
            if listing.stem == "test" and root != label_dir.absolute().parent:
                continue
            with contextlib.suppress(InputError):
                listed = _listed(labels, listing)
                if listed.keys() >= set(scored):
                    lengths[listing] = len(listed)
    return min(lengths, key=lengths.__getitem__, default=None)


def _listed(labels: Mapping[str, Path], listing: Path) -> dict[str, Path]:
    find = by_any_name(labels)
    listed = {}
    for name in read_listing(listing):
        # A list may give the suffix of a frame's scan.
        path = find(name) or find(Path(name).stem)
        if path is None:
            raise InputError(f"{listing} names the frame {name!r}, which has no label file. Give that split's labels.")
        listed[path.stem] = path
    if not listed:
        raise InputError(f"{listing} names no frame. Expected one frame's name per line.")
    return listed


def _frame_files(folder: Path, kind: str) -> dict[str, Path]:
    files = {path.stem: path for path in sorted(folder.glob("[!.]*.txt"))}
    if not files:
        problem = "holds no .txt file" if folder.is_dir() else "is not a folder"
        raise InputError(f"{folder} {problem}. Expected a folder with one {kind} file per frame, such as 000007.txt.")
    return files
