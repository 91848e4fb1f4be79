"""What KITTI's text files have in common: lines of fields between white space."""

import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from zerotrain.errors import InputError
from zerotrain.inputs.untrusted import Limit, read_bytes
from zerotrain.perception.limits import MAX_LINE, MAX_NUMBER


@dataclass
class Line:
    path: Path
    number: int
    fields: list[str]
    layout: str

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.path}, line {self.number}: {problem}. Expected {self.layout}.")

    def numbers(self, start: int, counts: Sequence[int]) -> list[float]:
        """The fields from `start` on, of which there must be one of `counts`."""
        if len(self.fields) - start not in counts:
            raise self.error(f"it has {len(self.fields)} fields")
        return [self.number_in(field) for field in self.fields[start:]]

    def number_in(self, field: str) -> float:
        try:
            value = float(field)
        except ValueError:
            raise self.error(f"{field!r} is not a number") from None
        if not math.isfinite(value):
            raise self.error(f"{field!r} is not finite")
        if abs(value) > MAX_NUMBER:
            raise self.error(f"{field!r} is past the limit of {MAX_NUMBER:g}")
        return value


def read_lines(path: Path, layout: str, limit: Limit) -> Iterator[Line]:
    """The lines that are neither blank nor a comment. `layout` says in error messages what the file should hold."""
    try:
        file = io.TextIOWrapper(io.BytesIO(read_bytes(path, limit)), "utf-8-sig")
        for number, text in enumerate(file, start=1):
            if text.isspace() or text.lstrip().startswith("#"):
                continue
            if len(text) > MAX_LINE:
                raise Line(path, number, [], layout).error(f"it is past the limit of {MAX_LINE:,} characters")
            yield Line(path, number, text.split(), layout)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Expected a file with {layout}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8, with {layout}.") from None
