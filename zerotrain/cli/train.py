"""Train a model. With no CONFIG, 3DSSD trains on generated lidar scenes."""

import argparse
import functools
from pathlib import Path

from zerotrain.cli import options
from zerotrain.config.schema import Config
from zerotrain.runtime import signals


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags = ["backend", "zero", "precision", "offload", "memory", "steps", "epochs", "batch-size", "work-dir"]
    options.add_config_arguments(parser, flags, optional=True)
    options.add_rank_arguments(parser)
    parser.add_argument(
        "--resume",
        nargs="?",
        type=Path,
        const=True,
        default=False,
        metavar="PATH",
        help="go on from the newest sound checkpoint of the run folder, or of PATH",
    )
    parser.add_argument("--finetune", type=Path, metavar="PATH", help="start from these weights")


def run(arguments: argparse.Namespace) -> int:
    with signals.exiting_cleanly():
        from zerotrain.session import run_on_ranks

        config = options.load_config(arguments)
        work = functools.partial(_train, options.run_name(arguments), arguments.resume, arguments.finetune)
        return run_on_ranks(work, config, arguments.nproc, stop_on=signals.STOP_SIGNALS)


def _train(name: str, resume: bool | Path, finetune: Path | None, config: Config) -> None:
    from zerotrain.memory.budget import apply_budget
    from zerotrain.training.start import train

    train(apply_budget(config, name, resume), name, resume, finetune)
