"""Step time of zerotrain beside the bare engines, interleaved."""

import sys
from collections.abc import Sequence

from benchmarks.harness.command import configs_of, mebibytes, parser_for, print_table
from benchmarks.harness.launcher import SIDES, ZEROTRAIN, Launcher, Side
from benchmarks.harness.measurements import measure_steps
from zerotrain.bench.measure import PHASES, Effort, Measurement
from zerotrain.bench.rows import Row, peak_bytes, summarise
from zerotrain.cli import options
from zerotrain.config.schema import Config


def interleaved(
    launcher: Launcher, sides: Sequence[Side], effort: Effort, config: Config, nproc: int, repeats: int
) -> list[Row]:
    """A summary for each side. They take turns, and the order rotates."""
    runs: dict[Side, list[Measurement]] = {side: [] for side in sides}
    for repeat in range(repeats):
        for i in range(len(sides)):
            side = sides[(i + repeat) % len(sides)]
            runs[side].append(measure_steps(launcher, side, effort, config, nproc))
    return [summarise(runs[side]) for side in sides]


def milliseconds(row: Row) -> str:
    spread = "" if row["step_seconds_spread"] is None else f" ({row['step_seconds_spread']:.0%})"
    return f"{row['step_seconds_median'] * 1e3:.0f}{spread}"


def _details(row: Row) -> str:
    phases = ", ".join(f"{phase} {row[f'{phase}_seconds'] * 1e3:.0f}" for phase in PHASES)
    return f"{milliseconds(row)} ms: {phases}; {mebibytes(peak_bytes(row))} MiB; loss {row['last_loss']:.5f}"


def main(argv: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__, "gpt/25m", (0, 1, 2, 3), nproc=2)
    parser.add_argument("--sides", type=options.list_of(list(SIDES)), default=["zerotrain", "tuned"])
    for name, default in [("steps", 5), ("warmup", 2), ("repeats", 2)]:
        parser.add_argument(f"--{name}", type=options.count, default=default)
    arguments = parser.parse_args(argv)
    sides = list(dict.fromkeys([ZEROTRAIN, *(SIDES[name] for name in arguments.sides)]))
    effort = Effort(arguments.steps, arguments.warmup)
    table = []
    with Launcher() as launcher:
        for config in configs_of(arguments):
            where = [config.engine.backend, config.engine.zero]
            rows = interleaved(launcher, sides, effort, config, arguments.nproc, arguments.repeats)
            for side, row in zip(sides, rows, strict=True):
                print(*where, side.name, _details(row), file=sys.stderr)
            ratios = [f"{rows[0]['step_seconds_median'] / row['step_seconds_median']:.2f}" for row in rows[1:]]
            table.append([*where, *map(milliseconds, rows), *ratios])
    names = [side.name for side in sides]
    print_table(["Backend", "Stage", *names, *(f"zerotrain / {name}" for name in names[1:])], table)


if __name__ == "__main__":
    main()
