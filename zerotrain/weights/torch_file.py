"""Finds the state dict among what a file of `torch.save` holds."""

import functools
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from zerotrain.errors import InputError
from zerotrain.inputs.untrusted import MAX_DEPTH, check_expansion, size_of, too_deep
from zerotrain.torch_internals import BUFFERS_KEY, CHILDREN_KEY, NON_PERSISTENT_KEY, PARAMETERS_KEY, STATE_METADATA
from zerotrain.weights import extra_state
from zerotrain.weights.pickles import Placeholder, load_torch_file
from zerotrain.weights.stored import TENSOR_NAME, Stored, Tensors

MOST_REPEATS = 200_000
_WRAPPERS = ("state_dict", "model_state", "net", "checkpoint", "model", "model_state_dict", "module")


def read_torch_file(path: Path, wanted: Collection[str] = ()) -> Tensors:
    return tensors_in(load_torch_file(path), path, wanted, size_of(path))


def tensors_in(whole: Any, origin: object, wanted: Collection[str] = (), size: int = sys.maxsize) -> Tensors:
    """Those under a usual key such as `state_dict`, unless one of the keys `wanted` stands beside it.

    `size` is that of the file, where it is known.
    """
    try:
        content = _unwrapped(whole, origin, wanted, size)
        stored = dict(_Walk(origin, size).named(content))
    except (AttributeError, KeyError, RuntimeError, TypeError) as error:
        raise InputError(f"{origin} holds an odd module or tensor: {type(error).__name__}: {error}") from None
    if not stored:
        raise InputError(
            f"{origin} holds no state_dict of plain tensors. If it is one rank's file of a sharded model, "
            "give the whole checkpoint's folder, or save the full state_dict."
        )
    versions = getattr(content, STATE_METADATA, None)
    if not isinstance(versions, dict):
        versions = None
    beside = {} if content is whole else whole
    return Tensors(stored, beside, versions)


def _unwrapped(content: Any, origin: object, wanted: Collection[str], size: int) -> Any:
    for _ in range(MAX_DEPTH):
        if not isinstance(content, Mapping) or any(isinstance(content.get(key), Mapping) for key in wanted):
            return content
        key = next((key for key in _WRAPPERS if any(_Walk(origin, size).named(content.get(key)))), None)
        if key is None:
            return content
        content = content[key]
    raise too_deep(str(origin))


class _Walk:
    """A dict may stand in many places, so that a few of them would give any number of names."""

    def __init__(self, origin: object, size: int) -> None:
        self._origin = origin
        self._size = size
        self._packed_bytes = 0
        self._seen: set[int] = set()
        self._repeats = 0

    def named(self, content: Any, prefix: str = "", outer: tuple[int, ...] = ()) -> Iterator[tuple[str, Stored]]:
        if not isinstance(content, Mapping) or id(content) in outer:
            return
        if len(outer) >= MAX_DEPTH:
            raise too_deep(str(self._origin))
        items, is_flat = _entries(content)
        self._count(content, len(items))
        for key, value in items.items():
            if not isinstance(key, str | int):
                continue
            name = f"{prefix}{key}"
            if isinstance(value, torch.Tensor):
                yield self._checked(name), Stored(tuple(value.shape), functools.partial(self._read, name, value))
            elif extra_state.owner(name) is not None:
                yield self._packed(self._checked(name), value)
            elif not is_flat and isinstance(value, Mapping):
                yield from self.named(value, f"{self._checked(name)}.", (*outer, id(content)))

    def _read(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """With a stride of 0, one number fills any shape. That costs nothing until somebody wants the tensor."""
        if tensor.layout == torch.strided:
            check_expansion(tensor.nbytes, self._size, f"{name} in {self._origin}")
        return tensor.detach()

    def _packed(self, name: str, state: Any) -> tuple[str, Stored]:
        name, tensor = extra_state.pack(name, state)
        self._packed_bytes += len(tensor)
        check_expansion(self._packed_bytes, self._size, f"The modules' extra state in {self._origin}")
        return name, Stored.of(tensor)

    def _count(self, content: Any, entries: int) -> None:
        if id(content) in self._seen:
            self._repeats += 1 + entries
        self._seen.add(id(content))
        if self._repeats > MOST_REPEATS:
            raise InputError(f"{self._origin} repeats more than {MOST_REPEATS:,} entries, which is the limit.")

    def _checked(self, name: str) -> str:
        TENSOR_NAME.check(len(name), f"A name in {self._origin}")
        return name


def _entries(content: Mapping[Any, Any]) -> tuple[dict[Any, Any], bool]:
    """Also whether it is a flat state dict. Whatever else stands among those entries is not part of the model."""
    state = content.state if isinstance(content, Placeholder) else None
    if not isinstance(state, dict) or CHILDREN_KEY not in state:
        entries = dict(content)
        tensors = sum(map(torch.is_tensor, content.values()))
        return entries, 2 * tensors > len(content)
    # A whole module was saved.
    unsaved = state.get(NON_PERSISTENT_KEY, ())
    if isinstance(unsaved, Placeholder) and unsaved.arguments:
        unsaved = unsaved.arguments[0]
    buffers = {key: value for key, value in state[BUFFERS_KEY].items() if key not in unsaved}
    return {**state[PARAMETERS_KEY], **buffers, **state[CHILDREN_KEY]}, False
