"""Builds a model that one rank could not hold, with the weights that its constructor gives in a plain process.

Every rank runs the real constructor, with the real random numbers. A parameter that has not been touched for a
while is cut down to this rank's share, and is put together again if the constructor comes back to it.
"""

import contextlib
import mmap
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from zerotrain.engine.gating.proxy import VIEWS
from zerotrain.runtime.disk.offload_file import OffloadFile
from zerotrain.runtime.mesh.mesh import Mesh
from zerotrain.torch_internals import DisableTorchFunction, function_modes, storage_id, tree_leaves

WHOLE_BYTES = 48 * 2**20
_SMALLEST_BYTES = 2**18
_METADATA = {
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "is_floating_point", "requires_grad_")),
    *(
        getattr(torch.Tensor, name).__get__
        for name in ("shape", "ndim", "dtype", "device", "requires_grad", "grad_fn", "grad", "is_meta")
    ),
    torch.Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
}
# These give another tensor of the same memory. What is then done with that one decides whether it must be whole.
_ALIASING = {torch.Tensor.detach, torch.Tensor.data.__get__}  # type: ignore[attr-defined]
# Methods of a tensor and functions of nn.init that do not read what their first argument held.
_OVERWRITING = {
    *(getattr(torch.Tensor, name) for name in ("normal_", "uniform_", "zero_", "fill_", "copy_")),
    *(getattr(nn.init, name) for name in ("normal_", "uniform_", "constant_", "kaiming_uniform_")),
}


class MappedWeights:
    """Weights that a constructor takes from mapped files. They stay there until each rank reads its own piece.

    Meanwhile the model has fp32 tensors with no memory.
    """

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
        like = convert(source.new_empty(0))
        if like.dtype != torch.float32 or like.is_meta:
            return None
        hollow = like.new_empty(source.shape)
        hollow.untyped_storage().resize_(0)
        self._sources[hollow.untyped_storage()] = source.view(-1)
        return hollow

    def read(self, storage: Any) -> None:
        source = self._sources.pop(storage, None)
        if source is not None:
            storage.resize_(4 * len(source))
            torch.empty(0, dtype=torch.float32, device=storage.device).set_(storage).copy_(source)

    def read_all_but(self, parameters: Iterable[nn.Parameter]) -> None:
        """A parameter can wait if it is all of its source, in the same order."""
        if not self._sources:
            return
        places: dict[Any, list[nn.Parameter]] = {}
        for parameter in parameters:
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


class _Parked(NamedTuple):
    """A storage that has given up its memory, the bytes that it had, and this rank's even share of them."""

    storage: torch.UntypedStorage
    length: int
    share: torch.Tensor


class _ParkedParameter(nn.Parameter):
    """A parameter that is still cut down after its constructor's context. All ranks make it whole at its first use."""

    init: "ShardedInit"

    @classmethod
    def __torch_function__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_a_property = getattr(func, "__name__", "") == "__get__" and func not in _ALIASING and func not in VIEWS
        with DisableTorchFunction():
            if func not in _METADATA and not is_a_property:
                for parameter in tree_leaves((args, kwargs)):
                    if type(parameter) is cls:
                        _as_plain(parameter)._unpark(parameter, blank=False)
            return func(*args, **(kwargs or {}))


def _as_plain(parameter: Any) -> "ShardedInit":
    """Return the context that has its share."""
    parameter.__class__ = nn.Parameter
    return vars(parameter).pop("init")


