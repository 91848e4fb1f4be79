"""Unpickles tensors and plain values. Every other class and function that a file names is replaced, and never runs.

torch believes every size that it is told. So a dry run, which builds nothing, first learns what a file would cost.
"""

import contextlib
import io
import pickle
import re
import types
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, NamedTuple

import torch

from zerotrain.errors import InputError
from zerotrain.inputs.untrusted import KIB, MAX_DEPTH, MIB, check_expansion, size_of, too_deep
from zerotrain.torch_internals import REBUILD_PARAMETER, REBUILD_PREFIX, REBUILD_SUBCLASS, REBUILD_TENSOR, read_record

_BYTES_PER_NUMBER = 8
_BYTES_PER_VALUE = 32
_BYTES_PER_CLASS = 4 * KIB
_WRITTEN_OUT = (list, tuple, dict, set, bytes, str)
# Given a number or a tensor, these fill as much memory as that says.
_FILLS = re.compile(
    r"(builtins|__builtin__|collections|User\w+)\.(set|bytearray|Counter|OrderedDict)"
    r"|torch\.((cuda|sparse|storage)\.)*(Size|\w*Tensor|\w*Storage)"
)
# The older format has a magic number, a version, facts of the machine, the content, and its storages' keys.
_PICKLES_OF_OLDER_FORMAT = 5


class Placeholder(dict[Any, Any]):
    """Stands in for each object of a pickle that is not built.

    `state` is what the real object would have been restored from, which is usually its attributes.
    """

    __hash__ = object.__hash__  # type: ignore[assignment]
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any, **_named: Any) -> None:
        super().__init__()
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def _ignore(self, *_arguments: Any) -> None:
        return None

    __call__ = append = extend = add = _ignore


def _data(data: Any, *_rest: Any) -> Any:
    return data


def _without_attributes(rebuild: Any, _type: Any, arguments: Any, _state: Any) -> Any:
    return rebuild(*arguments)


