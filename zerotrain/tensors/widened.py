"""A weight that is stored in half precision, and computes as if it were of another type."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from zerotrain.tensors.floats import product_dtype
from zerotrain.torch_internals import (
    CAST_OPERATOR,
    DisableTorchFunctionSubclass,
    counts_as_parameter,
    make_wrapper_subclass,
    never_compiled,
    schema_of,
    tree_map_only,
)

HALF_TYPES = (torch.bfloat16, torch.float16)

# Autocast would copy their operands into its own type, and autograd would keep the copies.
_PRODUCTS = {
    *(F.linear, F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
    *(torch.addmm, torch.mm, torch.bmm, torch.matmul, Tensor.matmul, Tensor.__matmul__),
}
# In inference mode, autocast would not see the products that they are made of.
_CONTRACTIONS = {torch.einsum, torch.tensordot}
# They hand the values to code that knows no subclass.
_EXPORTS = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__repr__, Tensor.__deepcopy__, Tensor.__reduce_ex__}
_aten = torch.ops.aten
# They pick values of their first argument, so only what they have picked is widened.
_PICKING = {_aten.embedding.default, _aten.index_select.default, _aten.index.Tensor, _aten.gather.default}


class Widened(Tensor):
    """It has no memory of its own. Each operation widens `stored` for its own duration, so autograd keeps no copy."""

    stored: Tensor
    # The parameter that `stored` is a view of, whose version tells that it has been written.
    weight: Tensor

    @staticmethod
    def __new__(cls, stored: Tensor, dtype: torch.dtype, weight: Tensor | None = None) -> "Widened":
        # A view is an inference tensor only if its base is.
        with torch.inference_mode(stored.is_inference()):
            self = make_wrapper_subclass(cls, stored, dtype)
        self.stored = stored
        self.weight = stored if weight is None else weight
        return self

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with DisableTorchFunctionSubclass():
            if func in _PRODUCTS:
                args = [_as_operand(value) if isinstance(value, Widened) else value for value in args]
            elif func in _EXPORTS or (func in _CONTRACTIONS and torch.is_inference_mode_enabled()):
                args = tree_map_only(Widened, _values, args)
            return func(*args, **(kwargs or {}))

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with DisableTorchFunctionSubclass():
            # In inference mode the composite operators come whole, and some of them only may give a view.
            result = func.decompose(*args, **kwargs) if torch.is_inference_mode_enabled() else NotImplemented
            return _dispatch(func, args, kwargs) if result is NotImplemented else result

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if values is not self:
            self.detach().copy_(values.detach())


@counts_as_parameter
class _WidenedParameter(Widened):
    """What a module is given for its parameter. A flag that is set on it goes to that, for the engine to see."""

    _stands_for: Tensor

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        self._stands_for.requires_grad_(flag)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        self.requires_grad = requires_grad
        return self


def widened(weight: Tensor) -> Tensor:
    """In fp32. While it is in use it stays the same object, as models tell tied weights by that."""
    reference = vars(weight).get("_widened")
    wide = reference() if reference else None
    if wide is None or wide.stored.data_ptr() != weight.data_ptr():
        wide = _WidenedParameter(torch.detach(weight), torch.float32, weight)
        wide._stands_for = getattr(weight, "_stands_for", weight)
        vars(weight)["_widened"] = weakref.ref(wide)
    return wide


def to_read_as(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`weight.to(dtype)` as a plain tensor, with no copy if it is stored so. It must not be written."""
    return (weight.stored if isinstance(weight, Widened) else weight).to(dtype)


def _values(tensor: Widened) -> Tensor:
    return tensor.stored.to(tensor.dtype)


def _as_operand(tensor: Widened) -> Tensor:
    dtype = product_dtype(tensor)
    if dtype == tensor.stored.dtype:
        return tensor.stored
    return tensor if dtype == tensor.dtype else Widened(tensor.stored, dtype, tensor.weight)


def _dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if schema_of(func).is_mutable:
        return _write(func, args, kwargs)
    first = args[0]
    if isinstance(first, Widened):
        if func.is_view and func is not _aten.view.dtype:
            views = func(first.stored, *args[1:], **kwargs)
            return tree_map_only(Tensor, lambda view: Widened(view, first.dtype, first.weight), views)
        if func is CAST_OPERATOR.default:
            return func(first.stored, **(kwargs | {"dtype": kwargs.get("dtype") or first.dtype}))
        if func in _PICKING:
            return func(first.stored, *args[1:], **kwargs).to(first.dtype)
    args, kwargs = tree_map_only(Widened, _values, (args, kwargs))
    return func(*args, **kwargs)


def _write(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result is rounded to the stored type, as torch does for any tensor of that type."""
    copies: dict[int, Tensor] = {}

    def copy_of(tensor: Widened) -> Tensor:
        return copies.setdefault(id(tensor), _values(tensor))

    def store(tensor: Widened) -> None:
        tensor.stored.copy_(copies[id(tensor)])
        torch.autograd.graph.increment_version(tensor.weight)

    plain_args, plain_kwargs = tree_map_only(Widened, copy_of, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    declared = schema_of(func).arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    written = [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
    tree_map_only(Widened, store, written)
    return written[0] if isinstance(result, Tensor) and isinstance(written[0], Widened) else result
