"""Peak memory per rank of a whole run, beside the formula and the bare engines."""

import sys
from collections.abc import Sequence

from benchmarks.harness.command import configs_of, mebibytes, parser_for, print_table
from benchmarks.harness.launcher import SIDES, Launcher
from benchmarks.harness.measurements import above_idle, count_parameters
from zerotrain.bench.measure import with_steps
from zerotrain.cli import options
from zerotrain.memory.formula import model_state_bytes


def main(argv: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__, "gpt/100m", (1, 2, 3), nproc=4)
    parser.add_argument("--sides", type=options.list_of(list(SIDES)), default=["zerotrain", "tuned"])
    parser.add_argument("--steps", type=options.count, default=3)
    arguments = parser.parse_args(argv)
    table = []
    with Launcher() as launcher:
        for config in configs_of(arguments):
            config = with_steps(config, arguments.steps)
            formula = model_state_bytes(count_parameters(config), arguments.nproc, config.engine, config.optimizer)
            peaks = [above_idle(launcher, SIDES[name], config, arguments.nproc) for name in arguments.sides]
            shown = [f"{mebibytes(peak)} ({peak / formula.total:.2f})" for peak in peaks]
            table.append([config.engine.backend, config.engine.zero, mebibytes(formula.total), *shown])
            print(*table[-1], file=sys.stderr)
    print_table(["Backend", "Stage", "Formula", *arguments.sides], table)


if __name__ == "__main__":
    main()
