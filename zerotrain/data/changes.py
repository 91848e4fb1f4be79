"""Notices that a data set has changed in the rank, where the copies that its loader workers read have not."""

import collections
import functools
import marshal
import math
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from zerotrain import torch_internals
from zerotrain.data import generators, introspection
from zerotrain.errors import InputError
from zerotrain.tensors.raw_bytes import bytes_of

# Effort is counted in objects looked at, each of which takes a microsecond or two.
_GLANCE = 1_000
_WHOLE_AT_EVERY_STEP = 20_000
_MEAN_FOR_A_STEP = 2_000
_BYTES_FOR_AN_OBJECT = 2**13
_NUMBERS_FOR_AN_OBJECT = 32
_SMALL_BYTES = 2**16
# A larger tensor may map a file. torch counts the writes into it anyway.
_HASHED_TENSOR_BYTES = 2**22


class _Digest(NamedTuple):
    value: int
    effort: int


class ChangeDetector:
    """Each look takes in the attributes. If it is `thorough`, it takes in long lists and large arrays too.

    Where that is costly, it is done only every so many steps, and a change that it finds may have come too late.
    With `skips_caches`, it leaves out the dicts of a library's objects, such as a tokenizer's, which mere use fills.
    """

    def __init__(self, dataset: Any, thorough: bool, skips_caches: bool = False) -> None:
        self._look = functools.partial(_digest, dataset, skips_caches)
        self._glance = self._look(whole=False)
        self._whole = self._look(whole=True) if thorough else None
        self._steps_unseen = 0

    def has_changed(self, now: bool = False) -> bool:
        """Call it before each step. `now` asks for the thorough look, whatever it costs."""
        if self._look(whole=False) != self._glance:
            return True
        if self._whole is None:
            return False
        is_cheap = self._whole.effort <= _WHOLE_AT_EVERY_STEP
        is_due = self._steps_unseen * _MEAN_FOR_A_STEP >= self._whole.effort
        if not (now or is_cheap or is_due):
            self._steps_unseen += 1
            return False
        if self._look(whole=True) == self._whole:
            self._steps_unseen = 0
            return False
        if self._steps_unseen:
            raise InputError(
                f"A long list or a large array of data.train was written into during the last {self._steps_unseen + 1} "
                "steps, and the loader workers did not see that. Assign a new one to the attribute, make the change "
                "in a method set_epoch(epoch) of the data set, or set data.workers=0."
            )
        return True


def _digest(root: Any, skips_caches: bool, whole: bool) -> _Digest:
    """It goes breadth first, so that a glance spends its effort on the outermost attributes."""
    digest = xxhash.xxh3_64()
    waiting = collections.deque([root])
    seen: set[int] = set()
    effort = 0
    most_effort = math.inf if whole else _GLANCE
    while waiting and effort < most_effort:
        value = waiting.popleft()
        effort += 1
        if isinstance(value, introspection.PLAIN):
            short = hash(value) if isinstance(value, str | bytes) else value
            digest.update(repr(short).encode(errors="replace"))
            continue
        digest.update(id(value).to_bytes(8))
        if id(value) in seen:
            continue
        seen.add(id(value))
        if generators.is_generator(value):
            # The global ones move with every step, and are seeded for every sample.
            if value not in generators.GLOBAL:
                digest.update(generators.fingerprint(value).to_bytes(8))
        elif isinstance(value, np.ndarray | torch.Tensor):
            add = _add_tensor if isinstance(value, torch.Tensor) else _add_array
            effort += add(digest, value, whole) // _BYTES_FOR_AN_OBJECT
        else:
            attributes = introspection.attributes(value)
            if skips_caches and not introspection.is_users(type(value).__module__):
                attributes = [attribute for attribute in attributes if not isinstance(attribute, dict)]
            waiting.extend(attributes)
            held = introspection.entries(value)
            digest.update(len(held).to_bytes(8))
            if len(held) <= introspection.LONG:
                waiting.extend(held)
            elif whole and set(map(type, held)) <= {int, float, str, bool}:
                # Later versions of the format depend on the counts of references.
                digest.update(marshal.dumps(list(held), 2))
                effort += len(held) // _NUMBERS_FOR_AN_OBJECT
            elif whole:
                waiting.extend(held)
    return _Digest(digest.intdigest(), effort)


def _add_tensor(digest: Any, tensor: Any, whole: bool) -> int:
    """Return the bytes that were read. Shared memory is left out, since the workers see it and may write into it."""
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or not tensor.is_cpu:
        return 0
    if not tensor.is_inference():
        digest.update(torch_internals.version_of(tensor).to_bytes(8))
    most_bytes = _HASHED_TENSOR_BYTES if whole else _SMALL_BYTES
    if tensor.is_shared() or tensor.nbytes > most_bytes:
        return 0
    digest.update(bytes_of(tensor))
    return tensor.nbytes


def _add_array(digest: Any, array: Any, whole: bool) -> int:
    """As `_add_tensor`, for numpy."""
    if not _has_private_memory(array) or (array.nbytes > _SMALL_BYTES and not whole):
        return 0
    pieces = np.nditer(array, ["external_loop", "buffered", "zerosize_ok", "refs_ok"], buffersize=_SMALL_BYTES)
    for piece in pieces:
        digest.update(piece.tobytes())  # type: ignore[attr-defined]
    return int(array.nbytes)


def _has_private_memory(array: Any) -> bool:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array.base is None or (isinstance(array.base, torch.Tensor) and not array.base.is_shared())
