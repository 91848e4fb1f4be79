"""Keeps the values of a batch's integers and booleans in a pass on fake tensors.

A model reads labels, masks and positions to choose its path. With their values it takes the path of the real run.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from zerotrain.torch_internals import TorchDispatchMode, schema_of, tree_leaves, tree_map_only

aten = torch.ops.aten

# A larger result, such as the mask of a very long sequence, stays fake.
_LARGEST_BYTES = 64 * 2**20


def keeps_values(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


class KnownValues(TorchDispatchMode):
    """Stands in for `fake_mode`. What follows from real integers and booleans alone is computed, and the rest faked."""

    def __init__(self, fake_mode: Any) -> None:
        super().__init__()
        self._fake_mode = fake_mode
        # The real storages into which something fake has been written.
        self._stale = WeakIdKeyDictionary()
        self._reads = _NoStaleReads(self._stale)

    def __enter__(self) -> Any:
        self._reads.__enter__()
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        self._reads.__exit__(*details)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A fake tensor answers what its device is through an operator.
        if func is torch.ops.prim.device.default:
            return func(*args, **kwargs)
        if func.name().endswith("::_grouped_mm"):
            return self._grouped_product(func, args, kwargs)
        inputs = _tensors((args, kwargs))
        if inputs and not any(map(_is_real, inputs)):
            with self._fake_mode:
                return func(*args, **kwargs)
        if func.is_view and _is_real(inputs[0]):
            return func(*args, **kwargs)
        if all(map(self._is_known, inputs)):
            return self._from_known(func, args, kwargs)
        if func is aten.index.Tensor:
            args = (args[0], [part for index in args[1] for part in self._as_positions(index)])
        result = self._fake(func, args, kwargs)
        written = [tensor for tensor in _written(func, args, kwargs) if _is_real(tensor)]
        for tensor in written:
            self._stale[tensor.untyped_storage()] = True
        return written[0] if written and isinstance(result, Tensor) else result

    def _grouped_product(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Mixtures of experts use it. Its kernel takes any type, and its rule for fake tensors only bf16."""
        left, right, *rest = args
        with self._fake_mode:
            return func(left.bfloat16(), right.bfloat16(), *rest, **kwargs).to(left.dtype)

    def _from_known(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_decided_by_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        if is_decided_by_values or schema_of(func).is_mutable:
            return func(*args, **kwargs)
        fake = self._fake(func, args, kwargs)
        if all(keeps_values(tensor) and tensor.nbytes <= _LARGEST_BYTES for tensor in _tensors(fake)):
            return func(*args, **kwargs)
        return fake

    def _fake(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # Given real tensors alone, the mode would compute some operators after all.
        args, kwargs = tree_map_only(Tensor, self._without_values, (args, kwargs))
        with self._fake_mode:
            return func(*args, **kwargs)

    def _without_values(self, tensor: Tensor) -> Tensor:
        if not _is_real(tensor):
            return tensor
        is_constant = tensor.numel() == 1 and tensor.untyped_storage() not in self._stale
        with self._fake_mode:
            if is_constant:
                # The mode itself follows single numbers, such as that of `torch.tensor(0.5)`.
                return aten.lift_fresh.default(tensor)
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)

    def _is_known(self, tensor: Tensor) -> bool:
        return _is_real(tensor) and keeps_values(tensor) and tensor.untyped_storage() not in self._stale

    def _as_positions(self, index: Tensor | None) -> tuple[Tensor | None, ...]:
        """A fake tensor can be indexed by positions, whose number is known, and not by a mask."""
        if index is not None and index.dtype == torch.bool and index.ndim and self._is_known(index):
            return index.nonzero(as_tuple=True)
        return (index,)


class _NoStaleReads(TorchFunctionMode):
    """These methods read a tensor's memory without an operator."""

    def __init__(self, stale: WeakIdKeyDictionary) -> None:
        super().__init__()
        self._stale = stale

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_a_read = func in (Tensor.tolist, Tensor.numpy, Tensor.__array__)
        if is_a_read and args[0].untyped_storage() in self._stale:
            raise RuntimeError("The model reads values that depend on its weights.")
        return func(*args, **(kwargs or {}))


def _is_real(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and not tensor.is_meta


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    schema = schema_of(func)
    if not schema.is_mutable:
        return []
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    names = [argument.name for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write]
    return _tensors([given.get(name) for name in names])
