"""Recomputes a module's activations in the backward pass, to the same values and with no second side effect."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from zerotrain.engine.gating.write_tracking import stamp
from zerotrain.errors import InputError
from zerotrain.runtime import seeds
from zerotrain.tensors.batches import map_tensors
from zerotrain.torch_internals import MODULE_KEYS, buffer_table, never_compiled, parameter_table, version_of
from zerotrain.utils.patterns import ancestors, outermost, select


def is_container(module: nn.Module) -> bool:
    """Whether it cannot be called."""
    return not isinstance(module, torch.jit.ScriptModule) and type(module).forward is nn.Module.forward


def callable_modules(model: nn.Module, patterns: Sequence[str], key: str) -> list[str]:
    """The outermost modules that `patterns` name. A container that cannot be called stands for its children."""
    modules = {name: module for name, module in model.named_modules() if name}
    chosen = set(select(modules, patterns, key))
    inside = [name for name in modules if not chosen.isdisjoint([name, *ancestors(name)])]
    return outermost([name for name in inside if not is_container(modules[name])])


def recompute(model: nn.Module, names: Sequence[str]) -> None:
    for name in names:
        module = model.get_submodule(name)
        module.forward = functools.partial(_recomputed, name, list(module.modules()), module.forward)


@never_compiled
def _recomputed(name: str, modules: list[nn.Module], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    versions: list[tuple[torch.Tensor, int]] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        versions.append((tensor, version_of(tensor)))
        return tensor

    # The module may edit a dict that it is given, and the replay must start from the dict as it was.
    as_given = map_tensors((args, kwargs), note)
    rewind_generators = seeds.remember()
    first_call = [(args, kwargs)]
    moments = [Moment.of(module).apart() for module in modules]
    stamps = _stamps(modules)

    def run() -> Any:
        if first_call:
            first_args, first_kwargs = first_call.pop()
            return forward(*first_args, **first_kwargs)
        if any(version_of(tensor) != version for tensor, version in versions):
            raise InputError(f"engine.recompute: an input of {name} is changed in place, so it cannot be replayed.")
        again_args, again_kwargs = map_tensors(as_given, lambda tensor: tensor)
        with _as_it_was(moments), seeds.state_kept():
            rewind_generators()
            return forward(*again_args, **again_kwargs)

    # torch would rewind its own generators only.
    output = checkpoint(run, use_reentrant=False, preserve_rng_state=False)
    if any(stamp(weight) != before for weight, before in stamps):
        raise InputError(
            f"engine.recompute: {name} writes into its own weights, which a replay would do again. "
            "Write them outside that module, or do not recompute it."
        )
    return output


def _stamps(modules: list[nn.Module]) -> list[tuple[torch.Tensor, int]]:
    return [(w, stamp(w)) for module in modules for _, w in parameter_table(module).items() if w is not None]


class Moment(NamedTuple):
    """One module's attributes and buffers, and the tensors that `functional_call` has put in its parameters' place."""

    module: nn.Module
    attributes: dict[str, Any]
    buffers: dict[str, Any]
    parameters: dict[str, Any]

    @classmethod
    def of(cls, module: nn.Module) -> "Moment":
        table = parameter_table(module)
        parameters = dict(dict.items(table)) if isinstance(table, dict) else {}
        return cls(module, dict(vars(module)), dict(buffer_table(module).items()), parameters)

    def apart(self) -> "Moment":
        """With copies of what a call may change in place."""
        buffers = {key: b if b is None else b.clone() for key, b in self.buffers.items()}
        attributes = {
            key: value.copy() if type(value) in (list, dict, set) and key not in MODULE_KEYS else value
            for key, value in self.attributes.items()
        }
        return self._replace(attributes=attributes, buffers=buffers)

    def enact(self, other: "Moment") -> None:
        """Go from the `other` moment to this one."""
        vars(self.module).clear()
        vars(self.module).update(self.attributes)
        for key in other.buffers.keys() - self.buffers.keys():
            del buffer_table(self.module)[key]
        for key, buffer in self.buffers.items():
            buffer_table(self.module)[key] = buffer
        for key, weight in self.parameters.items():
            if getattr(other.parameters.get(key), "_face", None) is not weight or weight is None:
                parameter_table(self.module)[key] = weight


@contextlib.contextmanager
def _as_it_was(moments: list[Moment]) -> Iterator[None]:
    """A replay must find the modules as the first call did, and leave no trace on them."""
    pairs = [(then.apart(), Moment.of(then.module)) for then in moments]
    for then, now in pairs:
        then.enact(now)
    try:
        yield
    finally:
        for _, now in pairs:
            now.enact(Moment.of(now.module))
