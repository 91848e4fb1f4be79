"""Wall time of a cold one-step run of a tiny GPT on one rank: `zerotrain train` beside the bare engine."""

import argparse
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness.command import make_config, print_table
from zerotrain.cli import options
from zerotrain.engine.backends import support

_SETTINGS = {"train.steps": 1, "data.val": None, "data.batch_size_per_rank": 1}


def seconds(words: Sequence[str], given: bytes = b"") -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *words], input=given, check=True, capture_output=True)
    return time.perf_counter() - started


def seconds_of_zerotrain(backend: str) -> float:
    settings = [f"{key}={value}" for key, value in _SETTINGS.items()]
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--backend", backend, "--zero", "2", "--work-dir", str(Path(folder, "run"))]
        return seconds(["-m", "zerotrain", "train", "gpt/synthetic", *flags, "--cfg-options", *settings])


def seconds_of_bare_engine(backend: str) -> float:
    config = make_config("gpt/synthetic", _SETTINGS, backend, 2)
    return seconds(["-m", "benchmarks.harness.peers"], pickle.dumps(config))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", type=options.list_of(support.BACKENDS), default=support.BACKENDS)
    table = []
    for backend in filter(support.is_installed, parser.parse_args().backend):
        pairs = [(seconds_of_zerotrain(backend), seconds_of_bare_engine(backend)) for _ in range(3)]
        # The first pair builds the kernels, and fills the file cache.
        ours, bare = zip(*pairs[1:], strict=True)
        shown = [f"{statistics.median(side):.1f} ({min(side):.1f} to {max(side):.1f})" for side in (ours, bare)]
        table.append([backend, *shown, f"{statistics.median(ours) - statistics.median(bare):+.1f}"])
    print_table(["Backend", "zerotrain", "Bare engine", "Difference"], table)


if __name__ == "__main__":
    main()
