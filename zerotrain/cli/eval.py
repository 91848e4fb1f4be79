"""Evaluate a weights file, a checkpoint or a run folder on the config's data.val."""

import argparse
import contextlib
import dataclasses
import functools
from pathlib import Path

from zerotrain import session
from zerotrain.cli import options
from zerotrain.cli.export import add_choice_of_weights
from zerotrain.cli.tables import format_scores
from zerotrain.config.resolving import check_config, with_engine
from zerotrain.config.schema import Config
from zerotrain.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config_arguments(parser, ["backend", "zero", "precision", "offload", "batch-size"])
    parser.add_argument("weights", type=Path, metavar="WEIGHTS")
    add_choice_of_weights(parser)
    parser.add_argument("--results", type=Path, metavar="DIR", help="write result files in the benchmark's own format")
    parser.add_argument("--draw", type=Path, metavar="DIR", help="draw the predictions")
    options.add_rank_arguments(parser)
    options.add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    # One set of weights is scored, so the engine keeps no average of its own.
    config = dataclasses.replace(check_config(options.config_values(arguments)), ema=None)
    if config.data.val is None:
        raise InputError(f"{arguments.config} has no data.val to evaluate on.")
    if config.engine.backend is None and config.engine.offload == "none":
        # There is no optimizer to run, and torch starts fastest.
        config = with_engine(config, backend="torch")
    work = functools.partial(_evaluate, arguments)
    setup = session.Setup(stdout_is_reserved=arguments.json)
    return session.run_on_ranks(work, session.with_backend(config), arguments.nproc, setup)


def _evaluate(arguments: argparse.Namespace, config: Config) -> None:
    from zerotrain.checkpoint.store import open_weights
    from zerotrain.engines.loading import load_weights
    from zerotrain.runtime import console, guard, ranks, watchdog
    from zerotrain.training.evaluation import Evaluator
    from zerotrain.training.job import build_engine

    source, evaluator = open_weights(arguments.weights, arguments.ema, arguments.best), Evaluator(config)
    with contextlib.closing(build_engine(config, True, evaluator.dataset)) as engine:
        load_weights(engine.state, source, strict=True)
        with watchdog.watching(config.engine.timeout, ()), guard.plainly():
            scores = evaluator.run(engine, arguments.results, arguments.draw)
    if ranks.rank() == 0:
        console.print_result(format_scores(scores, arguments.json))
