"""How zerotrain knows a file of its own again.

The mark is an extended attribute, so a folder that is listed, or zipped for a benchmark's server, holds only results.
It also arrives with its file in one rename. On a file system without such attributes, it lies in a hidden folder.
"""

import contextlib
import json
import os
from pathlib import Path
from typing import NamedTuple

from zerotrain.errors import InputError
from zerotrain.inputs import untrusted
from zerotrain.outputs.files import OWN_PREFIX, checksum, replacing

_ATTRIBUTE = "user.zerotrain"
_LIMIT = untrusted.Limit("the mark of a result", untrusted.MIB)


class Mark(NamedTuple):
    """`name` is the file's path in the output folder, so a copy that the user has made is not zerotrain's.

    `source` is the one input file that it is of, where that is known.
    """

    kind: str
    origin: str
    name: str
    checksum: str
    source: str = ""


def put(mark: Mark, new: Path, target: Path) -> None:
    """Mark the file `new`, which is about to become `target`."""
    try:
        os.setxattr(new, _ATTRIBUTE, json.dumps([mark]).encode())
    except OSError:
        # The file that stands there must stay known if the command is killed before the rename.
        marks = [mark]
        earlier = of(target)
        if earlier is not None:
            marks.append(earlier)
        _beside(target).parent.mkdir(exist_ok=True)
        with replacing(_beside(target)) as partial:
            partial.write_text(json.dumps(marks))


def of(path: Path) -> Mark | None:
    """Its mark, if zerotrain wrote the file and it has not changed since."""
    marks = recorded(path)
    if not marks:
        return None
    found = checksum(path)
    return next((mark for mark in marks if mark.checksum == found), None)


def recorded(path: Path) -> list[Mark]:
    """What the file once was. Unlike `of`, this does not read it."""
    if path.is_symlink() or not path.is_file():
        return []
    with contextlib.suppress(OSError, ValueError, TypeError, InputError):
        try:
            content = os.getxattr(path, _ATTRIBUTE)
        except OSError:
            content = untrusted.read_bytes(_beside(path), _LIMIT)
        marks = [Mark(*map(str, fields)) for fields in untrusted.parse_json(content, path)]
        return [mark for mark in marks if Path(mark.name).name == path.name]
    return []


def forget(path: Path) -> None:
    with contextlib.suppress(OSError):
        _beside(path).unlink()
        _beside(path).parent.rmdir()


def _beside(path: Path) -> Path:
    return path.parent / OWN_PREFIX / path.name
