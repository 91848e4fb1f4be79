"""A rank's tensors on disk."""

import contextlib
import ctypes
import functools
import mmap
import weakref
from collections.abc import Iterable, Iterator, Sequence

import torch

from zerotrain.runtime import devices
from zerotrain.runtime.disk.extents import Extent, FreeExtents
from zerotrain.runtime.disk.folder import offload_folder
from zerotrain.runtime.disk.mapped_file import MappedFile
from zerotrain.runtime.disk.pinned_ring import PinnedRing
from zerotrain.runtime.disk.read_ahead import ReadAhead

# That of all memory which torch gives out.
_ALIGNMENT = 64


class OffloadFile:
    """A tensor in the file is an ordinary host tensor, whose memory is a stretch of the mapped file.

    So an engine can keep it, and any code that uses it gets the right values. But such a use makes its pages resident
    until `release_pages`, and a bad disk then ends the process with a signal. So whatever is done in every step works
    on copies, with `fetch` and `write`. Those also take tensors that lie elsewhere.

    A stretch is free again when its last tensor dies.
    """

    def __init__(self, path: str, rank: int) -> None:
        self._file = MappedFile(offload_folder(path), rank)
        self._free = FreeExtents()
        self.read_ahead = ReadAhead(self._file.warm)
        self.release_pages = self._file.release_pages

    @property
    def size(self) -> int:
        return self._file.size

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cpu and 0 <= tensor.data_ptr() - self._file.base < self._file.size

    def claim(self, sizes: Sequence[int]) -> None:
        """Take the disk space for further tensors of so many bytes each."""
        lengths = [_in_pages(size) for size in sizes if size]
        largest = max(lengths, default=0)
        lacking = sum(lengths) - self._free.certain_room(largest)
        if lacking > 0:
            self._free.give_back(self._file.grow(lacking + largest))

    def empty(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        if not numel:
            return torch.empty(0, dtype=dtype, device="cpu")
        extent = self._take(_in_pages(numel * dtype.itemsize))
        memory = (ctypes.c_char * extent.length).from_address(self._file.base + extent.start)
        # Until then, the finalizer also keeps the file mapped.
        weakref.finalize(memory, self._give_back, extent).atexit = False
        return torch.frombuffer(memory, dtype=dtype, count=numel)

    def copy(self, values: torch.Tensor) -> torch.Tensor:
        """A new tensor in the file, with the strides of `values` if those are dense."""
        if not is_dense(values):
            values = values.contiguous()
        home = self.empty(values.numel(), values.dtype).as_strided(values.shape, values.stride())
        self.write(home, values)
        return home

    def read(self, home: torch.Tensor) -> torch.Tensor:
        """The values on the host. Any thread may call this."""
        if not self.holds(home):
            return home.cpu()
        values = _placed_like(home, home.device)
        self._file.read(values.data_ptr(), self._extent_of(home))
        return values

    def fetch(self, home: torch.Tensor) -> torch.Tensor:
        """The values on the rank's device."""
        if not self.holds(home):
            return home.to(devices.current())
        whole = self._extent_of(home)
        self.read_ahead.note(whole)
        if not devices.on_gpu():
            return self.read(home)

        def read(part: torch.Tensor, offset: int) -> None:
            self._file.read(part.data_ptr(), Extent(whole.start + offset, len(part)))

        values = _placed_like(home, devices.current())
        self._ring.upload(read, _as_bytes(values))
        return values

    def write(self, home: torch.Tensor, values: torch.Tensor) -> None:
        """As `home.copy_(values)`, for values of the same shape."""
        if not self.holds(home):
            home.copy_(values if values.device == home.device else self.fetch(values))
            return
        if values.shape != home.shape:
            raise RuntimeError(f"Values of shape {list(values.shape)} do not fit {list(home.shape)}.")
        if self.holds(values):
            values = self.read(values)
        if values.dtype != home.dtype or values.stride() != home.stride():
            values = torch.empty_like(home, device=values.device).copy_(values)
        start = self._extent_of(home).start

        def write(part: torch.Tensor, offset: int) -> None:
            self._file.write(part.data_ptr(), Extent(start + offset, part.nbytes))

        if values.is_cpu:
            write(values, 0)
        else:
            self._ring.download(_as_bytes(values), write)

    def move_in(self, tensor: torch.Tensor) -> None:
        """This very tensor then lies in the file. Its views stay where they are."""
        if not self.holds(tensor):
            tensor.data = self.copy(tensor.data)

    @contextlib.contextmanager
    def at_hand(self, tensors: Iterable[torch.Tensor], to_change: bool = True) -> Iterator[None]:
        """Inside, these very tensors lie on the device."""
        homes = []
        try:
            for tensor in tensors:
                if self.holds(tensor):
                    homes.append((tensor, tensor.data))
                    tensor.data = self.fetch(tensor)
            yield
            # One that has been given another shape or type stays where it is.
            homes = [
                (tensor, home) for tensor, home in homes if (tensor.shape, tensor.dtype) == (home.shape, home.dtype)
            ]
            if to_change:
                for tensor, home in homes:
                    self.write(home, tensor.data)
        finally:
            for tensor, home in homes:
                tensor.data = home

    @functools.cached_property
    def _ring(self) -> PinnedRing:
        return PinnedRing()

    def _take(self, length: int) -> Extent:
        extent = self._free.take(length)
        while extent is None:
            self._free.give_back(self._file.grow(length - min(self._free.free_before(self.size), length - 1)))
            extent = self._free.take(length)
        return extent

    def _give_back(self, extent: Extent) -> None:
        self._free.give_back(extent)

    def _extent_of(self, home: torch.Tensor) -> Extent:
        assert is_dense(home), "only whole stretches are read and written"
        return Extent(home.data_ptr() - self._file.base, home.nbytes)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its values fill one stretch of memory, in any order of its axes."""
    return tensor.is_contiguous() or torch.empty_like(tensor, device="meta").stride() == tensor.stride()


def _placed_like(home: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Empty, and as far from an aligned address as `home` is. How a matrix product rounds depends on that."""
    lead = home.data_ptr() % _ALIGNMENT // home.itemsize
    return torch.empty(lead + home.numel(), dtype=home.dtype, device=device).as_strided(home.shape, home.stride(), lead)


def _as_bytes(dense: torch.Tensor) -> torch.Tensor:
    return dense.detach().as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _in_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
