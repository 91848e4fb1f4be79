"""Finds a config file and reads it, with its bases, into a plain dict."""

import dataclasses
import inspect
import re
from pathlib import Path
from typing import Any

from zerotrain.config.building import add_import_paths
from zerotrain.config.checking import suggestion
from zerotrain.config.schema import Config
from zerotrain.errors import InputError

DEFAULT_CONFIG = "3dssd/synthetic"
_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the configs inside the package; a checkout has them beside it.
_SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_READ_BASE = re.compile(rb"^with read_base\(\)", re.MULTILINE)
_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")


def find_config(name: str | Path) -> Path:
    """The file that `name` means: a path, or a shipped config such as "3dssd/kitti"."""
    for path in (Path(name), _SHIPPED / f"{name}.py", _SHIPPED / name, _SHIPPED.parent / name):
        if path.is_file():
            return path.resolve()
    shipped = [f"{path.parent.name}/{path.stem}" for path in _SHIPPED.glob("[!_]*/*.py")]
    raise InputError(f"The config {name} is neither a file nor a shipped config. {suggestion(str(name), shipped)}")


def read_config(path: Path) -> dict[str, Any]:
    """The keys of a .py, .yaml or .json config, less the names that only help to write it."""
    import mmengine

    if path.suffix not in {".py", ".yaml", ".yml", ".json"}:
        raise InputError(f"{path}: a config's name ends in .py, .yaml or .json, in lower case.")
    if path.stat().st_size == 0:
        raise InputError(f"The config {path} is empty. It needs model, data.train, a batch size and a length.")
    add_import_paths([str(path.parent)])
    try:
        # Lazy imports would turn a value such as math.pi into a string, but read_base works only with them.
        lazy = path.suffix == ".py" and _READ_BASE.search(path.read_bytes()) is not None
        loaded = mmengine.Config.fromfile(str(path), lazy_import=lazy, import_custom_modules=False)
    except Exception as error:
        raise InputError(f"Cannot read the config {path}: {type(error).__name__}: {error}") from None
    values = _plain(loaded.to_dict() if lazy else loaded._cfg_dict)
    if is_runner_config(values):
        return values
    return {key: value for key, value in values.items() if not _is_helper(key, value, path, loaded.text)}


def is_runner_config(values: dict[str, Any]) -> bool:
    """Whether this was written for mmengine's Runner, or for mmcv's before it."""
    data = values.get("data")
    has_loader = any(f"{split}_dataloader" in values for split in ("train", "val", "test"))
    return has_loader or (isinstance(data, dict) and "samples_per_gpu" in data)


def _is_helper(key: str, value: Any, path: Path, text: str) -> bool:
    """Whether a top-level name is an import, a private name, or a variable that the file goes on to use."""
    if key in {item.name for item in dataclasses.fields(Config)}:
        return False
    if str(key).startswith("_") or inspect.ismodule(value) or callable(value):
        return True
    code = re.sub(r'(?s)""".*?"""|#[^\n]*', "", text)
    uses = rf"""(?<!["'])\b{re.escape(str(key))}\b(?!\s*=[^=])"""
    return path.suffix == ".py" and re.search(uses, code) is not None


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_plain(item) for item in value)
    # YAML 1.1 reads 1e-4 as text.
    return float(value) if isinstance(value, str) and _EXPONENT.fullmatch(value) else value
