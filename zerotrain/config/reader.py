"""Reads a config and its bases by mmengine's rules.

mmengine's own reader prints variables' values and takes no other parser, so only its merging is used.
"""

import ast
import inspect
import os
import re
from pathlib import Path
from typing import Any

import mmengine

from zerotrain.config import environment, python_code, typed_keys
from zerotrain.config.hints import keys_of
from zerotrain.config.python_code import BASE
from zerotrain.config.references import hide, map_leaves, resolve
from zerotrain.config.schema import Config
from zerotrain.errors import InputError

Values = dict[str, Any]

SECTIONS = [item.name for item in keys_of(Config)]
_SUFFIXES = (".py", ".yaml", ".yml", ".json")
_READ_BASE = re.compile(r"^with read_base\(\)", re.MULTILINE)
_FILE_NAME = re.compile(r"\{\{\s*file(Dirname|Basename|BasenameNoExtension|Extname)\s*\}\}")
_BASE_VALUE = re.compile(r"\{\{\s*_base_\.([\w.]+)\s*\}\}")


class _FileError(InputError):
    """It names its file already."""


class Reader:
    """One for each config. It gathers what the files' syntax tells."""

    def __init__(self) -> None:
        self.helpers: set[str] = set()
        self.repeats: list[InputError] = []
        self._watch = environment.Watch()

    def read(self, path: Path) -> Values:
        with self._watch.reads():
            values, inherited = self._read(path.absolute(), ())
        return typed_keys.remember(map_leaves(_plain(values), self._watch.recognise), inherited)

    def _read(self, path: Path, children: tuple[Path, ...]) -> tuple[Values, typed_keys.Inherited]:
        try:
            if path.suffix not in _SUFFIXES:
                raise InputError("a config's name ends in .py, .yaml or .json, in lower case.")
            if path.resolve() in children:
                raise InputError(f"it is its own {BASE}.")
            text = path.read_text(encoding="utf-8-sig")
            if path.suffix == ".py" and _READ_BASE.search(text) and not children:
                # Lazy imports would turn a value such as math.pi into a string, but read_base works only with them.
                self._study(text, path)
                return mmengine.Config.fromfile(str(path), lazy_import=True).to_dict(), {}
            return self._merge(text, path, (*children, path.resolve()))
        except _FileError:
            raise
        except Exception as error:
            raise self._error(path, error) from None

    def _merge(self, text: str, path: Path, chain: tuple[Path, ...]) -> tuple[Values, typed_keys.Inherited]:
        names = {"Dirname": path.parent, "Basename": path.name, "BasenameNoExtension": path.stem}
        text = _FILE_NAME.sub(lambda match: str(names.get(match[1], path.suffix)), text)
        borrowed = {f"{BASE}:{key}": key for key in _BASE_VALUE.findall(text)}
        self.helpers |= {key.partition(".")[0] for key in borrowed.values()}
        text = _BASE_VALUE.sub(rf'"{BASE}:\1"', text)
        if path.suffix == ".py":
            self._study(environment.with_defaults(text), path)
            tree = self._watch.parse_code(text, path.name)
            base, inherited = self._bases(python_code.take_bases(tree), path, chain)
            own = _run(tree, path, base)
        else:
            own = self._watch.parse_data(text, path.suffix)
            if not isinstance(own, dict):
                raise InputError("it must hold keys and their values, such as model, data and train.")
            base, inherited = self._bases(own.pop(BASE, []), path, chain)
        own.pop("_deprecation_", None)
        own = mmengine.Config._substitute_base_vars(own, borrowed, base)
        inherited = typed_keys.inherit(inherited, base, own)
        return dict(mmengine.Config._merge_a_into_b(own, base)), inherited

    def _bases(self, names: Any, path: Path, chain: tuple[Path, ...]) -> tuple[Values, typed_keys.Inherited]:
        merged = mmengine.ConfigDict()
        inherited: typed_keys.Inherited = {}
        for name in names if isinstance(names, list) else [names]:
            if not isinstance(name, str):
                raise InputError(f"{BASE} must be a file's name or a list of them, not {names!r}.")
            file, scope = mmengine.Config._get_cfg_path(name, str(path))
            values, its_inherited = self._read(Path(os.path.normpath(file)), chain)
            if shared := sorted(merged.keys() & values.keys()):
                raise InputError(f"two of its bases give {', '.join(shared)}. Keep each key in one of them.")
            merged.update(mmengine.Config._dict_to_config_dict(values, scope))
            inherited |= its_inherited
        return merged, inherited

    def _study(self, text: str, path: Path) -> None:
        tree = ast.parse(text, path.name)
        self.helpers |= python_code.helper_names(tree)
        self.repeats += [self._error(path, error) for error in python_code.repeats(tree, SECTIONS)]

    def _error(self, path: Path, error: Exception) -> InputError:
        cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        return _FileError(hide(f"Cannot read the config {path}: {cause}", self._watch.secrets()))


def _run(tree: ast.Module, path: Path, base: Values) -> Values:
    names: Values = {BASE: base}
    exec(compile(tree, path, "exec"), names)
    return {
        name: value
        for name, value in names.items()
        if name != BASE and not name.startswith("__") and not inspect.isfunction(value) and not inspect.ismodule(value)
    }


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {getattr(resolve(key, ("A key",)), "plain", key): _plain(item) for key, item in value.items()}
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value
