"""Lets several operations share one wait for the device when they read back the sizes of their results.

Such an operation is a generator. It yields a vector of integers on the device, and is sent them as a list.
"""

import functools
from collections.abc import Callable, Generator, Sequence
from itertools import islice
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
T = TypeVar("T")
Steps = Generator[Tensor, Any, T]


class ReadsBack(Generic[P, T]):
    """Turns such a generator into a plain function. `steps` stays the generator, for `yield from` and `together`."""

    def __init__(self, steps: Callable[P, Steps[T]]) -> None:
        functools.update_wrapper(self, steps)
        self.steps = steps

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        job = self.steps(*args, **kwargs)
        answer = None
        while True:
            try:
                answer = job.send(answer).tolist()
            except StopIteration as end:
                return end.value


@ReadsBack
def together(jobs: Sequence[Steps[Any]]) -> Steps[list[Any]]:
    """The jobs' results. They advance in turn, so all of them wait only as often as the longest would alone."""
    results: list[Any] = [None] * len(jobs)
    answers: dict[int, list[int] | None] = dict.fromkeys(range(len(jobs)))
    while True:
        asked = {}
        for index, answer in answers.items():
            try:
                asked[index] = jobs[index].send(answer)
            except StopIteration as end:
                results[index] = end.value
        if not asked:
            return results
        received = yield torch.cat(list(asked.values()))
        values = iter(received)
        answers = {index: list(islice(values, len(wanted))) for index, wanted in asked.items()}
