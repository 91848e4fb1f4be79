"""What a hook may switch on a model: which parameters train, each module's mode, and its plain attributes."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

# (The name of a parameter or module, an attribute) -> its value.
Switches = dict[tuple[str, str], Any]
_PLAIN = (bool, int, float, str, type(None))


@contextlib.contextmanager
def noting(model: nn.Module, changed: Switches) -> Iterator[None]:
    """Add to `changed` what the body switches. Only the change is noted, since an engine may have set the rest."""
    before = _read(model)
    yield
    changed |= {place: value for place, value in _read(model).items() if before.get(place, ...) != value}


def apply(model: nn.Module, switches: Switches) -> None:
    parts = dict(model.named_modules()) | dict(model.named_parameters())
    for (name, attribute), value in switches.items():
        if name in parts:
            setattr(parts[name], attribute, value)


def _read(model: nn.Module) -> Switches:
    found: Switches = {(name, "requires_grad"): p.requires_grad for name, p in model.named_parameters()}
    for name, module in model.named_modules():
        found |= {(name, attribute): value for attribute, value in vars(module).items() if type(value) in _PLAIN}
    return found
