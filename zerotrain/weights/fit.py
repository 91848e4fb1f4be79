"""How saved tensors meet a model's, and what is refused because it cannot be meant."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from zerotrain.errors import InputError
from zerotrain.utils.phrases import some
from zerotrain.weights import float8
from zerotrain.weights.names import Naming, Shapes

_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


@dataclass
class Fit:
    """`found` maps each of the model's tensors that is filled to the name under which it is saved."""

    naming: Naming = field(default_factory=Naming)
    found: dict[str, str] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    reshaped: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    _empty: list[str] = field(default_factory=list)

    def meet(self, names: Sequence[str], shape: tuple[int, ...], saved: Shapes, needed: bool = True) -> None:
        """Look for one of the model's tensors, which has several `names` if it is tied."""
        name = names[0]
        key = next((other for other in names if other in saved), None)
        if any(other in self.naming.excluded for other in names) and key is None:
            return
        if key is None:
            if needed:
                self.missing.append(name)
        elif saved[key] == shape:
            self.found[name] = key
        else:
            self.reshaped.append(f"{name} (saved {list(saved[key])}, now {list(shape)})")
            if math.prod(saved[key]) == 0:
                self._empty.append(name)

    def check(self, parameters: Collection[str], origin: object, strict: bool = False) -> None:
        empty = [name for name in self._empty if name in parameters]
        if empty:
            raise InputError(
                f"{origin} holds empty placeholders for {len(empty)} parameters: {some(empty, 4)}. That is what "
                "state_dict() gives under ZeRO's stage 3. Give the folder that DeepSpeed's save_checkpoint wrote."
            )
        if not any(name in parameters for name in self.found):
            raise InputError(
                f"{origin} does not fit the model, and fills none of its parameters:{self.differences()}\n"
                "If only the names differ, give --rename OLD=NEW."
            )
        if strict and self.differences():
            raise InputError(
                f"{origin} does not fit the model:{self.naming.remark()}{self.differences()}\n"
                "--rename OLD=NEW renames saved tensors, and --exclude PATTERN leaves tensors out."
            )

    def differences(self) -> str:
        return _listed(
            {"only in the model": self.missing, "of another shape": self.reshaped, "only saved": self.unexpected}
        )

    def report(self, total: int, origin: object) -> str:
        left = _listed({"excluded": self.naming.excluded, "saved beside the model": self.naming.beside})
        return (
            f"Took {len(self.found)} of {total} tensors from {origin}.{self.naming.remark()}{self.differences()}{left}"
        )

    def record(self) -> dict[str, Any]:
        return {
            "dropped_prefix": self.naming.dropped,
            "added_prefix": self.naming.added,
            "loaded": list(self.found),
            "missing": self.missing,
            "other_shape": self.reshaped,
            "excluded": self.naming.excluded,
            "unused": self.unexpected + self.naming.beside,
        }


def flaw(name: str, values: torch.Tensor, is_parameter: bool, wants_floats: bool) -> str | None:
    """What is wrong with some of a tensor's saved values. A buffer such as a mask may rightly hold an infinity."""
    if is_parameter and wants_floats and not values.is_floating_point():
        return f"{name} is quantised to {values.dtype}"
    if is_parameter and float8.looks_scaled(values):
        return f"{name} is quantised to {values.dtype}, with no scale beside it"
    if values.dtype in _FLOATS and values.numel() and (is_parameter or "running_" in name):
        # NaN and infinity both show in the extremes, and those need no copy.
        extremes = values.aminmax()
        if not all(map(math.isfinite, extremes)):
            return f"{name} holds NaN or infinity"
    return None


def refuse_flaws(flaws: Collection[str], origin: object) -> None:
    if flaws:
        raise InputError(f"{origin} cannot be used: {some(flaws, 4)}. Use other weights, or --exclude these tensors.")


def _listed(kinds: Mapping[str, list[str]]) -> str:
    return "".join(f"\n  {len(names)} {kind}: {some(names)}" for kind, names in kinds.items() if names)
