"""A folder of peft's `save_pretrained`. It has an adapter's weights, under names that leave the adapter's own out."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from zerotrain.errors import InputError
from zerotrain.inputs.untrusted import MIB, Limit, read_json
from zerotrain.utils.phrases import some

ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER_CONFIG = Limit("peft's adapter_config.json", MIB)
_PREFIX = "base_model.model."
# What changes an adapter's effect and shows in no tensor's name or shape, with peft's defaults.
_SCALING: dict[str, Any] = {"lora_alpha": 8, "use_rslora": False, "alpha_pattern": {}}
_SHAPING = ("r", "target_modules", "modules_to_save", "rank_pattern", "use_dora")


def adapter_file(path: Path) -> Path | None:
    """The file that would be read for `path`, if that is an adapter's."""
    if path.name in ADAPTER_FILES:
        return path
    if (path / "config.json").exists() and any(path.glob("model*.safetensors")):
        return None
    return next((path / name for name in ADAPTER_FILES if (path / name).is_file()), None)


def names_in_model(
    file: Path, saved: Collection[str], own: Collection[str], configs: Mapping[str, Any]
) -> dict[str, str]:
    """For each of the model's `own` names that the file fills, the saved one. `configs` are its adapters', by name."""
    settings = _settings(file.with_name("adapter_config.json"))
    if not configs:
        raise InputError(f"{file.parent} holds an adapter, and the model has none. {_way_out(settings)}")
    adapter, config = next(iter(configs.items()))
    for key, default in _SCALING.items():
        is_compared = settings and hasattr(config, key)
        if is_compared and (settings.get(key) or default) != (getattr(config, key) or default):
            raise InputError(
                f"{file.parent} was trained with {key}={settings.get(key)}, and the model's adapter has "
                f"{getattr(config, key)}. {_way_out(settings)}"
            )
    by_plain_name = {name.removeprefix(_PREFIX): name for name in saved}
    found = {}
    for name in own:
        plain = _as_saved(name.removeprefix(_PREFIX), adapter)
        if name in saved:
            found[name] = name
        elif plain in by_plain_name:
            found[name] = by_plain_name[plain]
    homeless = sorted(set(saved) - set(found.values()))
    if homeless:
        raise InputError(f"The model's adapter has no place for {some(homeless)} of {file}. {_way_out(settings)}")
    return found


def _as_saved(name: str, adapter: str) -> str:
    inner = re.escape(adapter)
    name = re.sub(rf"\.modules_to_save\.{inner}\.", ".", name)
    name = re.sub(rf"(lora_magnitude_vector)\.{inner}\.weight$", r"\1", name)
    return re.sub(rf"\.{inner}(\.\w+)?$", r"\1", name)


def _settings(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        return dict(read_json(path, ADAPTER_CONFIG))
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not an adapter's config: {error}") from None


def _way_out(settings: Mapping[str, Any]) -> str:
    given = ", ".join(f"{key}={settings[key]!r}" for key in (*_SHAPING, *_SCALING) if settings.get(key))
    return f"Set model.lora=dict({given}), or give peft those arguments."
