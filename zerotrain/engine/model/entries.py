"""The entries of the model's state_dict. Buffers and extra state may come, grow and change their type during a run."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from zerotrain.checkpoint.snapshot import Entry
from zerotrain.engine.model.checks import is_too_wide
from zerotrain.errors import InputError
from zerotrain.runtime import devices
from zerotrain.runtime.mesh import ranks
from zerotrain.torch_internals import buffer_table
from zerotrain.weights import extra_state


def read_entries(
    model: nn.Module, first: Mapping[str, Entry] | None = None
) -> tuple[dict[str, Entry], dict[str, torch.Tensor]]:
    """Each tied tensor once, under its first name, and rank 0's extra state. `first` are the entries as built."""
    own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    tensors = model.state_dict(keep_vars=True)
    extra = dict(extra_state.pack(n, tensors.pop(n)) for n in list(tensors) if extra_state.owner(n) is not None)
    extra = ranks.broadcast_object(extra) if extra else {}
    entries: dict[str, Entry] = {}
    first_names: dict[int, str] = {}
    for name, tensor in (tensors | extra).items():
        if id(tensor) not in own and name not in extra:
            raise InputError(
                f"The model's state_dict entry {name} is not a parameter or buffer, so it cannot be saved. "
                "Keep such state in a buffer, in get_extra_state or in a hook."
            )
        if (earlier := first_names.setdefault(id(tensor), name)) != name:
            entries[earlier].aliases.append(name)
            continue
        is_weight = isinstance(tensor, nn.Parameter) and tensor.is_floating_point() and not is_too_wide(tensor)
        form = tuple(tensor.shape), torch.float32 if is_weight else tensor.dtype
        changed = first is not None and (name not in first or (first[name].shape, first[name].dtype) != form)
        entries[name] = Entry(*form, [], changed)
    return entries, extra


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
    buffer_table(module)[key] = form and torch.zeros(form[0], dtype=form[1], device=devices.current())
