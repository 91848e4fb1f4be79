"""Unpickles a file with nothing in it built, to learn what it would cost. torch believes every size that it is told."""

import io
import pickle
import re
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

import torch

from zerotrain.inputs.untrusted import KIB, MAX_DEPTH, MIB, check_expansion, too_deep
from zerotrain.weights.inert import Inert

_BYTES_PER_NUMBER = 8
_BYTES_PER_VALUE = 32
_BYTES_PER_CLASS = 4 * KIB
_WRITTEN_OUT = (list, tuple, dict, set, bytes, str)
_TENSORS = ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3")
# Given a number or a tensor, these fill as much memory as that says.
_FILLS = re.compile(
    r"(builtins|__builtin__|collections|User\w+)\.(set|bytearray|Counter|OrderedDict)"
    r"|torch\.((cuda|sparse|storage)\.)*(Size|\w*Tensor|\w*Storage)"
)
# The older format has a magic number, a version, facts of the machine, the content, and its storages' keys.
_PICKLES_OF_OLDER_FORMAT = 5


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
    content = torch._C.PyTorchFileReader(file).get_record("data.pkl")
    check_expansion(len(content) * _BYTES_PER_VALUE, size, what)
    check_pickle(io.BytesIO(content), size, what)
    return all(member.compress_type == zipfile.ZIP_STORED for member in members)


def check_pickle(file: BinaryIO, size: int, what: str | Path) -> None:
    """`size` is that of the whole file, with its tensors."""
    _Rehearsal(file, _Cost(size, what)).load()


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
        if name in _TENSORS:
            return _Tensor(arguments[2])
        if name == "torch._tensor._rebuild_from_type_v2":
            return arguments[0](*arguments[2])
        if name == "_codecs.encode":
            _need(arguments[1:] == ("latin1",), "it uses an unusual codec")
            return arguments[0]
        for tensor in _copied(name, arguments):
            self.add(_BYTES_PER_NUMBER * tensor.numbers())
        if arguments and _FILLS.fullmatch(name):
            is_held = type(arguments[0]) in _WRITTEN_OUT and not name.endswith(("Tensor", "Storage"))
            _need(is_held, f"it calls {name} on values that it does not hold")
        return None


def _copied(name: str, arguments: tuple[Any, ...]) -> Sequence[Any]:
    """The tensors that this call copies. With a stride of 0, one number fills a tensor of any shape."""
    match name.removeprefix("torch._utils._rebuild_"):
        case "device_tensor_from_cpu_tensor":
            return arguments[:1]
        case "nested_tensor":
            return arguments
        case "qtensor":
            return [scale for scale in arguments[4][1:3] if not isinstance(scale, int | float | list)]
    return ()


class _Tensor:
    """What stands for a tensor."""

    def __init__(self, shape: Any) -> None:
        self._shape = shape

    def __setstate__(self, _state: Any) -> None:
        raise pickle.UnpicklingError("it lays out a tensor anew")

    def numbers(self) -> int:
        _need(type(self._shape) is tuple, "a tensor has no shape")
        return torch.empty(self._shape, device="meta").numel()


class _Rehearsal(pickle._Unpickler):
    """The unpickler that is written in Python, since each of its steps can be watched."""

    dispatch: ClassVar[dict[int, Callable[..., None]]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    memo: dict[int, Any]

    def __init__(self, file: BinaryIO, cost: _Cost) -> None:
        super().__init__(file, encoding="latin1")
        self._cost = cost
        # By a tuple's id: the tuple, and the number of values and of levels that hashing it visits.
        self._tuples: dict[int, tuple[Any, int, int]] = {}

    def find_class(self, module: str, name: str) -> Any:
        cost = self._cost
        cost.add(_BYTES_PER_CLASS)

        class Watched(Inert):
            def __new__(cls, *arguments: Any, **_named: Any) -> Any:
                result = cost.call(f"{module}.{name}", arguments)
                return super().__new__(cls) if result is None else result

            def __setstate__(self, state: Any) -> None:
                cost.add_values(state)

        return Watched

    def persistent_load(self, pid: Any) -> Any:
        """The type of a storage, or in the older format also the class of a module."""
        return pid[1]

    def after_tuple(self) -> None:
        """Python hashes a key with no limit on time or depth."""
        made = self.stack[-1]
        inner = [self._tuples[id(item)] for item in made if type(item) is tuple and item]
        depth = 1 + max([levels for _, _, levels in inner], default=0)
        if depth > MAX_DEPTH:
            raise too_deep(self._cost.what)
        self._tuples[id(made)] = made, len(made) + sum([values for _, values, _ in inner]), depth

    def after_reuse(self) -> None:
        if id(self.stack[-1]) in self._tuples:
            self._cost.add(_BYTES_PER_VALUE * self._tuples[id(self.stack[-1])][1])

    def after_numbering(self) -> None:
        """The unpickler that is written in C fills a table as long as the highest number."""
        _need(next(reversed(self.memo)) < len(self.memo) + MIB, "its values are numbered out of order")


def _need(holds: bool, otherwise: str) -> None:
    if not holds:
        raise pickle.UnpicklingError(otherwise)


def _watch(check: Callable[[_Rehearsal], None], *opcodes: bytes) -> None:
    for (opcode,) in opcodes:

        def watched(rehearsal: _Rehearsal, step: Callable[..., None] = _Rehearsal.dispatch[opcode]) -> None:
            step(rehearsal)
            check(rehearsal)

        _Rehearsal.dispatch[opcode] = watched


_watch(_Rehearsal.after_tuple, pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3)
_watch(_Rehearsal.after_reuse, pickle.GET, pickle.BINGET, pickle.LONG_BINGET, pickle.DUP)
_watch(_Rehearsal.after_numbering, pickle.PUT, pickle.LONG_BINPUT)
# A bytearray would be filled with zeros before its bytes are read.
_Rehearsal.dispatch[pickle.BYTEARRAY8[0]] = _Rehearsal.dispatch[pickle.BINBYTES8[0]]
