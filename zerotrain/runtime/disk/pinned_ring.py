"""A few pinned buffers, through which bytes travel between a file and a GPU."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

BUFFERS = 4
BUFFER_BYTES = 8 * 2**20

# Fills or drains host bytes, which stand this far from the start of the whole.
Transfer = Callable[[torch.Tensor, int], None]


class _Stretch(NamedTuple):
    offset: int
    on_device: torch.Tensor
    pinned: torch.Tensor
    # Marks the end of the device's last copy from or to the buffer.
    copied: torch.cuda.Event


class PinnedRing:
    """The host works on one buffer while the device copies the others. Copies run on the caller's stream."""

    def __init__(self) -> None:
        buffers = [torch.empty(BUFFER_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True) for _ in range(BUFFERS)]
        self._ring = itertools.cycle([(buffer, torch.cuda.Event()) for buffer in buffers])

    def upload(self, read: Transfer, target: torch.Tensor) -> None:
        """Fill the device's bytes `target`. The last copies are still under way when it returns."""
        for stretch in self._stretches(target):
            read(stretch.pinned, stretch.offset)
            stretch.on_device.copy_(stretch.pinned, non_blocking=True)
            stretch.copied.record()

    def download(self, source: torch.Tensor, write: Transfer) -> None:
        """All of the device's bytes `source` have been written when it returns."""
        arriving = deque[_Stretch]()

        def write_oldest() -> None:
            oldest = arriving.popleft()
            oldest.copied.synchronize()
            write(oldest.pinned, oldest.offset)

        for stretch in self._stretches(source):
            stretch.pinned.copy_(stretch.on_device, non_blocking=True)
            stretch.copied.record()
            arriving.append(stretch)
            if len(arriving) == BUFFERS:
                write_oldest()
        while arriving:
            write_oldest()

    def _stretches(self, whole: torch.Tensor) -> Iterator[_Stretch]:
        """Each comes with the next buffer, once the device has done with that."""
        for offset in range(0, len(whole), BUFFER_BYTES):
            buffer, copied = next(self._ring)
            copied.synchronize()
            part = whole[offset : offset + BUFFER_BYTES]
            yield _Stretch(offset, part, buffer[: len(part)], copied)
