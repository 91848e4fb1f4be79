"""Wall time of a cold one-step run of a tiny GPT on one rank: `zerotrain train` beside the bare engine."""

import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness.launcher import make_config, print_table
from zerotrain.engine.backends import support

_SETTINGS = {"train.steps": 1, "data.val": None, "data.batch_size_per_rank": 1}
# The config comes ready-made, so the bare loop does not pay for reading one.
_BARE = """
import pickle, sys
from benchmarks.harness.peers.loop import Effort, ranks, train_peer
ranks.join(60)
train_peer(False, Effort(1, 0), pickle.load(sys.stdin.buffer))
"""


def seconds(words: Sequence[str], given: bytes = b"") -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *words], input=given, check=True, capture_output=True)
    return time.perf_counter() - started


def both(backend: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--backend", backend, "--zero", "2", "--work-dir", str(Path(folder, "run")), "--cfg-options"]
        ours = seconds(
            ["-m", "zerotrain", "train", "gpt/synthetic", *flags, *(f"{k}={v}" for k, v in _SETTINGS.items())]
        )
    return ours, seconds(["-c", _BARE], pickle.dumps(make_config("gpt/synthetic", _SETTINGS, backend, 2)))


def main() -> None:
    table = []
    for backend in filter(support.is_installed, support.BACKENDS):
        # The first pair builds the kernels, and fills the file cache.
        ours, bare = zip(*[both(backend) for _ in range(3)][1:], strict=True)
        shown = [f"{statistics.median(side):.1f} ({min(side):.1f} to {max(side):.1f})" for side in (ours, bare)]
        table.append([backend, *shown, f"{statistics.median(ours) - statistics.median(bare):+.1f}"])
    print_table(["Backend", "zerotrain", "Bare engine", "Difference"], table)


if __name__ == "__main__":
    main()
