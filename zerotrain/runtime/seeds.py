"""Random state as a function of the run's seed and a position, so none has to be carried between steps."""

import contextlib
import hashlib
import random
from collections.abc import Callable, Iterator

import numpy as np
import torch

from zerotrain.runtime import devices


def derive(*parts: int | str) -> int:
    """A 32-bit seed that depends on all of `parts`."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little")


def seed_host(seed: int) -> None:
    """Seed the global generators of Python, numpy and torch on the CPU."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def seed_all(seed: int) -> None:
    seed_host(seed)
    if devices.on_gpu():
        torch.cuda.manual_seed(seed)


def seed_forward(seed: int, step: int, rank: int, micro_batch: int) -> None:
    """Seed one forward pass, and with it the dropout masks."""
    seed_all(derive("forward", seed, step, rank, micro_batch))


def remember(gpu: bool = True) -> Callable[[], None]:
    """Returns a function that puts the global generators back as they are now."""
    python = random.getstate()
    numpy = np.random.get_state()
    host = torch.get_rng_state()
    device = torch.cuda.get_rng_state() if gpu and devices.on_gpu() else None

    def restore() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(host)
        if device is not None:
            torch.cuda.set_rng_state(device)

    return restore


@contextlib.contextmanager
def state_kept(gpu: bool = True) -> Iterator[None]:
    """Put the global generators back afterwards. A forked loader worker must not touch the GPU's."""
    restore = remember(gpu)
    try:
        yield
    finally:
        restore()
