"""Write a run's or a checkpoint's weights as a plain .safetensors or .pth file."""

import argparse
from pathlib import Path

from zerotrain.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder or a checkpoint")
    parser.add_argument("out", type=Path, metavar="OUT")


def run(arguments: argparse.Namespace) -> None:
    from zerotrain.checkpoint.export import export_weights
    from zerotrain.checkpoint.store import open_sound

    source = open_sound(arguments.run, weights_only=True)
    if source is None:
        raise InputError(f"{arguments.run} is not a checkpoint, nor a run folder that holds one.")
    export_weights(source, arguments.out)
    print(f"Wrote the weights of step {source.manifest.progress['step']} to {arguments.out}.")
