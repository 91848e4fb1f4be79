"""Memory and time of a language model's output layer and loss, in chunks and whole.

python -m benchmarks.memory.logits

Each side has a process of its own, and they take their passes in turn. The peak is above the process with its inputs,
so it counts the weight's gradient.
"""

import argparse
import contextlib
import functools
import time
from typing import NamedTuple

import torch
from torch.nn import functional as F

from benchmarks.harness.command import mebibytes, paired_ratio, print_row, print_table
from benchmarks.harness.worker import Worker
from zerotrain.bench.measure import library_bytes
from zerotrain.logits import Targets, linear_cross_entropy
from zerotrain.runtime.allocator import host_memory

VOCABULARY = 50_257
# Tokens and width.
CASES = [(2048, 384), (2048, 768), (4096, 768)]


class Pass(NamedTuple):
    """`peak` is the process's so far, and `gradients` is a sample of them."""

    seconds: float
    peak: int
    gradients: list[float]


@functools.cache
def inputs(tokens: int, width: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int]:
    host_memory.tune_allocator("pool")
    torch.manual_seed(0)
    torch.optim.SGD([torch.zeros(1)])  # A run has paid for the imports that an optimizer brings.
    hidden = torch.randn(tokens, width)
    weight = torch.empty(VOCABULARY, width).normal_(std=0.02)
    idle = host_memory.resident_bytes() - library_bytes()
    return hidden.requires_grad_(), weight.requires_grad_(), torch.randint(VOCABULARY, (tokens,)), idle


def one_pass(chunked: bool, tokens: int, width: int) -> Pass:
    hidden, weight, targets, idle = inputs(tokens, width)
    started = time.perf_counter()
    if chunked:
        loss = linear_cross_entropy(hidden, weight, None, Targets(targets))
    else:
        loss = F.cross_entropy(F.linear(hidden, weight), targets)
    gradients = torch.autograd.grad(loss, [hidden, weight])
    seconds = time.perf_counter() - started
    peak = host_memory.peak_resident_bytes() - library_bytes() - idle
    return Pass(seconds, peak, torch.cat([gradient[:, 0] for gradient in gradients]).tolist())


def compare(tokens: int, width: int, passes: int) -> list[str]:
    chunked = []
    whole = []
    with (
        contextlib.closing(Worker(host_memory.prefer_huge_pages)) as ours,
        contextlib.closing(Worker(host_memory.prefer_huge_pages)) as theirs,
    ):
        for _ in range(1 + passes):
            chunked.append(ours.call(one_pass, True, tokens, width))
            whole.append(theirs.call(one_pass, False, tokens, width))
    # The first pass warms up.
    times = paired_ratio([each.seconds for each in chunked[1:]], [each.seconds for each in whole[1:]])
    expected = torch.tensor(whole[-1].gradients)
    gap = (torch.tensor(chunked[-1].gradients) - expected).norm() / expected.norm()
    peak = chunked[-1].peak
    whole_peak = whole[-1].peak
    return [mebibytes(peak), mebibytes(whole_peak), f"{peak / whole_peak:.3f}", times, f"{gap:.0e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passes", type=int, default=2)
    passes = parser.parse_args().passes
    print_table(["Tokens", "Width", "Peak, MiB", "Whole", "Ratio", "Ratio of time", "Gap in the gradient"], [])
    for tokens, width in CASES:
        print_row([tokens, width, *compare(tokens, width, passes)])


if __name__ == "__main__":
    main()
