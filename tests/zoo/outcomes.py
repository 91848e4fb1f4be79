"""How each trial ended. An outcome is a file, in its backend's folder `out`, so that it outlives the ranks."""

import contextlib
import re
import tempfile
from typing import NamedTuple

import zerotrain

STAGES = (2, 3)


class Outcome(NamedTuple):
    """`kind` is same, refused, wrong, crashed or hung."""

    kind: str
    summary: str = ""
    details: str = ""


def path(out, name, zero):
    return out / f"{name}-{zero}.txt"


def write(out, name, zero, outcome):
    """The first to be written stands, since one rank's error brings about the other's."""
    with tempfile.NamedTemporaryFile("w", dir=out) as draft, contextlib.suppress(FileExistsError):
        print(*outcome, sep="\n", file=draft, flush=True)
        path(out, name, zero).hardlink_to(draft.name)
        print(f"{out.name:<12}{name:<22}{zero}  {outcome.kind:<8} {outcome.summary}".rstrip(), flush=True)


def read(out, name, zero):
    return Outcome(*path(out, name, zero).read_text().split("\n", 2))


def is_refusal(error, model):
    """Only an error that names a module, parameter or buffer counts as one."""
    names = {*dict(model.named_modules(remove_duplicate=False)), *model.state_dict()}
    return isinstance(error, zerotrain.InputError) and not names.isdisjoint(re.findall(r"\w+(?:\.\w+)*", str(error)))