class ShardedInit(TorchFunctionMode):
    """A context for the constructor. Afterwards `restore` makes one parameter whole, for the engine to shard.

    Given a `file`, the shares wait there.
    """

    def __init__(self, mesh: Mesh, file: OffloadFile | None = None) -> None:
        super().__init__()
        self._mesh = mesh
        self._file = file
        # By the storage's id: those that are whole, with the least recently used first, and those that are cut down.
        self._whole: dict[int, torch.UntypedStorage] = {}
        self._parked: dict[int, _Parked] = {}
        self._keeps_whole = False
        self.mapped = MappedWeights()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA or (func in _ALIASING and self._is_parked(args[0])):
            return func(*args, **(kwargs or {}))
        if self.mapped.is_on and func is torch.Tensor.to and _in_memory(args[0]):
            hollow = self.mapped.stand_in(args[0], lambda tensor: func(tensor, *args[1:], **(kwargs or {})))
            if hollow is not None:
                return hollow
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if _in_memory(leaf)]
        # The first is left to the last, in case another argument is the same memory.
        for i, tensor in reversed(list(enumerate(tensors))):
            self._touch(tensor, blank=i == 0 and func in _OVERWRITING)
        result = func(*args, **(kwargs or {}))
        if tensors:
            self._make_room()
        return result

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        self._whole.clear()

    def hand_to_parameters(self, parameters: Iterable[nn.Parameter]) -> None:
        """After the context, if the user's code runs before an engine takes the model."""
        for parameter in parameters:
            if self._is_parked(parameter):
                parameter.__class__ = _ParkedParameter
                vars(parameter)["init"] = self

    def take_over(self, model: nn.Module) -> None:
        """The shares of the parameters that an earlier context has handed them to."""
        for parameter in model.parameters():
            if type(parameter) is _ParkedParameter:
                earlier = _as_plain(parameter)
                key = storage_id(parameter.untyped_storage())
                if key in earlier._parked:
                    self._parked[key] = earlier._parked.pop(key)

    @contextlib.contextmanager
    def keeping_whole(self) -> Iterator[None]:
        """Inside, what all ranks have touched stays whole, so that one may go on alone."""
        self._keeps_whole = True
        try:
            yield
        finally:
            self._keeps_whole = False
        # The ranks have used them in different orders, and must cut down the same ones.
        with DisableTorchFunction():
            while self._whole:
                self._park(self._whole.popitem()[1])

    def restore(self, parameter: nn.Parameter, blank: bool = False) -> None:
        """Make `parameter` whole, contiguous and in fp32, and unless it may be `blank`, the same on all ranks."""
        was_parked = self._is_parked(parameter)
        if was_parked:
            self._unpark(parameter, blank)
        elif not blank:
            self._mesh.world.broadcast(parameter)
        if parameter.is_floating_point() and parameter.dtype != torch.float64:
            parameter.data = parameter.data.float().contiguous()

    def _is_parked(self, tensor: torch.Tensor) -> bool:
        return _in_memory(tensor) and (storage_id(tensor.untyped_storage()) in self._parked or tensor in self.mapped)

    def _make_room(self) -> None:
        if self._keeps_whole:
            return
        while len(self._whole) > 1 and sum(storage.nbytes() for storage in self._whole.values()) > WHOLE_BYTES:
            self._park(self._whole.pop(next(iter(self._whole))))

    def _register(self, _module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        """A loader never touches the parameters that it has put together from several tensors."""
        with DisableTorchFunction():
            if _in_memory(parameter) and not self._is_parked(parameter):
                self._touch(parameter, blank=False)
                self._make_room()

    def _touch(self, tensor: torch.Tensor, blank: bool) -> None:
        storage = tensor.untyped_storage()
        known = self._unpark(tensor, blank) or self._whole.pop(storage_id(storage), None) is not None
        if known or (isinstance(tensor, nn.Parameter) and storage.nbytes() >= _SMALLEST_BYTES):
            self._whole[storage_id(storage)] = storage

    def _park(self, storage: torch.UntypedStorage) -> None:
        if storage.resizable():
            start, stop = self._mesh.shard.even_share(storage.nbytes())
            share = _as_bytes(storage)[start:stop]
            kept = self._file.copy(share) if self._file else share.clone()
            self._parked[storage_id(storage)] = _Parked(storage, storage.nbytes(), kept)
            storage.resize_(0)

    def _unpark(self, tensor: torch.Tensor, blank: bool) -> bool:
        """With `blank`, nobody needs the values of `tensor`. If it is all of its storage, nothing is sent."""
        storage = tensor.untyped_storage()
        self.mapped.read(storage)
        if storage_id(storage) not in self._parked:
            return False
        _, length, share = self._parked.pop(storage_id(storage))
        storage.resize_(length)
        if blank and tensor.is_contiguous() and tensor.nbytes == length:
            _as_bytes(storage).zero_()
        else:
            self._mesh.shard.join_shares(self._file.read(share) if self._file else share, _as_bytes(storage))
        return True


def building_in_shards() -> list[ShardedInit]:
    """The contexts that are active."""
    return [mode for mode in function_modes() if isinstance(mode, ShardedInit)]


@contextlib.contextmanager
def from_mapped_files() -> Iterator[None]:
    """In here, a constructor may load weights from files that stay as they are."""
    with contextlib.ExitStack() as stack:
        for mode in building_in_shards():
            stack.enter_context(mode.mapped.on())
            stack.enter_context(register_module_parameter_registration_hook(mode._register))
        yield


def _in_memory(value: Any) -> bool:
    return type(value) in (torch.Tensor, nn.Parameter) and not value.is_meta and value.layout is torch.strided


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
