"""Write a run's or a checkpoint's weights as a plain .safetensors or .pth file."""

import argparse
import os
from pathlib import Path

from zerotrain.cli.options import add_choice_of_weights, add_overwrite_argument
from zerotrain.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder or a checkpoint")
    parser.add_argument("out", type=Path, metavar="OUT")
    add_choice_of_weights(parser)
    add_overwrite_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    from zerotrain.checkpoint.export import export_weights
    from zerotrain.checkpoint.store import open_checkpoint

    source = open_checkpoint(arguments.run, arguments.ema, arguments.best)
    if source is None:
        raise InputError(f"{arguments.run} is not a checkpoint, nor a run folder that holds one.")
    instead = ", in place of the file that was there" if os.path.lexists(arguments.out) else ""
    export_weights(source, arguments.out, arguments.overwrite)
    progress = source.manifest.progress
    when = f"step {progress['step']}" if progress else f"update {source.manifest.updates}"
    what = "moving average" if arguments.ema else "weights"
    print(f"Wrote the {what} of {when} to {arguments.out}{instead}.")
