"""Trains many command lines on the same ranks, as each launch costs an engine's import."""

import argparse
import functools
import importlib
import json
import sys

from tests import launch
from zerotrain.cli import options, train
from zerotrain.engine.backends import support
from zerotrain.session import run_on_new_ranks


def train_all(folder, ranks, jobs, python=sys.executable, preloaded=()):
    """`jobs` maps a name to the words after `zerotrain train`. Each run's folder is `folder / name`."""
    lines = [[*map(str, words), "--work-dir", str(folder / name)] for name, words in jobs.items()]
    env = {"HF_HUB_OFFLINE": "1"}
    words = ["-m", "tests.integrations.runner", ranks, json.dumps(lines), *preloaded]
    return launch.run(python, *words, cwd=folder, env=env)


def parse(words):
    parser = argparse.ArgumentParser()
    train.add_arguments(parser)
    return parser.parse_args([str(word) for word in words])


def _train_each(configs, _launched):
    from zerotrain.training.run import start

    for config, resume in configs:
        start.train(config, "unused", resume)


if __name__ == "__main__":
    lines = json.loads(sys.argv[2])
    # mmengine imports each of these that it finds, at some seconds each.
    unused = [name for name in ("colossalai", "deepspeed") if name not in sys.argv[2]]
    alone = sys.argv[1] == "1" and "colossalai" in unused
    sys.modules.update(dict.fromkeys(unused + ["transformers", "bitsandbytes"] * alone))
    # Imported here, they are imported once for all forks.
    for name in ("mmengine.model", *sys.argv[3:]):
        importlib.import_module(name)
    configs = [(options.load_config(parse(words)), parse(words).resume or False) for words in lines]
    for config, _ in configs:
        importlib.import_module(support.adapter_module(config.engine.backend))
    sys.exit(run_on_new_ranks(functools.partial(_train_each, configs), configs[0][0], int(sys.argv[1])))
