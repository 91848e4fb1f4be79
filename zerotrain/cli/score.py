"""Score result files against labels, by a benchmark's official protocol."""

import argparse
import contextlib
import sys
from pathlib import Path

from zerotrain.cli import options
from zerotrain.cli.tables import format_scores


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("benchmark", choices=["kitti"])
    parser.add_argument("labels", type=Path, metavar="LABEL_DIR")
    parser.add_argument("results", type=Path, metavar="RESULT_DIR")
    options.add_json_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    from zerotrain.perception.metrics.kitti import score_folders

    with contextlib.redirect_stdout(sys.stderr):
        scores = score_folders(arguments.labels, arguments.results)
    print(format_scores(scores, arguments.json))