_ALLOWED: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "torch.Size": torch.Size,
    "torch.storage.UntypedStorage": torch.UntypedStorage,
    **REBUILD_TENSOR,
    **dict.fromkeys(REBUILD_PARAMETER, _data),
    REBUILD_SUBCLASS: _without_attributes,
} | {f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # A class of its own each time, since a file may set attributes on it.
        # No class in this file may have its name, or torch would find that source and compare it with a saved module's.
        return _ALLOWED.get(f"{module}.{name}") or type("UnbuiltObject", (Placeholder,), {})


def load_torch_file(path: Path) -> Any:
    """What `torch.save` wrote."""
    # torch would map a compressed tensor's bytes as they stand.
    settings: dict[str, Any] = {"map_location": "cpu", "mmap": can_be_mapped(path)}
    with _explained(path):
        try:
            # This also refuses TorchScript and tar archives, which the second call would hand to other code.
            return torch.load(path, weights_only=True, **settings)
        except pickle.UnpicklingError:
            return torch.load(path, pickle_module=_restricted_pickle(), weights_only=False, **settings)


def _restricted_pickle() -> types.ModuleType:
    """`Unpickler` in the form that `torch.load` takes."""

    def load(file: BinaryIO, **named: Any) -> Any:
        return Unpickler(file, **named).load()

    module = types.ModuleType("restricted_pickle")
    vars(module).update(Unpickler=Unpickler, load=load)
    return module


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


def check_torch_file(file: BinaryIO, size: int, what: str | Path) -> bool:
    """Whether its tensors can be mapped. Any other error than `InputError` means that it is no torch file."""
    is_zip = file.read(4) == b"PK\3\4"
    file.seek(0)
    if not is_zip:
        for _ in range(_PICKLES_OF_OLDER_FORMAT):
            check_pickle(file, size, what)
        return False
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
    check_expansion(sum(member.file_size for member in members), size, what)
    file.seek(0)
    # zipfile would insist on the checksums, which torch can be told to leave out.
    content = read_record(file, "data.pkl")
    check_expansion(len(content) * _BYTES_PER_VALUE, size, what)
    check_pickle(io.BytesIO(content), size, what)
    return all(member.compress_type == zipfile.ZIP_STORED for member in members)


def check_pickle(file: BinaryIO, size: int, what: str | Path) -> None:
    """`size` is that of the whole file, with its tensors."""
    _DryRun(file, _Cost(size, what)).load()


class _Cost:
    """Roughly the bytes that a pickle's calls would fill. A value counts each time that a call is given it."""

    def __init__(self, size: int, what: str | Path) -> None:
        self.what = what
        self._size = size
        self._total = 0

    def add(self, size: int) -> None:
        self._total += size
        check_expansion(self._total, self._size, self.what)

    def add_values(self, *given: Any) -> None:
        self.add(_BYTES_PER_VALUE * sum([len(value) for value in given if isinstance(value, _WRITTEN_OUT)]))

    def call(self, name: str, arguments: tuple[Any, ...]) -> Any:
        """What stands for the result, if later calls need to know its size."""
        self.add_values(*arguments)
        if name in REBUILD_TENSOR:
            return _TensorShape(arguments[2])
        if name == REBUILD_SUBCLASS:
            return arguments[0](*arguments[2])
        if name == "_codecs.encode":
            _require(arguments[1:] == ("latin1",), "it uses an unusual codec")
            return arguments[0]
        for tensor in _copied(name, arguments):
            self.add(_BYTES_PER_NUMBER * tensor.numbers())
        if arguments and _FILLS.fullmatch(name):
            is_held = type(arguments[0]) in _WRITTEN_OUT and not name.endswith(("Tensor", "Storage"))
            _require(is_held, f"it calls {name} on values that it does not hold")
        return None


def _copied(name: str, arguments: tuple[Any, ...]) -> Sequence[Any]:
    """The tensors that this call copies. With a stride of 0, one number fills a tensor of any shape."""
    match name.removeprefix(REBUILD_PREFIX):
        case "device_tensor_from_cpu_tensor":
            return arguments[:1]
        case "nested_tensor":
            return arguments
        case "qtensor":
            return [scale for scale in arguments[4][1:3] if not isinstance(scale, int | float | list)]
    return ()


class _TensorShape:
    """What stands for a tensor."""

    def __init__(self, shape: Any) -> None:
        self._shape = shape

    def __setstate__(self, _state: Any) -> None:
        raise pickle.UnpicklingError("it lays out a tensor anew")

    def numbers(self) -> int:
        _require(type(self._shape) is tuple, "a tensor has no shape")
        return torch.empty(self._shape, device="meta").numel()


class _HashCost(NamedTuple):
    """The values and levels that hashing a tuple visits. The tuple is kept, so that no other can get its id."""

    kept: tuple[Any, ...]
    values: int
    levels: int


class _DryRun(pickle._Unpickler):
    """The unpickler that is written in Python, since each of its steps can be watched."""

    dispatch: ClassVar[dict[int, Callable[..., None]]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    memo: dict[int, Any]

    def __init__(self, file: BinaryIO, cost: _Cost) -> None:
        super().__init__(file, encoding="latin1")
        self._cost = cost
        # By a tuple's id.
        self._tuples: dict[int, _HashCost] = {}

    def find_class(self, module: str, name: str) -> Any:
        cost = self._cost
        cost.add(_BYTES_PER_CLASS)

        class Counted(Placeholder):
            def __new__(cls, *arguments: Any, **_named: Any) -> Any:
                result = cost.call(f"{module}.{name}", arguments)
                return super().__new__(cls) if result is None else result

            def __setstate__(self, state: Any) -> None:
                cost.add_values(state)

        return Counted

    def persistent_load(self, pid: Any) -> Any:
        """The type of a storage, or in the older format also the class of a module."""
        return pid[1]

    def after_tuple(self) -> None:
        """Python hashes a key with no limit on time or depth."""
        made = self.stack[-1]
        inner = [self._tuples[id(item)] for item in made if type(item) is tuple and item]
        depth = 1 + max([item.levels for item in inner], default=0)
        if depth > MAX_DEPTH:
            raise too_deep(self._cost.what)
        values = len(made) + sum([item.values for item in inner])
        self._tuples[id(made)] = _HashCost(made, values, depth)

    def after_reuse(self) -> None:
        reused = self._tuples.get(id(self.stack[-1]))
        if reused is not None:
            self._cost.add(_BYTES_PER_VALUE * reused.values)

    def after_numbering(self) -> None:
        """The unpickler that is written in C fills a table as long as the highest number."""
        _require(next(reversed(self.memo)) < len(self.memo) + MIB, "its values are numbered out of order")


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise pickle.UnpicklingError(otherwise)


def _check_after(check: Callable[[_DryRun], None], *opcodes: bytes) -> None:
    for (opcode,) in opcodes:

        def checked(dry_run: _DryRun, step: Callable[..., None] = _DryRun.dispatch[opcode]) -> None:
            step(dry_run)
            check(dry_run)

        _DryRun.dispatch[opcode] = checked


_check_after(_DryRun.after_tuple, pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3)
_check_after(_DryRun.after_reuse, pickle.GET, pickle.BINGET, pickle.LONG_BINGET, pickle.DUP)
_check_after(_DryRun.after_numbering, pickle.PUT, pickle.LONG_BINPUT)
# A bytearray would be filled with zeros before its bytes are read.
_DryRun.dispatch[pickle.BYTEARRAY8[0]] = _DryRun.dispatch[pickle.BINBYTES8[0]]
