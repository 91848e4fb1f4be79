"""Write results for unlabelled data, in the form that the benchmark's server takes."""

import argparse
import functools
from pathlib import Path

from zerotrain import session
from zerotrain.cli import options
from zerotrain.config.schema import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_weights_arguments(parser)
    parser.add_argument(
        "input", metavar="INPUT", help='a file, a folder, or "test" or "val" for that split of the data'
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder for the results")
    parser.add_argument("--draw", action="store_true", help="also draw them, into DIR/pictures")
    options.add_overwrite_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    config = options.load_for_inference(arguments)
    work = functools.partial(_predict, arguments, options.weights(arguments))
    return session.run_on_ranks(work, config, arguments.nproc)


def _predict(arguments: argparse.Namespace, weights: options.Weights, config: Config) -> None:
    from zerotrain.training.run.eval_and_predict import predict

    predict(
        config, weights, arguments.input, arguments.out, arguments.draw, arguments.overwrite, arguments.config_files
    )
