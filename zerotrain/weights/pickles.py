"""Unpickles tensors and plain values. Every other class and function that a file names is replaced, and never runs."""

import contextlib
import io
import pickle
import types
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from zerotrain.errors import InputError
from zerotrain.inputs.untrusted import size_of
from zerotrain.weights.inert import Inert
from zerotrain.weights.rehearsal import check_torch_file


def _data(data: Any, *_rest: Any) -> Any:
    return data


def _without_attributes(rebuild: Any, _type: Any, arguments: Any, _state: Any) -> Any:
    return rebuild(*arguments)


_ALLOWED: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "torch.Size": torch.Size,
    "torch.storage.UntypedStorage": torch.UntypedStorage,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_tensor_v3": torch._utils._rebuild_tensor_v3,
    "torch._utils._rebuild_parameter": _data,
    "torch._utils._rebuild_parameter_with_state": _data,
    "torch._tensor._rebuild_from_type_v2": _without_attributes,
} | {f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # A class of its own each time, since a file may set attributes on it.
        return _ALLOWED.get(f"{module}.{name}") or type("Inert", (Inert,), {})


def load_torch_file(path: Path) -> Any:
    """What `torch.save` wrote."""
    # torch would map a compressed tensor's bytes as they stand.
    settings: dict[str, Any] = {"map_location": "cpu", "mmap": can_be_mapped(path)}
    with _explained(path):
        try:
            # This also refuses TorchScript and tar archives, which the second call would hand to other code.
            return torch.load(path, weights_only=True, **settings)
        except pickle.UnpicklingError:
            restricted = types.ModuleType("restricted_pickle")
            vars(restricted).update(Unpickler=Unpickler, load=lambda file, **named: Unpickler(file, **named).load())
            return torch.load(path, pickle_module=restricted, weights_only=False, **settings)


def can_be_mapped(path: Path) -> bool:
    """It refuses a torch file that is past the limits."""
    with _explained(path):
        size = size_of(path)
        with path.open("rb") as file:
            return check_torch_file(file, size, path)


def load_torch_bytes(content: bytes, what: str) -> Any:
    """Tensors and plain values only."""
    with _explained(what):
        check_torch_file(io.BytesIO(content), len(content), what)
        return torch.load(io.BytesIO(content), "cpu", weights_only=True)


@contextlib.contextmanager
def _explained(what: str | Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if "TorchScript" in str(error):
            raise InputError(
                f"{what} is TorchScript, which cannot be read without running code from it. "
                "If you trust it, save torch.jit.load(path).state_dict()."
            ) from None
        raise InputError(f"{what} is not a whole torch file: {type(error).__name__}: {error}") from None
