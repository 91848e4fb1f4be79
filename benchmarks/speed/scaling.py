"""How the time and memory of a whole run grow with ten times the parameters, steps or samples."""

from collections.abc import Sequence
from typing import Any

from benchmarks.harness.command import make_config, mebibytes, parser_for, print_table
from benchmarks.harness.launcher import ZEROTRAIN, Launcher
from benchmarks.harness.measurements import Cost, whole_run

_TINY = {"model.layers": 1, "model.width": 16, "model.heads": 1, "data.batch_size_per_rank": 1, "train.steps": 4}
_SMALL = _TINY | {"model.layers": 2, "model.width": 64}
# What grows -> the settings, the key that is multiplied by ten, and its first value.
_CASES: dict[str, tuple[dict[str, Any], str, int]] = {
    "Parameters, 9.6M to 95M": (_TINY | {"model.width": 512}, "model.layers", 3),
    "Steps, 50 to 500": (_SMALL, "train.steps", 50),
    "Samples in a step, 8 to 80": (_TINY | {"model.layers": 4, "model.width": 256}, "data.batch_size_per_rank", 4),
    "Samples in the set, 100,000 to 1,000,000": (_SMALL, "data.train.samples", 100_000),
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__, "gpt/synthetic", (3,), nproc=2)
    arguments = parser.parse_args(argv)
    table = []
    with Launcher() as launcher:

        def cost(settings: dict[str, Any], backend: str, zero: int) -> Cost:
            config = make_config(arguments.config, settings, backend, zero)
            return whole_run(launcher, ZEROTRAIN, config, arguments.nproc)

        for backend in arguments.backend:
            for zero in arguments.zero:
                idle = cost(_TINY, backend, zero).peak_bytes
                for name, (settings, key, value) in _CASES.items():
                    small = cost(settings | {key: value}, backend, zero)
                    large = cost(settings | {key: 10 * value}, backend, zero)
                    seconds = f"{small.seconds:.1f} to {large.seconds:.1f}"
                    memory = f"{mebibytes(small.peak_bytes - idle)} to {mebibytes(large.peak_bytes - idle)}"
                    table.append([backend, zero, name, seconds, memory])
    print_table(["Backend", "Stage", "What grows", "Seconds", "MiB above idle"], table)


if __name__ == "__main__":
    main()
