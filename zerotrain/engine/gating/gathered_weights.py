"""The gathered weights that the model has been given in this pass, and what it has written into them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import GradientEdge

from zerotrain.engine.gating.gates import outside_inference_mode
from zerotrain.engine.gating.write_tracking import WriteTracked, is_shown_to_numpy, plain_data, write_count
from zerotrain.torch_internals import DisableTorchFunctionSubclass, counts_as_parameter, disabled_torch_function


@counts_as_parameter
class GatheredTensor(WriteTracked, torch.Tensor):
    """Gathered weights. They count as an nn.Parameter, and `_stands_for` is the model's own object for them."""

    __torch_function__ = disabled_torch_function
    _stands_for: torch.Tensor

    @property
    def grad(self) -> None:  # type: ignore[override]
        """A pass begins with none. torch's own would warn that this is no leaf, as when `Module.to` asks."""
        return None


class _Copied(GatheredTensor):
    """Weights that were read from outside their unit, which has computed with other tensors."""

    # Where the gradients of all those tensors arrive.
    _edges: dict[GradientEdge, None]

    @classmethod
    def __torch_function__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with DisableTorchFunctionSubclass():
            if func is torch.autograd.grad:
                return _gradients_of_all_uses(*args, **(kwargs or {}))
            return func(*args, **(kwargs or {}))


def _gradients_of_all_uses(outputs: Any, inputs: Any, **settings: Any) -> tuple[Any, ...]:
    uses = [list(getattr(x, "_edges", ())) or [x] for x in inputs]
    lenient: Any = settings | {"allow_unused": True, "materialize_grads": False}
    found = iter(torch.autograd.grad(outputs, [use for own in uses for use in own], **lenient))
    gradients = []
    for x, own in zip(inputs, uses, strict=True):
        parts = [part for _ in own if (part := next(found)) is not None]
        if not parts and not settings.get("allow_unused"):
            raise RuntimeError("torch.autograd.grad was given a tensor that is not in the graph. Set allow_unused.")
        absent = torch.zeros_like(x) if settings.get("materialize_grads") else None
        gradients.append(sum(parts[1:], parts[0]) if parts else absent)
    return tuple(gradients)


class _Given(NamedTuple):
    weight: torch.Tensor
    write_count: int
    is_copy: bool


class GatheredWeights:
    """A weight that is read from outside its unit, or has been written, is a copy until the pass ends."""

    def __init__(self, originals: dict[str, Any], written: dict[str, torch.Tensor]) -> None:
        self._originals = originals
        self._written = written
        self.training = False
        self._given: dict[str, _Given] = {}
        self._uses: dict[str, dict[GradientEdge, None]] = {}

    def give(self, name: str, gathered: torch.Tensor, copy: bool) -> torch.Tensor:
        given = self._given.get(name)
        if given and (given.is_copy or not copy):
            return given.weight
        self.take_back([name])
        original = self._originals[name]
        weight = gathered
        uses = self._uses.setdefault(name, {})
        if gathered.grad_fn:
            uses[GradientEdge(gathered.grad_fn, gathered.output_nr)] = None
        elif original.requires_grad:
            # Outside training, a model may still ask for gradients.
            gathered.requires_grad_()
        copy = copy or name in self._written
        if copy:
            with outside_inference_mode(), torch.enable_grad():
                weight = gathered.clone()
            if name in self._written:
                weight.data = self._written[name].to(weight.dtype)
            vars(weight)["_edges"] = uses
        as_gathered(weight, original, _Copied if copy else GatheredTensor)
        self._given[name] = _Given(weight, write_count(weight), copy)
        return weight

    def take_back(self, names: Iterable[str]) -> None:
        """Before the engine releases these weights."""
        for name in names:
            given = self._given.get(name)
            if given and not given.is_copy:
                del self._given[name]
                if self._is_written(given):
                    self._written[name] = plain_data(given.weight).clone(memory_format=torch.contiguous_format)

    def end(self) -> None:
        for name, given in self._given.items():
            if given.is_copy and self._is_written(given):
                self._written[name] = plain_data(given.weight).contiguous()
        self._given = {}
        self._uses = {}

    def _is_written(self, given: _Given) -> bool:
        """What an evaluation writes is dropped anyway."""
        return write_count(given.weight) != given.write_count or (self.training and is_shown_to_numpy(given.weight))


def as_gathered(weight: torch.Tensor, original: torch.Tensor, cls: type = GatheredTensor) -> torch.Tensor:
    weight.__class__ = cls
    vars(weight)["_stands_for"] = original
    return weight
