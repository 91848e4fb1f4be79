"""Scoring result files against label files."""

import logging
from pathlib import Path

from zerotrain.errors import InputError
from zerotrain.perception.datasets.kitti.labels import read_objects
from zerotrain.perception.metrics.kitti.protocol import MIN_IOU, average_precisions

logger = logging.getLogger(__name__)


def score_folders(label_dir: str | Path, result_dir: str | Path) -> dict[str, float]:
    """Percentages under keys like `Car/3d/moderate/R40`, over the frames that have a result file."""
    labels, results = _frame_files(Path(label_dir), "label"), _frame_files(Path(result_dir), "result")
    if unlabelled := sorted(results.keys() - labels.keys()):
        raise InputError(
            f"{results[unlabelled[0]]} has no label file of the same name in {label_dir} "
            f"({len(unlabelled)} of {len(results)} result files have none). Give the labels of the same split."
        )
    if len(results) < len(labels):
        logger.warning(
            "Scoring the %d frames that have a result file, of %d labelled. A frame with no detection needs an empty "
            "file, or its objects do not count as missed.",
            len(results),
            len(labels),
        )
    frames = [(read_objects(labels[name]), read_objects(path, scored=True)) for name, path in results.items()]
    return average_precisions(frames, list(MIN_IOU))


def _frame_files(folder: Path, kind: str) -> dict[str, Path]:
    files = {path.stem: path for path in sorted(folder.glob("[!.]*.txt"))}
    if not files:
        problem = "holds no .txt file" if folder.is_dir() else "is not a folder"
        raise InputError(f"{folder} {problem}. Expected a folder with one {kind} file per frame, such as 000007.txt.")
    return files
