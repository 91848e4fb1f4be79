"""How a step and a whole run grow from 500 to 5,000 small tensors, and so with nothing but their number."""

import statistics
from collections.abc import Sequence
from functools import partial

import torch
from torch import nn

from benchmarks.harness.command import make_config, parser_for, print_table
from benchmarks.harness.launcher import ZEROTRAIN, Launcher
from benchmarks.harness.measurements import whole_run
from zerotrain.bench.measure import Effort, measure_job

_COUNTS = (500, 5000)
_SETTINGS: dict[str, object] = {"data.val": None, "evaluation": {}, "optimizer.groups": [], "train.steps": 3}
_EFFORT = Effort(steps=5, warmup=3)


class Chain(nn.Sequential):
    def __init__(self, tensors: int) -> None:
        super().__init__(*(nn.Linear(16, 16) for _ in range(tensors // 2)))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = tokens[:, :16].float().sin()
        for layer in self:
            x = x + 0.01 * layer(x).tanh()
        return x.square().mean()


def _growth(small: float, large: float) -> str:
    return f"{small:.2f} to {large:.2f} s, {large / small:.1f} times"


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parser_for(__doc__, "gpt/synthetic", (3,), nproc=2).parse_args(argv)
    table = []
    with Launcher() as launcher:
        for backend in arguments.backend:
            for zero in arguments.zero:
                steps = []
                runs = []
                for count in _COUNTS:
                    model = dict(type="benchmarks.speed.tensors:Chain", tensors=count)
                    config = make_config(arguments.config, _SETTINGS | {"model": model}, backend, zero)
                    measured = launcher.run(ZEROTRAIN, partial(measure_job, _EFFORT), config, arguments.nproc)
                    steps.append(statistics.median(measured.step_seconds))
                    runs.append(whole_run(launcher, ZEROTRAIN, config, arguments.nproc).seconds)
                table.append([backend, zero, _growth(*steps), _growth(*runs)])
    print_table(["Backend", "Stage", "Step", "Whole run of 3 steps"], table)


if __name__ == "__main__":
    main()
