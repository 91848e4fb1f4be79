"""What a module's `get_extra_state` gives, as a tensor that is stored among the weights."""

import io
import pickle
from typing import Any

import torch

from zerotrain.errors import InputError
from zerotrain.torch_internals import EXTRA_STATE_KEY
from zerotrain.weights.pickles import load_torch_bytes

# After the name of a state that is no tensor. It is stored as the bytes of `torch.save`.
_PACKED = ".packed"


def owner(name: str) -> str | None:
    """The module whose extra state has this name, if it is one."""
    module, _, key = name.removesuffix(_PACKED).rpartition(".")
    return module if key == EXTRA_STATE_KEY else None


def pack(name: str, state: Any) -> tuple[str, torch.Tensor]:
    if isinstance(state, torch.Tensor):
        return name, state.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    try:
        file = io.BytesIO()
        torch.save(state, file)
        packed = torch.frombuffer(file.getbuffer(), dtype=torch.uint8).clone()
        # What could not be read back is refused now, and not at the resume.
        unpack(name + _PACKED, packed)
    except (pickle.PickleError, AttributeError, TypeError, InputError):
        raise InputError(
            f"{name} holds an object that only its own code could load. "
            "Return numbers, text, tensors, lists and dicts from get_extra_state."
        ) from None
    return name + _PACKED, packed


def unpack(name: str, tensor: torch.Tensor) -> tuple[str, Any]:
    """Any other tensor comes back as it is."""
    if owner(name) is None or not name.endswith(_PACKED):
        return name, tensor
    return name.removesuffix(_PACKED), load_torch_bytes(tensor.numpy().tobytes(), f"The saved {name}")
