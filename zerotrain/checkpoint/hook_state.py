"""Hooks' state without pickle: JSON values in the manifest, and tensors and arrays in a file beside it."""

import io
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from zerotrain.checkpoint.tensor_file import stored_shape
from zerotrain.errors import InputError

HOOK_FILES = "hooks"
# {_MARK: key} stands for a tensor, and {_MARK: [kind, content]} for anything else that JSON lacks. A second reserved
# key would change the meaning of released checkpoints whose hooks happen to use it.
_MARK = "__tensor__"
_MAPPINGS: dict[str, type] = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}


def split_tensors(state: Any, tensors: dict[str, torch.Tensor], where: str) -> Any:
    """`state` as JSON values. Each tensor and array goes to `tensors`, and leaves its key behind."""
    return _split(state, tensors, where, ())


def join_tensors(state: Any, tensors: Mapping[str, torch.Tensor], origin: object = "The checkpoint") -> Any:
    """The state that `split_tensors` was given. It shares no memory with `tensors`, which may map a file."""
    try:
        return _join(state, dict(tensors))
    except (EOFError, IndexError, KeyError, MemoryError, TypeError, ValueError) as error:
        raise InputError(f"{origin} holds a state that is garbled: {type(error).__name__}: {error}") from None


def _join(state: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """Each tensor is taken once, so that a small manifest cannot ask for countless copies."""
    if isinstance(state, list):
        return [_join(value, tensors) for value in state]
    if not isinstance(state, dict):
        return state
    match state.get(_MARK):
        case None:
            return {key: _join(value, tensors) for key, value in state.items()}
        case ["array", key]:
            return np.load(io.BytesIO(tensors.pop(key).numpy().tobytes()), allow_pickle=False)
        case ["scalar", [dtype, digits]]:
            return np.frombuffer(bytes.fromhex(digits), dtype)[0]
        case ["tuple", values]:
            return tuple(_join(values, tensors))
        case [kind, pairs]:
            return _MAPPINGS[kind](dict(_join(pairs, tensors)))
        case key:
            return tensors.pop(key).clone()


def _split(state: Any, tensors: dict[str, torch.Tensor], where: str, outer: tuple[int, ...]) -> Any:
    def inner(value: Any, place: object) -> Any:
        return _split(value, tensors, f"{where}/{place}", (*outer, id(state)))

    if id(state) in outer:
        raise InputError(f"{where}: a hook's state cannot contain itself. Leave this entry out of state_dict().")
    if isinstance(state, torch.Tensor):
        return {_MARK: _put(_checked(state, where), tensors, where)}
    if type(state) in (np.ndarray, np.memmap) and not state.dtype.hasobject:
        # As a .npy file, since numpy has many dtypes that safetensors lacks.
        file = io.BytesIO()
        np.save(file, state, allow_pickle=False)
        content = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
        return {_MARK: ["array", _put(content, tensors, where)]}
    # Before Python's own numbers: np.float64 is a float.
    if isinstance(state, np.generic) and not isinstance(state, np.void):
        scalar = np.asarray(state)
        return {_MARK: ["scalar", [scalar.dtype.str, scalar.tobytes().hex()]]}
    if isinstance(state, Mapping):
        kind = type(state).__name__ if type(state) in _MAPPINGS.values() else "dict"
        if kind == "dict" and all(type(key) is str and key != _MARK for key in state):
            return {key: inner(value, key) for key, value in state.items()}
        pairs = [[inner(key, "(a key)"), inner(value, key)] for key, value in state.items()]
        return {_MARK: [kind, pairs]}
    if isinstance(state, list | tuple):
        values = [inner(value, i) for i, value in enumerate(state)]
        return values if isinstance(state, list) else {_MARK: ["tuple", values]}
    if state is None or isinstance(state, str | int | float):
        return state
    found = type(state).__name__
    if isinstance(state, np.ndarray):
        found += f" of dtype {state.dtype}"
    raise InputError(
        f"{where}: a hook's state may hold numbers, text, tensors, plain numpy arrays, lists, tuples and dicts, "
        f"not this {found}. Convert it in state_dict(), and back in load_state_dict()."
    )


def _checked(tensor: torch.Tensor, where: str) -> torch.Tensor:
    # A DTensor, say, has no memory of its own.
    wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta or wrapper:
        raise InputError(
            f"{where}: a sparse, nested, distributed or meta tensor cannot be saved. "
            "Give a plain tensor with values in state_dict(), such as to_dense() or full_tensor() returns."
        )
    stored_shape(where, tensor.dtype, tuple(tensor.shape))
    return tensor.detach()


def _put(tensor: torch.Tensor, tensors: dict[str, torch.Tensor], where: str) -> str:
    # safetensors takes only valid UTF-8, which a file's name, used as a key, need not be.
    key = where.encode(errors="replace").decode()
    # state["a/b"] and state["a"]["b"] have the same place, as have state[1] and state["1"].
    while key in tensors:
        key += "'"
    tensors[key] = tensor
    return key
