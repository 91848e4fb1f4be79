"""Makes the methods of the user's own optimizer act on the engine's state."""

import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from zerotrain.engine.state.state import State
from zerotrain.errors import InputError
from zerotrain.torch_internals import mark_as_stepped, with_step_hooks


class TakenOver:
    def __init__(self, built: Any, state: State, step: Callable[[float], None]) -> None:
        """`step` takes the place of the optimizer's own, and is given the scale of the user's GradScaler."""
        self._built = built
        self._state = state
        self._step = step
        self._own_step = vars(built).get("step")

        def engines_step(_optimizer: Any, closure: Callable[[], Any] | None = None) -> Any:
            return self._step_with(closure)

        built.step = types.MethodType(with_step_hooks(engines_step), built)
        # A scheduler would warn that it is stepped before the optimizer.
        mark_as_stepped(built)
        self._handles = [
            built.register_state_dict_pre_hook(_refusal("state_dict", "engine.save")),
            built.register_load_state_dict_pre_hook(_refusal("load_state_dict", "engine.load")),
        ]

    def give_back(self) -> None:
        del self._built.step
        if self._own_step:
            self._built.step = self._own_step
        for handle in self._handles:
            handle.remove()

    def _step_with(self, closure: Callable[[], Any] | None) -> Any:
        if not self._state.placement.has_own_loop:
            raise InputError("The trainer steps this optimizer. Leave out the call of its step.")
        loss = None
        if closure:
            with torch.enable_grad():
                loss = closure()
        # A GradScaler leaves it to a fused optimizer to unscale the gradients, and to skip the step.
        grad_scale = getattr(self._built, "grad_scale", None)
        self._step(1.0 if grad_scale is None else float(grad_scale))
        return loss


class Strays:
    """Parameters outside the model that a loss has a gradient for. Each rank has only its own part of that."""

    def __init__(self) -> None:
        self._parameters: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._is_watching = False

    def add(self, tensors: Iterable[torch.Tensor]) -> None:
        parameters = self._parameters
        parameters.update({id(tensor): tensor for tensor in tensors if isinstance(tensor, nn.Parameter)})

        def refuse(optimizer: Any, *_call: Any) -> None:
            for group in optimizer.param_groups:
                for stray in (parameter for parameter in group["params"] if id(parameter) in parameters):
                    raise InputError(
                        f"An optimizer is about to update a parameter of shape {list(stray.shape)} that is not the "
                        "wrapped model's, by this rank's gradient alone. Wrap all that trains together, as in "
                        "torch.nn.ModuleList([model, criterion]), with one optimizer that has a group for each."
                    )

        if parameters and not self._is_watching:
            self._is_watching = True
            weakref.finalize(self, register_optimizer_step_pre_hook(refuse).remove)


def _refusal(method: str, instead: str) -> Callable[..., None]:
    def hook(*_: Any) -> None:
        raise InputError(f"The engine has taken over this optimizer. Call {instead}, and not its {method}.")

    return hook
