"""Chooses the units: the modules whose parameters stage 3 gathers and releases together."""

from collections.abc import Iterator, Sequence

from torch import nn

from zerotrain.config.patterns import outermost
from zerotrain.config.schema import EngineConfig
from zerotrain.engines.model.recompute import callable_modules

# A unit is split while it holds over 1/16 of the model, and one under 1/500 is not worth a collective of its own.
_LARGEST_SHARE = 1 / 16
_SMALLEST_SHARE = 1 / 500


def choose_units(model: nn.Module, config: EngineConfig, recomputed: Sequence[str]) -> list[str]:
    """Names of the units. Parameters outside them stay gathered for the whole pass."""
    if config.units is not None:
        units = callable_modules(model, config.units, "engine.units")
    else:
        total = _size(model)
        largest = max(total * _LARGEST_SHARE, config.bucket_bytes / 4)
        units = list(_by_size(model, "", total * _SMALLEST_SHARE, largest))
    # A replay happens in the backward pass, where only the unit around it is gathered.
    enclosing = [name for name in recomputed if any(unit.startswith(name + ".") for unit in units)]
    return outermost([*units, *enclosing])


def group_parameters(model: nn.Module, units: Sequence[str]) -> dict[str, list[str]]:
    """Parameter names by unit, with "" for the rest. A parameter that several units share goes to the rest."""
    known = set(units)
    first_names: dict[int, str] = {}
    homes: dict[str, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        home = next((name[:i] for i, char in enumerate(name) if char == "." and name[:i] in known), "")
        first = first_names.setdefault(id(parameter), name)
        homes[first] = home if homes.get(first, home) == home else ""
    groups: dict[str, list[str]] = {"": []}
    for name, home in homes.items():
        groups.setdefault(home, []).append(name)
    return groups


def _size(module: nn.Module, recurse: bool = True) -> int:
    return sum(parameter.numel() for parameter in module.parameters(recurse))


def _by_size(module: nn.Module, prefix: str, smallest: float, largest: float) -> Iterator[str]:
    for name, child in module.named_children():
        size = _size(child)
        is_container = type(child).forward is nn.Module.forward
        if is_container or (size > largest and _size(child, recurse=False) < size / 2):
            yield from _by_size(child, f"{prefix}{name}.", smallest, largest)
        elif size >= smallest:
            yield prefix + name
