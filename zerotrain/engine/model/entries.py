"""The entries of the model's state_dict. Buffers and extra state may come, grow and change their type during a run."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from zerotrain.checkpoint.snapshot import Entry
from zerotrain.engine.model.checks import is_too_wide
from zerotrain.errors import InputError
from zerotrain.runtime import devices
from zerotrain.runtime.mesh.mesh import RankGroup
from zerotrain.torch_internals import buffer_table
from zerotrain.weights import extra_state


def read_entries(
    model: nn.Module, world: RankGroup, first: Mapping[str, Entry] | None = None
) -> tuple[dict[str, Entry], dict[str, torch.Tensor]]:
    """Each tied tensor once, under its first name, and rank 0's extra state. `first` are the entries as built."""
    own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    tensors = model.state_dict(keep_vars=True)
    extra_names = [name for name in tensors if extra_state.owner(name) is not None]
    extra = dict(extra_state.pack(name, tensors.pop(name)) for name in extra_names)
    if extra:
        extra = world.broadcast_object(extra)
    entries: dict[str, Entry] = {}
    names_by_id: dict[int, str] = {}
    for name, tensor in (tensors | extra).items():
        if id(tensor) not in own and name not in extra:
            raise InputError(
                f"The model's state_dict entry {name} is not a parameter or buffer, so it cannot be saved. "
                "Keep such state in a buffer, in get_extra_state or in a hook."
            )
        earlier = names_by_id.setdefault(id(tensor), name)
        if earlier != name:
            entries[earlier].aliases.append(name)
            continue
        is_weight = isinstance(tensor, nn.Parameter) and tensor.is_floating_point() and not is_too_wide(tensor)
        form = tuple(tensor.shape), torch.float32 if is_weight else tensor.dtype
        changed = first is not None and (name not in first or (first[name].shape, first[name].dtype) != form)
        entries[name] = Entry(*form, [], changed)
    return entries, extra


def first_names(entries: Mapping[str, Entry]) -> dict[str, str]:
    """For every name in the state_dict, that of its entry. They differ for a tied tensor."""
    return {name: first for first, entry in entries.items() for name in (first, *entry.aliases)}


def place_of(model: nn.Module, name: str) -> tuple[Any, str]:
    """The module that a state_dict's name lies in, or None, and the key in it."""
    path, _, key = name.rpartition(".")
    try:
        return model.get_submodule(path), key
    except AttributeError:
        return None, key


def make_buffer(model: nn.Module, name: str, form: tuple[tuple[int, ...], torch.dtype] | None) -> None:
    """Zeros of this shape and type, or None."""
    module, key = place_of(model, name)
    vars(module).pop(key, None)
    if form is None:
        buffer_table(module)[key] = None
    else:
        shape, dtype = form
        buffer_table(module)[key] = torch.zeros(shape, dtype=dtype, device=devices.current())
