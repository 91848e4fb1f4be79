"""The inputs of a recomputed module, from its call to its replay: on the device, in host memory or in a file."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from zerotrain.runtime import devices
from zerotrain.runtime.disk.offload_file import OffloadFile, is_dense
from zerotrain.tensors.batches import map_tensors
from zerotrain.torch_internals import version_of

Fetch = Callable[[], torch.Tensor]
# Takes a copy of an activation off the device, and returns what brings it back.
Offloader = Callable[[torch.Tensor], Fetch]


def offloader(file: OffloadFile | None) -> Offloader | None:
    """Into the file if there is one. Host memory is no other place on a CPU."""
    if file:
        return functools.partial(_to_file, file)
    return _to_host if devices.on_gpu() else None


def is_worth_offloading(tensor: torch.Tensor) -> bool:
    """What the layers before have computed. A mask, a table or a weight would stay on the device for other uses."""
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return is_plain and tensor.grad_fn is not None and is_dense(tensor)


class KeptInputs:
    """The module may edit a dict that it is given, and the replay must start from the dict as it was."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # By the id of the tensor that stands in `_arguments`.
        self._versions: dict[int, tuple[torch.Tensor, int]] = {}
        self._offloaded: dict[int, Fetch] = {}
        self._arguments = map_tensors((args, kwargs), self._note)

    def have_changed(self) -> bool:
        return any(version_of(tensor) != version for tensor, version in self._versions.values())

    def offload(self, offload: Offloader) -> None:
        """After the call. Each activation gives way to an empty tensor, which only marks its places."""
        if self.have_changed():
            return
        marks = {}
        for key, (tensor, _) in list(self._versions.items()):
            if is_worth_offloading(tensor) and tensor.device == devices.current():
                marks[key] = tensor.new_empty(0)
                self._offloaded[id(marks[key])] = offload(tensor.detach())
                del self._versions[key]
        self._arguments = map_tensors(self._arguments, lambda tensor: marks.get(id(tensor), tensor))

    def as_given(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A tensor that was given twice is one tensor again."""
        fetched = {key: fetch().requires_grad_() for key, fetch in self._offloaded.items()}
        return map_tensors(self._arguments, lambda tensor: fetched.get(id(tensor), tensor))

    def _note(self, tensor: torch.Tensor) -> torch.Tensor:
        self._versions[id(tensor)] = tensor, version_of(tensor)
        return tensor


def _to_file(file: OffloadFile, activation: torch.Tensor) -> Fetch:
    return functools.partial(file.fetch, file.copy(activation))


def _to_host(activation: torch.Tensor) -> Fetch:
    """Both copies are queued on the current stream, so the host waits for neither."""
    kept = torch.empty_like(activation, device="cpu", pin_memory=True).copy_(activation, non_blocking=True)
    return functools.partial(kept.to, activation.device, non_blocking=True)
