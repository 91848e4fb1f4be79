"""How each trial ended. An outcome is a file, so that it outlives the ranks."""

import contextlib
import re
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
    with contextlib.suppress(FileExistsError), path(out, name, zero).open("x") as file:
        file.write("\n".join(outcome))
        print(f"{name:<22}{zero}  {outcome.kind:<8} {outcome.summary}".rstrip(), flush=True)


def read(out, name, zero):
    return Outcome(*path(out, name, zero).read_text().split("\n", 2))


def is_refusal(error, model):
    """Only an error that names a module, parameter or buffer counts as one."""
    names = {*dict(model.named_modules(remove_duplicate=False)), *model.state_dict()}
    return isinstance(error, zerotrain.InputError) and not names.isdisjoint(re.findall(r"\w+(?:\.\w+)*", str(error)))
