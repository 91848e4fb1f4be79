"""What a `type` may name. With its arguments, a function such as os.system would make a YAML config a program."""

import functools
import importlib.metadata
import inspect
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from zerotrain.config.builtins import BUILTINS
from zerotrain.config.references import leaves
from zerotrain.errors import InputError

VARIABLE = "ZEROTRAIN_TRUST"
_BUILT_IN = {path.partition(":")[2] for path in BUILTINS.values()}
_RECIPES = ("zerotrain.recipes.", "zerotrain.perception.")
_HARMLESS = ("math", "builtins.int", "builtins.float", "fractions.Fraction", "types.SimpleNamespace")
# A library's class is a part of a training if it or a base is named so, or if it has all methods of one of the sets.
_PART = re.compile(r"Module|.*(Dataset|Sampler|Optimizer|Scheduler|Transform)")
_METHODS = ({"process", "compute"}, {"lr"}, {"before_train"}, {"after_step"}, {"after_evaluation"}, {"after_train"})
_FACTORIES = re.compile(
    r"(torchvision|timm)\.(models|transforms)\..*\.(?!load|_)\w+"
    r"|datasets\.load\.load_(dataset|from_disk)"
    r"|(transformers|peft|diffusers)\..*\.(from_pretrained|from_config|\w+Config)"
    r"|(torch|mm\w+)\.[\w.]*\.\w*collate\w*"
    r"|torchmetrics\.functional\.text\.(bleu|cer|chrf|edit|mer|rouge|ter|wer|wil|wip)\.[a-z]\w+"
)
_IMPORT_NAME = re.compile(r"\w+([:.]\w+)+")
# The names that came from Python or the command line, in any config of this process.
_vouched: set[str] = set()


def vouch_for(values: Any) -> None:
    """`values` came from Python or the command line. Either can run any code, and so may name any."""
    names = (_name_of(leaf) for _, leaf in leaves(values))
    _vouched.update(name for name in names if _IMPORT_NAME.fullmatch(name))


def vouched() -> list[str]:
    return sorted(_vouched)


def is_vouched(kind: Any) -> bool:
    """`kind` is a name, or the class or function itself."""
    return _name_of(kind) in _vouched


def _name_of(kind: Any) -> str:
    if isinstance(kind, str):
        return kind
    if inspect.isclass(kind) or inspect.isroutine(kind):
        return f"{getattr(kind, '__module__', None)}:{kind.__qualname__}"
    return ""


def check_module(module: str, named: str) -> None:
    """Before the import, since some modules of the standard library act when they are imported."""
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names and module not in sys.modules and not _is_trusted(package):
        raise _refusal(named, package)


def check_callable(found: Any, named: str, holder: str | None = None, with_openmmlab: bool = False) -> None:
    """`named` is how the config spells `found`. `holder` is the module that has it as a name of its own, if any."""
    # A class method belongs to the class that it was taken from, and not to the base that defines it.
    owner = getattr(found, "__self__", None)
    if isinstance(owner, type) and _is_users(owner.__module__):
        return
    name = getattr(found, "__qualname__", "<locals>")
    module = getattr(found, "__module__", None) or "builtins"
    if "<locals>" in name and holder:
        # An object, such as a partial, belongs to the module that made it.
        module = holder
    package = module.partition(".")[0]
    full_name = f"{module}.{name}"
    if module in _HARMLESS or full_name in _HARMLESS or _FACTORIES.fullmatch(full_name):
        return
    if package == "zerotrain" and name in _BUILT_IN:
        return
    if isinstance(found, type) and package not in sys.stdlib_module_names:
        is_openmmlabs = with_openmmlab and package.startswith("mm")
        if is_openmmlabs or module.startswith(_RECIPES) or _is_a_part(found):
            return
    if not _is_users(module):
        raise _refusal(named, package)


def _is_a_part(cls: type) -> bool:
    is_named_so = any(_PART.fullmatch(base.__name__) for base in cls.__mro__)
    return is_named_so or any(methods <= set(dir(cls)) for methods in _METHODS)


def _is_users(module: str) -> bool:
    package = module.partition(".")[0]
    if _is_trusted(package):
        return True
    if package in sys.stdlib_module_names or package == "zerotrain":
        return False
    file = getattr(sys.modules.get(module) or sys.modules.get(package), "__file__", None)
    if file is None:
        # It was made in memory, as a notebook's is, or it is part of a library's binary.
        return package == module or _is_users(package)
    return {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts) or _is_users_install(package)


@functools.cache
def _is_users_install(package: str) -> bool:
    """Whether it was installed from a folder or a repository, or was written for zerotrain."""
    for name in importlib.metadata.packages_distributions().get(package, ()):
        distribution = importlib.metadata.distribution(name)
        if any(re.match(r"zerotrain\b", need) for need in distribution.requires or ()):
            return True
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        # conda's packages record the folder in which they were built.
        is_condas = (distribution.read_text("INSTALLER") or "").startswith("conda")
        if origin.keys() & {"dir_info", "vcs_info"} and not is_condas:
            return True
    return False


def _is_trusted(package: str) -> bool:
    return package in os.environ.get(VARIABLE, "").replace(",", " ").split()


def _refusal(named: str, package: str) -> InputError:
    return InputError(
        f"{named} is not your own code, nor a library's model, data set, sampler, optimizer, scheduler, metric or "
        f"hook, so a YAML or JSON config may not call it. Name it in a Python config or with --cfg-options. "
        f"Or, if you trust this config with all of {package}, set {VARIABLE}={package} in the environment."
    )
