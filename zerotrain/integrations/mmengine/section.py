"""Reads a config so that nothing in it can be passed over in silence."""

from collections.abc import Mapping
from typing import Any

from zerotrain.errors import InputError

Values = dict[str, Any]


class Harmless(str):
    """A line of `dropped` about something that has no bearing on the training."""


class Section:
    """One dict of a config. Each key is taken, or else `close` adds it to `dropped`, which all sections share."""

    def __init__(self, values: Any, path: str, dropped: list[str]) -> None:
        if not isinstance(values, Mapping | None):
            raise InputError(f"{path} must be a dict, not {values!r}.")
        self.left = {key: value for key, value in (values or {}).items() if value is not None}
        self.path = path
        self.dropped = dropped

    def name(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key

    def take(self, key: str, default: Any = None) -> Any:
        return self.left.pop(key, default)

    def need(self, key: str) -> Any:
        if key not in self.left:
            raise InputError(f"The config needs {self.name(key)}.")
        return self.take(key)

    def count(self, key: str, default: int | None = None) -> int:
        value = self.need(key) if default is None else self.take(key, default)
        if not isinstance(value, int | float) or value < 1 or value % 1:
            raise InputError(f"{self.name(key)} must be a whole number from 1, not {value!r}.")
        return int(value)

    def kind(self, default: str = "") -> str:
        """The bare class name in `type`, however it is spelt."""
        return type_name(self.take("type", default))

    def section(self, key: str) -> "Section":
        return Section(self.take(key), self.name(key), self.dropped)

    def drop(self, key: str, instead: str, trains: bool = True) -> None:
        """`trains` says whether the key may have a bearing on the training."""
        line = f"{self.name(key)}: {instead}"
        self.dropped.append(line if trains else Harmless(line))

    def close(self, trains: bool = True, **as_zerotrain_does: Any) -> None:
        """List the keys that are left, but for those that ask what happens anyway. `...` stands for any value."""
        for key, value in self.left.items():
            # mmengine adds `_scope_` to what comes from another package's config.
            if key != "_scope_" and as_zerotrain_does.get(key) not in (value, ...):
                self.drop(f"{key}={value!r}"[:80], "has no effect", trains)

    def pass_over(self, *keys: str) -> None:
        """List those of these keys that are set, which have no bearing on the training."""
        for key in keys:
            value = self.take(key)
            if value is not None:
                self.drop(f"{key}={value!r}"[:80], "has no effect", trains=False)


def steps_for(iterations: int, counts: int) -> int:
    """A Runner's iteration is one micro-batch, and `counts` of them make a step. The result is rounded up."""
    return -(-iterations // counts)


def period(count: int, by_epoch: bool, counts: int) -> dict[str, int]:
    if by_epoch:
        return {"every_epochs": count}
    return {"every_steps": steps_for(count, counts)}


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def type_name(kind: Any) -> str:
    return getattr(kind, "__name__", str(kind)).rpartition(".")[2]
