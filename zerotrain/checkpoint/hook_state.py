"""Hooks' state without pickle: JSON values in the manifest, and tensors in a file beside it."""

from collections.abc import Mapping
from typing import Any

import torch

from zerotrain.errors import InputError

HOOK_FILE = "hooks.safetensors"
_TENSOR = "__tensor__"


def split_tensors(state: Any, tensors: dict[str, torch.Tensor], where: str) -> Any:
    """`state` as JSON values. Each tensor moves to `tensors` and leaves its key behind."""
    if isinstance(state, torch.Tensor):
        tensors[where] = state
        return {_TENSOR: where}
    if isinstance(state, Mapping) and all(isinstance(key, str) for key in state):
        return {key: split_tensors(value, tensors, f"{where}/{key}") for key, value in state.items()}
    if isinstance(state, list | tuple):
        return [split_tensors(value, tensors, f"{where}/{i}") for i, value in enumerate(state)]
    if state is None or isinstance(state, str | int | float):
        return state
    raise InputError(
        f"{where}: a hook's state may hold numbers, text, tensors, lists and dicts with text keys, not {state!r}."
    )


def join_tensors(state: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    if isinstance(state, dict):
        if _TENSOR in state:
            return tensors[state[_TENSOR]]
        return {key: join_tensors(value, tensors) for key, value in state.items()}
    return [join_tensors(value, tensors) for value in state] if isinstance(state, list) else state
