"""Sets up mmengine's registries as a Runner would, and turns their complaints into zerotrain's errors."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

import mmengine.dist.utils
from mmengine.logging import MMLogger
from mmengine.registry import init_default_scope
from mmengine.utils import import_modules_from_strings

from zerotrain.errors import InputError
from zerotrain.integrations.mmengine.portable import unpack
from zerotrain.runtime import console


@contextlib.contextmanager
def building(key: str, scope: str, imports: Any) -> Iterator[None]:
    """A context in which to build the config's `key`. mmengine's logger writes to the rank's log from here on."""
    try:
        with console.chatter():
            for handler in MMLogger.get_current_instance().handlers:
                if type(handler) is logging.StreamHandler:
                    handler.stream = sys.stdout
            if imports:
                _import(**unpack(imports))
            init_default_scope(scope)
            yield
    except ImportError as error:
        raise InputError(f"{key}: {error}. Install it, or put it in the working folder or beside the config.") from None
    except KeyError as error:
        if "registry" not in str(error):
            raise
        message = (
            f"{key}: {error.args[0].partition('registry')[0]}registry. Check its spelling, "
            f'that the package of default_scope="{scope}" is installed, and custom_imports.'
        )
        mmcv_version = str(getattr(sys.modules.get("mmcv"), "__version__", ""))
        if mmcv_version.startswith("1."):
            message += " A class in mmcv 1's registries needs a bridge, as docs/guides/mmengine.md shows."
        raise InputError(message) from None


def _import(imports: str | list[str], allow_failed_imports: bool = False) -> None:
    names = imports if isinstance(imports, str) else list(imports)
    try:
        import_modules_from_strings(names, allow_failed_imports)
    except ImportError as error:
        raise ImportError(f"custom_imports: {error.__context__ or error}") from None


def moved(config: Any, data_root: str | None, root: str | None) -> Any:
    """`config` with the paths under `data_root`, as it was written, put under `root`."""
    if root == data_root or root is None:
        return config
    if data_root is None:
        raise InputError("--data-root replaces a data set's data_root, and this one has none. Use --cfg-options.")
    if isinstance(config, dict):
        result = {key: moved(item, data_root, root) for key, item in config.items()}
        # A bare word such as "data" may be a key or a split, so it counts only as a data_root.
        if config.get("data_root") == data_root:
            result["data_root"] = root
        return result
    if isinstance(config, list):
        return [moved(item, data_root, root) for item in config]
    prefix = data_root.rstrip(os.sep) + os.sep
    if isinstance(config, str) and config.startswith(prefix):
        return root.rstrip(os.sep) + os.sep + config.removeprefix(prefix).lstrip(os.sep)
    return config


@contextlib.contextmanager
def as_one_rank() -> Iterator[None]:
    """mmengine's samplers would keep this rank's share, and its metrics gather the others'. zerotrain does both."""
    original = mmengine.dist.utils.is_distributed
    mmengine.dist.utils.is_distributed = lambda: False
    try:
        yield
    finally:
        mmengine.dist.utils.is_distributed = original
