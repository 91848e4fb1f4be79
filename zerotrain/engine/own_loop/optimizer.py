"""Makes the methods of the user's own optimizer act on the engine's state."""

import copy
import dataclasses
import math
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from zerotrain.checkpoint.foreign.contents import groups_of
from zerotrain.checkpoint.hook_state import join_tensors
from zerotrain.checkpoint.snapshot import Slot
from zerotrain.engine.optim.elementwise import ElementwiseRule
from zerotrain.engine.optim.rule import OptimizerState, Rule
from zerotrain.engine.sharding.requests import Wish
from zerotrain.engine.state import foreign
from zerotrain.engine.state.loading import LiveSource
from zerotrain.engine.state.state import State
from zerotrain.errors import InputError
from zerotrain.torch_internals import mark_as_stepped, with_step_hooks


class TakenOver:
    def __init__(self, built: Any, state: State, step: Callable[[float], None]) -> None:
        """`step` takes the place of the optimizer's own, and is given the scale of the user's GradScaler."""
        self._built = built
        self._state = state
        self._step = step
        self._gathered: dict[str, Any] | None = None

        def engines_step(_optimizer: Any, closure: Callable[[], Any] | None = None) -> Any:
            return self._step_with(closure)

        self._methods = {
            "step": types.MethodType(with_step_hooks(engines_step), built),
            "state_dict": self._state_dict,
            "load_state_dict": self._load_state_dict,
        }
        self._own_methods = {name: vars(built)[name] for name in self._methods if name in vars(built)}
        vars(built).update(self._methods)
        # A scheduler would warn that it is stepped before the optimizer.
        mark_as_stepped(built)
        state.sharded.requests.servers[Wish.OPTIMIZER_STATE] = self._serve_state

    def give_back(self) -> None:
        for name in self._methods:
            del vars(self._built)[name]
        vars(self._built).update(self._own_methods)

    def _check_own_loop(self, method: str) -> None:
        if not self._state.placement.has_own_loop:
            raise InputError(f"The trainer steps and saves this optimizer. Leave out the call of its {method}.")

    def _state_dict(self) -> dict[str, Any]:
        """Whole, and on the host. One rank may ask for it alone."""
        self._check_own_loop("state_dict")
        self._gathered = {}
        while not self._gathered:
            self._state.sharded.requests.ask(Wish.OPTIMIZER_STATE, "optimizer.state_dict()")
        gathered = self._gathered
        self._gathered = None
        return gathered

    def _serve_state(self, _index: int) -> None:
        state = self._state
        own = state.rules.states(state.pieces())
        by_rank = state.placement.mesh.shard.all_gather_object({name: each.record for name, each in own.items()})
        records = {name: record for of_rank in by_rank for name, record in of_rank.items()}
        source = LiveSource(state.placement.mesh.shard, self._own_slots(own), records)
        is_wanted = self._gathered is not None
        for name in sorted(records):
            shapes = {kind: source.shape(name, kind) for kind in source.kinds(name)}
            flat = {
                kind: source.read(name, kind, 0, math.prod(shape) if is_wanted else 0) for kind, shape in shapes.items()
            }
            if is_wanted:
                whole = join_tensors(records[name], {kind: flat[kind].view(shape) for kind, shape in shapes.items()})
                self._built.state[state.placement.originals[name]] = _as_torch_keeps_it(
                    whole["state"], state.rules.of[name]
                )
        if is_wanted:
            self._gathered = type(self._built).state_dict(self._built)
            self._built.state.clear()

    def _own_slots(self, states: dict[str, OptimizerState]) -> dict[str, dict[str, Slot]]:
        on_demand = self._state.placement.storage.on_demand
        return {
            name: {kind: dataclasses.replace(slot, values=on_demand(slot.values)) for kind, slot in own.slots.items()}
            for name, own in states.items()
        }

    def _load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """All ranks call this."""
        self._check_own_loop("load_state_dict")
        state = self._state
        state.sharded.writes.meet()
        state.rules.follow_built()
        saved_groups = state_dict["param_groups"]
        if [len(group["params"]) for group in saved_groups] != [len(own["params"]) for own in self._built.param_groups]:
            raise InputError("optimizer.load_state_dict is given the state of an optimizer with other groups.")
        without_names = [{**group, "param_names": None} for group in saved_groups]
        groups = groups_of({"state": state_dict["state"], "param_groups": without_names})
        foreign.load_optimizer(state, foreign.find_parameters(state, groups, "the state_dict", {}), "the state_dict")
        for own, saved in zip(self._built.param_groups, saved_groups, strict=True):
            own.update(copy.deepcopy({key: value for key, value in saved.items() if key != "params"}))

    def _step_with(self, closure: Callable[[], Any] | None) -> Any:
        self._check_own_loop("step")
        loss = None
        if closure:
            with torch.enable_grad():
                loss = closure()
        # A GradScaler leaves it to a fused optimizer to unscale the gradients, and to skip the step.
        grad_scale = getattr(self._built, "grad_scale", None)
        self._step(1.0 if grad_scale is None else float(grad_scale))
        return loss


def _as_torch_keeps_it(state: dict[str, Any], rule: Rule) -> dict[str, Any]:
    """A rule for pieces records single numbers as such, and torch's classes keep them in tensors."""
    if not isinstance(rule, ElementwiseRule):
        return state
    return {
        key: torch.tensor(float(value)) if isinstance(value, int | float) else value for key, value in state.items()
    }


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
