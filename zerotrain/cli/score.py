"""Score result files against labels, by a benchmark's official protocol."""

import argparse
import contextlib
import sys
from pathlib import Path

from zerotrain.cli import options
from zerotrain.cli.tables import format_scores


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "benchmark", choices=["kitti", "lidar"], help="the files' format: KITTI's, or boxes in the lidar's frame"
    )
    parser.add_argument("labels", type=Path, metavar="LABEL_DIR")
    parser.add_argument("results", type=Path, metavar="RESULT_DIR")
    parser.add_argument(
        "--min-iou",
        type=_class_and_overlap,
        nargs="+",
        action="extend",
        default=[],
        metavar="CLASS=IOU",
        help="the overlap that a detection must exceed; by default 0.7 for Car and 0.5 for other classes",
    )
    parser.add_argument(
        "--frames",
        type=Path,
        metavar="FILE",
        help="the list of the frames to score; by default the shortest one in ImageSets/ that has every result's frame",
    )
    options.add_json_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    from zerotrain.perception.metrics.kitti import score_folders

    with contextlib.redirect_stdout(sys.stderr):
        has_camera = arguments.benchmark == "kitti"
        scores = score_folders(
            arguments.labels, arguments.results, dict(arguments.min_iou), has_camera, arguments.frames
        )
    print(format_scores(scores, arguments.json))


def _class_and_overlap(text: str) -> tuple[str, float]:
    name, _, number = text.rpartition("=")
    try:
        return name, float(number)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} must be a class and a number, such as Forklift=0.7") from None
