"""The earlier name of `zerotrain.integrations`, which configs and stored runs may still hold in a `type`."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

# With a path, Python takes this module for a package.
__path__: list[str] = []


def _present_name(name: str) -> str:
    return "zerotrain.integrations" + name.removeprefix(__name__)


class _Alias(MetaPathFinder, Loader):
    """Gives the same module under both names, since a second copy would have classes of its own."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_known = name.startswith(f"{__name__}.") and find_spec(_present_name(name))
        return ModuleSpec(name, self) if is_known else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_present_name(module.__name__))


sys.meta_path.insert(0, _Alias())
