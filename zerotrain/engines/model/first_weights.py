"""Builds a model that one rank could not hold, with the weights that its constructor gives in a plain process.

Every rank runs the real constructor, with the real random numbers. A parameter that has not been touched for a
while is cut down to this rank's share, and is put together again if the constructor comes back to it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from zerotrain.runtime import ranks

_WHOLE_BYTES = 48 * 2**20
_SMALLEST_BYTES = 2**18
_METADATA = {
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "is_floating_point", "requires_grad_")),
    *(
        getattr(torch.Tensor, name).__get__
        for name in ("shape", "ndim", "dtype", "device", "requires_grad", "grad_fn", "grad", "is_meta")
    ),
}


class FirstWeights(TorchFunctionMode):
    """A context for the constructor. Afterwards `restore` makes one parameter whole, for the engine to shard."""

    def __init__(self) -> None:
        super().__init__()
        self._whole: dict[int, torch.UntypedStorage] = {}
        self._parked: dict[int, tuple[torch.UntypedStorage, int, torch.Tensor]] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA:
            return func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if _in_host_memory(leaf)]
        for tensor in tensors:
            self._touch(tensor)
        result = func(*args, **(kwargs or {}))
        while tensors and len(self._whole) > 1 and sum(s.nbytes() for s in self._whole.values()) > _WHOLE_BYTES:
            self._park(self._whole.pop(next(iter(self._whole))))
        return result

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        self._whole.clear()

    def restore(self, parameter: nn.Parameter) -> None:
        """Make `parameter` whole, contiguous, in fp32 and the same on all ranks."""
        if not (_in_host_memory(parameter) and self._unpark(parameter.untyped_storage())):
            ranks.copy_from_first(parameter)
        if parameter.is_floating_point():
            parameter.data = parameter.data.float().contiguous()

    def _touch(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        known = self._unpark(storage) or self._whole.pop(storage._cdata, None) is not None
        if known or (isinstance(tensor, nn.Parameter) and storage.nbytes() >= _SMALLEST_BYTES):
            self._whole[storage._cdata] = storage

    def _park(self, storage: torch.UntypedStorage) -> None:
        if storage.resizable():
            start, stop = ranks.even_share(storage.nbytes())
            self._parked[storage._cdata] = (storage, storage.nbytes(), _as_bytes(storage)[start:stop].clone())
            storage.resize_(0)

    def _unpark(self, storage: torch.UntypedStorage) -> bool:
        if storage._cdata not in self._parked:
            return False
        _, length, share = self._parked.pop(storage._cdata)
        storage.resize_(length)
        ranks.join_shares(share, _as_bytes(storage))
        return True


def _in_host_memory(value: Any) -> bool:
    return type(value) in (torch.Tensor, nn.Parameter) and value.is_cpu and value.layout is torch.strided


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
