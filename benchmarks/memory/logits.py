"""Memory and time of a language model's output layer and loss, in chunks and whole.

python -m benchmarks.memory.logits

Each side has a process of its own, and they take their passes in turn. The peak is above the process with its inputs,
so it counts the weight's gradient.
"""

import argparse
import contextlib
import functools
import time

import torch
from torch.nn import functional as F

from benchmarks.harness.launcher import mebibytes, print_row, print_table
from benchmarks.harness.worker import Worker
from benchmarks.speed.against import ratio
from zerotrain.bench.measure import library_bytes
from zerotrain.logits import Targets, linear_cross_entropy
from zerotrain.runtime.allocator import host_memory

VOCABULARY = 50_257
# Tokens and width.
CASES = [(2048, 384), (2048, 768), (4096, 768)]


@functools.cache
def inputs(tokens: int, width: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int]:
    host_memory.tune_allocator("pool")
    torch.manual_seed(0)
    torch.optim.SGD([torch.zeros(1)])  # A run has paid for the imports that an optimizer brings.
    hidden = torch.randn(tokens, width)
    weight = torch.empty(VOCABULARY, width).normal_(std=0.02)
    idle = host_memory.resident_bytes() - library_bytes()
    return hidden.requires_grad_(), weight.requires_grad_(), torch.randint(VOCABULARY, (tokens,)), idle


def one_pass(chunked: bool, tokens: int, width: int) -> tuple[float, int, list[float]]:
    """Seconds, the peak so far, and a sample of the gradients."""
    hidden, weight, targets, idle = inputs(tokens, width)
    started = time.perf_counter()
    if chunked:
        loss = linear_cross_entropy(hidden, weight, None, Targets(targets))
    else:
        loss = F.cross_entropy(F.linear(hidden, weight), targets)
    gradients = torch.autograd.grad(loss, [hidden, weight])
    seconds = time.perf_counter() - started
    peak = host_memory.peak_resident_bytes() - library_bytes() - idle
    return seconds, peak, torch.cat([gradient[:, 0] for gradient in gradients]).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passes", type=int, default=2)
    passes = parser.parse_args().passes
    print_table(["Tokens", "Width", "Peak, MiB", "Whole", "Ratio", "Ratio of time", "Gap in the gradient"], [])
    for case in CASES:
        with contextlib.ExitStack() as stack:
            sides = [stack.enter_context(contextlib.closing(Worker(host_memory.prefer_huge_pages))) for _ in range(2)]
            rounds = [[side.call(one_pass, i == 0, *case) for i, side in enumerate(sides)] for _ in range(1 + passes)]
        (_, peak, ours), (_, whole, theirs) = rounds[-1]
        times = ratio(*([seconds for seconds, _, _ in side] for side in zip(*rounds[1:], strict=True)))
        gap = (torch.tensor(ours) - torch.tensor(theirs)).norm() / torch.tensor(theirs).norm()
        print_row([*case, mebibytes(peak), mebibytes(whole), f"{peak / whole:.3f}", times, f"{gap:.0e}"])


if __name__ == "__main__":
    main()
