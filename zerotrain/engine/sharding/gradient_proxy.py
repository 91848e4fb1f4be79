"""The tensors that stand in `p.grad` for a gradient that the engine holds in pieces, or does not hold at all."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, NoReturn, Protocol

import torch

from zerotrain.engine.gating.proxy import VIEWS
from zerotrain.torch_internals import (
    FOREACH_MUL,
    FOREACH_NORM,
    FOREACH_ZERO,
    SHALLOW_COPY_CHECK,
    DisableTorchFunctionSubclass,
    tree_leaves,
    tree_map_only,
)

# The norms that the ranks can put together from those of their pieces.
ORDERS = (2.0, 1.0, torch.inf)

# What `zero_grad`, `clip_grad_norm_` and `Module.to` do with a gradient needs none of its values.
_ZEROING = ("zero_", FOREACH_ZERO)
_NORMS = ("norm", "linalg_vector_norm", FOREACH_NORM)
_MULTIPLYING = ("mul_", "__imul__", FOREACH_MUL)
_DIVIDING = ("div_", "__itruediv__")
_GIVING_THE_SAME = ("detach", "detach_", "requires_grad_")
_CONVERTING = ("to", "cpu", "cuda", "float")
_WITHOUT_VALUES = ("__get__", SHALLOW_COPY_CHECK, "size", "dim", "numel", "is_floating_point")
_DATA: Any = torch.Tensor.data


@dataclass(eq=False)
class Gradient:
    """One parameter's gradient as the user's code has left it: the pieces times a `factor`, or else a `whole` copy."""

    name: str
    factor: torch.Tensor | float = 1.0
    is_zeroed: bool = False
    whole: torch.Tensor | None = None

    def take(self, gathered: torch.Tensor) -> None:
        if self.whole is None:
            self.whole = torch.zeros_like(gathered) if self.is_zeroed else gathered * self.factor


class Pieces(Protocol):
    """It asks the other ranks."""

    def whole(self, gradient: Gradient) -> torch.Tensor: ...

    def norm(self, name: str, order: float) -> torch.Tensor: ...


class ShardedGradient(torch.Tensor):
    """It gives its norm, and is scaled or zeroed, in pieces. Any other operation is done on a whole copy."""

    gradient: Gradient
    pieces: Pieces

    @classmethod
    def of(cls, like: torch.Tensor, gradient: Gradient, pieces: Pieces) -> "ShardedGradient":
        proxy = _hollow(like).as_subclass(cls)
        proxy.gradient = gradient
        proxy.pieces = pieces
        return proxy

    @classmethod
    def __torch_function__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if _gives_the_same(func):
            return args[0]
        if func == _DATA.__set__ and isinstance(args[0], cls):
            args[0].gradient.whole = tree_map_only(cls, cls.gathered, args[1])
            return None
        if name in _WITHOUT_VALUES and func not in VIEWS:
            with DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        result = cls._in_pieces(name, args, kwargs) if args else None
        if result is not None:
            return result
        args, kwargs = tree_map_only(cls, cls.gathered, (args, kwargs))
        return func(*args, **kwargs)

    def gathered(self) -> torch.Tensor:
        return self.pieces.whole(self.gradient)

    @classmethod
    def _in_pieces(cls, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result, or None if this operation needs whole tensors."""
        first, *rest = args
        is_list = isinstance(first, list | tuple)
        proxies = first if is_list else [first]
        if not all(isinstance(proxy, cls) and proxy.gradient.whole is None for proxy in proxies):
            return None
        if name in _ZEROING:
            for proxy in proxies:
                proxy.gradient.is_zeroed = True
            return first
        if name in (*_MULTIPLYING, *_DIVIDING) and not kwargs and _is_number(rest[0]):
            for proxy in proxies:
                gradient = proxy.gradient
                gradient.factor = gradient.factor / rest[0] if name in _DIVIDING else gradient.factor * rest[0]
            return first
        order = _order_of(rest, kwargs) if name in _NORMS else None
        if order is None:
            return None
        norms = [proxy._norm(order) for proxy in proxies]
        return norms if is_list else norms[0]

    def _norm(self, order: float) -> torch.Tensor:
        norm = self.pieces.norm(self.gradient.name, order)
        return torch.zeros_like(norm) if self.gradient.is_zeroed else (norm * self.gradient.factor).abs()


class OutOfReach(torch.Tensor):
    """Stands for a gradient that plain torch would have, where None would say that there is none."""

    refuse: Callable[[], NoReturn]
    clear: Callable[[], None]

    @classmethod
    def of(cls, like: torch.Tensor, refuse: Callable[[], NoReturn], clear: Callable[[], None]) -> "OutOfReach":
        gradient = _hollow(like).as_subclass(cls)
        gradient.refuse = refuse
        gradient.clear = clear
        return gradient

    @classmethod
    def __torch_function__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        found = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        if name in _ZEROING:
            for gradient in found:
                gradient.clear()
            return args[0]
        if _gives_the_same(func) or name in _CONVERTING:
            return found[0]
        if name not in (*_WITHOUT_VALUES, "__set__"):
            found[0].refuse()
        with DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def _hollow(like: torch.Tensor) -> torch.Tensor:
    return torch.full((), torch.nan, device=like.device).expand(like.shape)


def _gives_the_same(func: Any) -> bool:
    return getattr(func, "__name__", "") in _GIVING_THE_SAME or func == _DATA.__get__


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or (type(value) is torch.Tensor and value.ndim == 0 and not value.requires_grad)


def _order_of(rest: list[Any], kwargs: dict[str, Any]) -> float | None:
    """That of a norm over the whole tensor, if it is one of `ORDERS`."""
    others = dict(kwargs)
    order = others.pop("ord", others.pop("p", 2))
    if rest:
        order = rest[0]
    if order == "fro":
        order = 2
    is_plain = all(value is None or value is False for value in (*rest[1:], *others.values()))
    return float(order) if is_plain and order in ORDERS else None
