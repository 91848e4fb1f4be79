"""Compares the config of a resume with the one that its checkpoint holds."""

import inspect
import json
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from zerotrain.checkpoint.manifest import Manifest
from zerotrain.config import upgrade, withheld
from zerotrain.config.build import locate
from zerotrain.config.read.resolving import default_values, to_json, variables_checksums
from zerotrain.config.references import Place, leaves, map_leaves
from zerotrain.config.schema import Config

log = logging.getLogger(__name__)

_UNSET = object()
_PLACES = ("work_dir", "import_paths")
_EXPECTED = ("train.steps", "train.epochs", "engine.")


def ask_for_secrets(config: Config, stored: dict[str, Any]) -> None:
    """A secret that came from the command line is easily forgotten. This comes before anything is built with it."""
    now = to_json(config)
    places = withheld.masked_keys(stored)
    forgotten = [place for place in places if _is_forgotten(place, stored, now)]
    if forgotten:
        raise withheld.ask_for(forgotten, "set it to None if the run needs it no more")
    values = dict(leaves(now))
    empty = [".".join(place) for place in places if values.get(place, _UNSET) in (None, "")]
    if empty:
        log.warning(f"This run had a secret in {', '.join(empty)}, and goes on with none. --cfg-options can give it.")


def say_what_differs(config: Config, manifest: Manifest) -> None:
    # An earlier release stored its secrets.
    saved = map_leaves(upgrade.with_present_spellings(manifest.config), withheld.masked)
    now = to_json(config)
    # A key that is newer than the checkpoint had its default then.
    changes = list(_changes(saved, now, default_values(), ""))
    changes = [change for change in changes if not upgrade.changes_key(change.partition(":")[0], saved)]
    changes += _changed_variables(config, now, manifest.progress)
    if changes:
        are_expected = all(change.startswith(_EXPECTED) for change in changes)
        level = logging.INFO if are_expected else logging.WARNING
        log.log(level, "The config differs from the checkpoint's, and the new values apply:\n  " + "\n  ".join(changes))


def _is_forgotten(place: Place, old: Any, new: Any) -> bool:
    """Whether the part that had the secret is still there, could still take it, and lacks its key."""
    for key in place:
        if isinstance(old, list) and isinstance(new, list) and int(key) < len(new):
            old = old[int(key)]
            new = new[int(key)]
        elif not isinstance(old, dict) or not isinstance(new, dict) or old.get("type") != new.get("type"):
            return False
        elif key not in new:
            return _takes(new, key)
        else:
            old = old[key]
            new = new[key]
    return False


def _takes(spec: dict[str, Any], key: str) -> bool:
    if ":" not in str(spec.get("type")):
        return True
    parameters = inspect.signature(locate(spec["type"], key)).parameters
    return key in parameters or any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def _changed_variables(config: Config, now: dict[str, Any], progress: Mapping[str, Any]) -> Iterator[str]:
    before = progress.get("variables", {})
    references = {".".join(place): leaf for place, leaf in leaves(now)}
    for key, checksum in variables_checksums(config, progress.get("id") or "").items():
        if before.get(key, checksum) != checksum and key.partition(".")[0] not in _PLACES:
            yield f"{key}: {references[key]} has another value than before"


def _changes(old: Any, new: Any, default: Any, key: str) -> Iterator[str]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new) and dict in map(type, new):
        old = dict(enumerate(old))
        new = dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            if not key and name in _PLACES:
                continue
            usual = default.get(name, _UNSET) if isinstance(default, dict) else _UNSET
            yield from _changes(old.get(name, usual), new.get(name, usual), usual, f"{key}.{name}".lstrip("."))
    elif old != new and _shown(old) != _shown(new):
        yield f"{key}: {_shown(old)} -> {_shown(new)}"


def _shown(value: Any) -> str:
    return "not set" if value is _UNSET or value is None else json.dumps(value, ensure_ascii=False)
