"""The planner's order of speed beside the step times that `zerotrain bench` measures for the same choices.

python -m benchmarks.speed.plan_ranking
"""

import itertools
import statistics

from benchmarks.harness.command import configs_of, parser_for, print_row, print_table
from benchmarks.harness.launcher import ZEROTRAIN, Launcher
from zerotrain.config.read.resolving import with_engine
from zerotrain.config.schema import Config, EngineConfig


def costs(config: Config) -> list[tuple[float, EngineConfig]]:
    """With the batch whole or in two, and with the least and the most recomputing."""
    from zerotrain.memory.planner import make_plan
    from zerotrain.runtime.mesh import ranks

    choices = make_plan(config, [], ranks.size(), on_gpu=False).choices
    most = min(choices, key=lambda choice: (choice.engine.accumulate, choice.memory.activations)).engine.recompute
    wanted = [(1, []), (2, []), (1, most)]
    return [
        (choice.cost, choice.engine)
        for choice in choices
        if (choice.engine.accumulate, choice.engine.recompute) in wanted
    ]


def step_seconds(config: Config) -> float:
    from zerotrain.bench.measure import Effort, measure_job

    return statistics.median(measure_job(Effort(steps=5, warmup=1), config).step_seconds)


def main() -> None:
    arguments = parser_for(__doc__, "gpt/25m", [0], nproc=2).parse_args()
    with Launcher() as launcher:
        for config in configs_of(arguments):
            ranked = sorted(launcher.run(ZEROTRAIN, costs, config, arguments.nproc), key=lambda pair: pair[0])
            times = []
            print_table(["Backend", "Stage", "Micro-batches", "Recomputed", "Cost", "Step, ms"], [])
            for cost, engine in ranked:
                times.append(
                    launcher.run(ZEROTRAIN, step_seconds, with_engine(config, **vars(engine)), arguments.nproc)
                )
                keys = [engine.backend, engine.zero, engine.accumulate, "yes" if engine.recompute else "no"]
                print_row([*keys, f"{cost / ranked[0][0]:.2f}", f"{times[-1] * 1e3:,.0f}"])
            pairs = list(itertools.combinations(times, 2))
            print(f"{sum(a <= b for a, b in pairs)} of {len(pairs)} pairs are in the planner's order.")
            print(f"At worst, it prefers a choice that takes {max(a / b for a, b in pairs):.2f} times as long.")


if __name__ == "__main__":
    main()
