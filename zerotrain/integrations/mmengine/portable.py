"""Carries mmengine configs through config.json. JSON has no tuples, number keys or classes, and models need them."""

import pkgutil
import re
from collections.abc import Mapping
from typing import Any

from zerotrain.config import trust
from zerotrain.config.read.resolving import to_json
from zerotrain.config.references import Marked, mark


def pack(value: Any) -> Any:
    if isinstance(value, Mapping):
        if all(isinstance(key, str) for key in value):
            return {key: pack(item) for key, item in value.items()}
        return {"_items_": [[pack(key), pack(item)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {"_tuple_": [pack(item) for item in value]}
    if isinstance(value, list | range):
        return [pack(item) for item in value]
    if isinstance(value, Marked):
        return mark(to_json(value.plain), value.reference, value.secrets)
    if hasattr(value, "__qualname__"):
        return {"_import_": f"{value.__module__}:{value.__qualname__}"}
    return to_json(value)


def unpack(value: Any) -> Any:
    """Dicts come back as ConfigDicts, since models read `train_cfg.assigner` and the like."""
    from mmengine import ConfigDict

    match value:
        case {"_tuple_": items}:
            return tuple(unpack(items))
        case {"_items_": items}:
            return _with_checked_type(ConfigDict(dict(unpack(items))))
        case {"_import_": name}:
            if not trust.is_vouched(name):
                trust.check_module(name.partition(":")[0], name)
            return pkgutil.resolve_name(name)
        case dict():
            return _with_checked_type(ConfigDict({key: unpack(item) for key, item in value.items()}))
        case list():
            return [unpack(item) for item in value]
    return value


def _with_checked_type(spec: Any) -> Any:
    """mmengine's registries call any object that stands under `type`, and import any dotted name."""
    from mmengine.utils import get_object_from_string

    kind = spec.get("type")
    if trust.is_vouched(kind):
        return spec
    found = kind
    if isinstance(kind, str) and re.fullmatch(r"\w+(\.\w+)+", kind):
        trust.check_module(kind.rpartition(".")[0], f"type={kind!r}")
        found = get_object_from_string(kind)
    if callable(found):
        trust.check_callable(found, f"type={kind!r}", with_openmmlab=True)
    return spec
