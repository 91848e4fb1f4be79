"""Weights that a constructor takes from mapped files. They stay there until each rank reads its own piece."""

import contextlib
import mmap
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn


class Unread:
    """fp32 tensors with no memory yet, and the mapped tensors that they are to equal."""

    def __init__(self) -> None:
        self._sources: WeakKeyDictionary[torch.UntypedStorage, Tensor] = WeakKeyDictionary()
        self.is_on = False

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._sources

    @contextlib.contextmanager
    def on(self) -> Iterator[None]:
        self.is_on = True
        try:
            yield
        finally:
            self.is_on = False

    def stand_in(self, source: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor | None:
        """For `convert(source)`, if that would only widen mapped values. torch's own memory can be resized."""
        is_mapped = source.is_cpu and not source.untyped_storage().resizable() and source.is_contiguous()
        if not (is_mapped and source.is_floating_point() and source.dim() > 1 and source.numel()):
            return None
        if (like := convert(source.new_empty(0))).dtype != torch.float32 or like.is_meta:
            return None
        hollow = like.new_empty(source.shape)
        hollow.untyped_storage().resize_(0)
        self._sources[hollow.untyped_storage()] = source.view(-1)
        return hollow

    def read(self, storage: Any) -> None:
        if (source := self._sources.pop(storage, None)) is not None:
            storage.resize_(4 * len(source))
            torch.empty(0, dtype=torch.float32, device=storage.device).set_(storage).copy_(source)

    def read_all_but(self, parameters: Iterable[nn.Parameter]) -> None:
        """A parameter can wait if it is all of its source, in the same order."""
        places: dict[Any, list[nn.Parameter]] = {}
        for parameter in parameters if self._sources else ():
            places.setdefault(parameter.untyped_storage(), []).append(parameter)
        for storage, source in list(self._sources.items()):
            if [(p.numel(), p.is_contiguous()) for p in places.get(storage, ())] != [(len(source), True)]:
                self.read(storage)

    def take(self, parameter: nn.Parameter) -> Tensor | None:
        """The parameter's flat source, if it has one. It becomes zeros that take no memory until they are written."""
        source = self._sources.pop(parameter.untyped_storage(), None) if self._sources else None
        if source is not None:
            pages = mmap.mmap(-1, 4 * len(source), flags=mmap.MAP_PRIVATE)
            parameter.data = torch.frombuffer(pages, dtype=torch.float32).view(parameter.shape).to(parameter.device)
        return source
