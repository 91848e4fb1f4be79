"""`portable.update` in one launch. Only `kernels` imports this, once Triton is found."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zerotrain.engine.optim.eight_bit.portable import BLOCK, WEIGHT_STRIDE, Codes, Numbers

CONSTANTS = {"BLOCKS": 16, "BLOCK": BLOCK, "STRIDE": WEIGHT_STRIDE}


def update(weight: Tensor, gradient: Tensor, first: Codes, second: Codes, numbers: Numbers, phase: int) -> None:
    tensors = weight, gradient, first.codes, second.codes, first.sizes, second.sizes
    with torch.cuda.device_of(weight):
        # The phase goes as a signed number, so that its type is the same in every launch.
        update_kernel[(triton.cdiv(len(first.sizes), CONSTANTS["BLOCKS"]),)](
            *tensors, len(weight), first.lead, (phase + 2**31) % 2**32 - 2**31, *map(float, numbers), **CONSTANTS
        )


# Triton reads a kernel's annotations as types of its own, so these arguments have none of Python's.
@triton.jit(do_not_specialize=["length", "lead", "phase"])
def update_kernel(  # type: ignore[no-untyped-def]
    weight, gradient, first, second, first_sizes, second_sizes, length, lead, phase,
    factor, decay, keep, beta1, rest1, beta2, rest2, rate, correction, eps,
    BLOCKS: tl.constexpr, BLOCK: tl.constexpr, STRIDE: tl.constexpr,
):  # fmt: skip
    blocks = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    places = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :] - lead
    inside = (places >= 0) & (places < length)
    used = blocks * BLOCK - lead < length
    a = tl.load(first + places, inside, 0).to(tl.float32) / 127
    b = tl.load(second + places, inside, 0).to(tl.float32) / 255
    values = tl.load(weight + places, inside, 0.0)
    slope = factor * tl.load(gradient + places, inside, 0.0) + decay * values
    mean = beta1 * (a * tl.abs(a) * tl.load(first_sizes + blocks, used, 0.0)[:, None]) + rest1 * slope
    before = b * b * tl.load(second_sizes + blocks, used, 0.0)[:, None]
    root = tl.sqrt(beta2 * (before * before) + rest2 * (slope * slope))
    tl.store(weight + places, values * keep - rate * mean / (root * correction + eps), inside)

    largest_mean = tl.max(tl.abs(mean), 1)
    largest_root = tl.max(root, 1)
    tl.store(first_sizes + blocks, largest_mean, used)
    tl.store(second_sizes + blocks, largest_root, used)
    dither = ((((phase + places * STRIDE) >> 20) & 4095).to(tl.float32) + 0.5) / 4096
    a = tl.minimum(tl.floor(tl.sqrt(tl.abs(mean) / tl.maximum(largest_mean, 1e-30)[:, None]) * 127 + dither), 127.0)
    b = tl.minimum(tl.floor(tl.sqrt(root / tl.maximum(largest_root, 1e-30)[:, None]) * 255 + dither), 255.0)
    tl.store(first + places, tl.where(mean < 0, -a, a).to(tl.int32).to(tl.int8), inside)
    tl.store(second + places, tl.where(root > 0, tl.maximum(b, 1.0), 0.0).to(tl.int32).to(tl.uint8), inside)
