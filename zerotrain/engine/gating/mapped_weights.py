"""Leaves the weights that a constructor takes from mapped files in those files, until each rank reads its piece."""

import contextlib
import mmap
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from zerotrain.tensors.widened import HALF_TYPES
from zerotrain.utils.malloc import page_out


class _Source(NamedTuple):
    # Flat, and as the file has them.
    values: Tensor
    # That of the model's tensor.
    dtype: torch.dtype


class MappedWeights:
    """Meanwhile the model has hollow tensors, which have no memory."""

    def __init__(self) -> None:
        self._hollow: WeakKeyDictionary[torch.UntypedStorage, _Source] = WeakKeyDictionary()
        # Those that the constructor has used. They become hollow again if it has only read them.
        self._filled: WeakKeyDictionary[torch.UntypedStorage, _Source] = WeakKeyDictionary()
        self.is_on = False
        self.was_on = False

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._hollow

    @contextlib.contextmanager
    def on(self) -> Iterator[None]:
        self.is_on = True
        self.was_on = True
        try:
            yield
        finally:
            self.is_on = False

    def stand_in(self, source: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor | None:
        """For `convert(source)`, if that would at most widen mapped values. torch's own memory can be resized."""
        is_mapped = source.is_cpu and not source.untyped_storage().resizable() and source.is_contiguous()
        is_a_weight = source.dim() > (0 if source.dtype in HALF_TYPES else 1)
        if not (is_mapped and is_a_weight and source.numel()):
            return None
        like = convert(source.new_empty(0))
        if like.dtype not in (torch.float32, source.dtype) or like.is_meta:
            return None
        hollow = like.new_empty(source.shape)
        hollow.untyped_storage().resize_(0)
        self._hollow[hollow.untyped_storage()] = _Source(source.view(-1), like.dtype)
        release_pages(source)
        return hollow

    def stored_type(self, parameter: Tensor) -> torch.dtype:
        source = self._hollow.get(parameter.untyped_storage()) if self._hollow else None
        return source.values.dtype if source else parameter.dtype

    def fill(self, storage: Any) -> bool:
        """Whether it was hollow."""
        source = self._hollow.pop(storage, None)
        if source is None:
            return False
        storage.resize_(source.dtype.itemsize * len(source.values))
        _flat(storage, source.dtype).copy_(source.values)
        release_pages(source.values)
        self._filled[storage] = source
        return True

    def empty_again(self, storage: Any) -> bool:
        """Whether it still had the file's values, and is hollow now."""
        source = self._filled.pop(storage, None)
        if source is None or not storage.resizable():
            return False
        is_unchanged = torch.equal(_flat(storage, source.dtype), source.values.to(storage.device, source.dtype))
        release_pages(source.values)
        if is_unchanged:
            storage.resize_(0)
            self._hollow[storage] = source
        return is_unchanged

    def take_over(self, other: "MappedWeights", storage: Any) -> None:
        if storage in other._hollow:
            self._hollow[storage] = other._hollow.pop(storage)

    def fill_all_but(self, parameters: Iterable[nn.Parameter]) -> None:
        """A parameter can wait if it is all of its source, in the same order."""
        places: dict[Any, list[nn.Parameter]] = {}
        for parameter in parameters if self._hollow else ():
            places.setdefault(parameter.untyped_storage(), []).append(parameter)
        for storage, source in list(self._hollow.items()):
            forms = [(p.numel(), p.dtype, p.is_contiguous()) for p in places.get(storage, ())]
            if forms != [(len(source.values), source.dtype, True)]:
                self.fill(storage)
        self._filled.clear()

    def take(self, parameter: nn.Parameter, dtype: torch.dtype) -> Tensor | None:
        """The parameter's flat source, if it has one. It becomes zeros that take no memory until they are written."""
        source = self._hollow.pop(parameter.untyped_storage(), None) if self._hollow else None
        if source is None:
            return None
        pages = mmap.mmap(-1, dtype.itemsize * len(source.values), flags=mmap.MAP_PRIVATE)
        parameter.data = torch.frombuffer(pages, dtype=dtype).view(parameter.shape).to(parameter.device)
        return source.values


def release_pages(values: Tensor) -> None:
    """Of a mapped file. They would count as this process's until the whole file has been read."""
    page_out(values.data_ptr(), values.nbytes)


def _flat(storage: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)
