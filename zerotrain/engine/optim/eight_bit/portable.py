"""The code and the update in plain torch.

A parameter is cut into blocks of 64 weights, counted from its start. Each keeps the largest size of its first moments,
and of the roots of its second. A value is that size times (code / largest code)^2, so small values keep their digits.
Codes are rounded up or down by a dither, so that changes of less than one code add up rightly over the steps.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

BLOCK = 64
# The dither's strides over weights and over steps, in units of 2^-32. Both are far from any simple fraction.
WEIGHT_STRIDE = 0x6A09E667
STEP_STRIDE = 0x9E3779B9
_SMALLEST = 1e-30
_CPU_CHUNK = 2**18
_GPU_CHUNK = 2**23


class Codes(NamedTuple):
    """One kind of moment of a piece. The piece begins `lead` weights into its first block."""

    codes: Tensor
    sizes: Tensor
    lead: int

    @classmethod
    def zeros(cls, weight: Tensor, start: int, dtype: torch.dtype) -> "Codes":
        lead = start % BLOCK
        return cls(torch.zeros_like(weight, dtype=dtype), weight.new_zeros(-(-(lead + len(weight)) // BLOCK)), lead)

    def chunks(self) -> list[tuple[slice, "Codes"]]:
        """Views of some whole blocks at a time, with their places in the piece."""
        step = _CPU_CHUNK if self.codes.is_cpu else _GPU_CHUNK
        found = []
        for first in range(0, self.lead + len(self.codes), step):
            span = slice(max(first - self.lead, 0), first + step - self.lead)
            blocks = self.sizes[first // BLOCK :]
            found.append((span, Codes(self.codes[span], blocks[: step // BLOCK], 0 if first else self.lead)))
        return found

    def read(self) -> Tensor:
        roots = self._in_blocks(self.codes).float() / torch.iinfo(self.codes.dtype).max
        return (roots * roots.abs() * self.sizes[:, None]).flatten()[self.lead : self.lead + len(self.codes)]

    def write(self, values: Tensor, dither: Tensor | float = 0.5) -> None:
        blocks = self._in_blocks(values).abs()
        largest = torch.iinfo(self.codes.dtype).max
        self.sizes.copy_(blocks.amax(dim=1))
        roots = (blocks * self.sizes.clamp(min=_SMALLEST).reciprocal()[:, None]).sqrt_().flatten()
        codes = (roots[self.lead : self.lead + len(values)] * largest + dither).floor_()
        # The update divides by the second moment, so that one never rounds to zero.
        self.codes.copy_(codes.clamp_(0 if self.codes.is_signed() else 1, largest) * values.sign())

    def _in_blocks(self, values: Tensor) -> Tensor:
        return F.pad(values, (self.lead, BLOCK * len(self.sizes) - self.lead - len(values))).view(-1, BLOCK)


class Numbers(NamedTuple):
    """One step's. The gradient is `factor * gradient + decay * weight`, and the weight shrinks to `keep` of itself."""

    factor: float
    decay: float
    keep: float
    beta1: float
    rest1: float
    beta2: float
    rest2: float
    rate: float
    correction: float
    eps: float


def update(weight: Tensor, gradient: Tensor, first: Codes, second: Codes, numbers: Numbers, phase: int) -> None:
    """`phase` is the dither of the piece's first weight. The weights move by the moments before they are rounded."""
    for (span, firsts), (_, seconds) in zip(first.chunks(), second.chunks(), strict=True):
        part = weight[span]
        slope = numbers.factor * gradient[span] + numbers.decay * part
        mean = numbers.beta1 * firsts.read() + numbers.rest1 * slope
        root = (numbers.beta2 * seconds.read().square_() + numbers.rest2 * slope.square_()).sqrt_()
        part.mul_(numbers.keep).sub_(numbers.rate * mean / (root * numbers.correction + numbers.eps))
        places = torch.arange(span.start, span.start + len(part), device=part.device)
        dither = ((((phase + places * WEIGHT_STRIDE) >> 20) & 4095).float() + 0.5) / 4096
        firsts.write(mean, dither)
        seconds.write(root, dither)
