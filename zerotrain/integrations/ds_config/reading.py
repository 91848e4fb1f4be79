"""Opens a ds_config, and takes values out of it while it collects all that is wrong."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import hjson

from zerotrain.config.checking import check_value
from zerotrain.config.read.formats import without_repeats
from zerotrain.errors import InputError
from zerotrain.inputs.untrusted import MIB, Limit, check_depth, read_bytes

DS_CONFIG = Limit("a ds_config.json", MIB)
# transformers' Trainer fills such a value in from its own arguments.
AUTO = "auto"

DsConfigLike = Mapping[str, Any] | str | Path


def read_ds_config(source: DsConfigLike) -> dict[str, Any]:
    """DeepSpeed reads its files as Hjson, so they may have comments and trailing commas."""
    if isinstance(source, Mapping):
        return dict(source)
    path = Path(source)
    try:
        content = read_bytes(path, DS_CONFIG)
        text = content.decode(json.detect_encoding(content))
        check_depth(text, path)
        values = hjson.loads(text, object_pairs_hook=without_repeats)
    except (OSError, ValueError, InputError) as error:
        raise InputError(f"{path} cannot be read as a ds_config.json: {error}") from None
    if not isinstance(values, dict) or not values:
        raise InputError(f"{path} is no ds_config.json, which holds one object with keys such as train_batch_size.")
    return values


class Reader:
    """Keys are dotted. A null is no value, as in DeepSpeed."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self._taken: set[str] = set()
        self.problems: list[str] = []

    def peek(self, key: str) -> Any:
        found: Any = self._values
        for name in filter(None, key.split(".")):
            found = found.get(name) if isinstance(found, Mapping) else None
        return found

    def is_auto(self, key: str) -> bool:
        return self.peek(key) == AUTO

    def take(self, key: str, hint: Any, default: Any = None) -> Any:
        """The checked value. If it is missing, "auto" or wrong, that is `default`."""
        self._taken.add(key)
        value = self.peek(key)
        if value is None or value == AUTO:
            return default
        if hint is bool and str(value).lower() in ("true", "false"):
            # DeepSpeed takes these words in quotes too.
            return str(value).lower() == "true"
        try:
            return check_value(hint, value, key)
        except InputError as error:
            self.problems.append(str(error))
            return default

    def refuse(self, key: str, way_out: str) -> None:
        self._taken.add(key)
        self.problems.append(f"{key}: {way_out}")

    def left_in(self, section: str) -> Iterator[str]:
        """The names in a section that have a value, and that nobody has taken."""
        found = self.peek(section)
        if found is not None and not isinstance(found, Mapping) and section not in self._taken:
            self.refuse(section, f"It must be an object, not {found!r}.")
        for name, value in found.items() if isinstance(found, Mapping) else ():
            if value is not None and f"{section}.{name}".lstrip(".") not in self._taken:
                yield str(name)

    def taken_in(self, section: str) -> list[str]:
        return [key.rpartition(".")[2] for key in self._taken if key.rpartition(".")[0] == section]
