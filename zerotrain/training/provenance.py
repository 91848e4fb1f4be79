"""Keeps what it takes to tell later what ran. It never reads the environment's variables."""

import contextlib
import importlib.metadata
import inspect
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from zerotrain.version import __version__

_PACKAGE = Path(__file__).resolve().parent.parent


def versions(backend: str) -> dict[str, str]:
    found = {"zerotrain": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    return found | {backend: found.get(backend) or importlib.metadata.version(backend)}


def record_start(folder: Path, source_folders: Iterable[str], objects: Iterable[Any]) -> None:
    """Write the command line, the git state and copies of the user's source files into `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "command.txt").write_text(shlex.join(sys.argv) + "\n")
    roots = [Path(name).resolve() for name in (*source_folders, ".")]
    _record_git(folder, roots[::-1])
    for name, path in _source_files(roots, objects).items():
        target = folder / "source" / (name.replace(".", "/") + ("/__init__.py" if path.stem == "__init__" else ".py"))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)


def _record_git(folder: Path, places: list[Path]) -> None:
    for place in places:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            for name, words in [("git_commit.txt", ["rev-parse", "HEAD"]), ("git.diff", ["diff", "HEAD"])]:
                done = subprocess.run(["git", *words], cwd=place, capture_output=True, check=True, timeout=30)
                (folder / name).write_bytes(done.stdout)
            return


def _source_files(roots: list[Path], objects: Iterable[Any]) -> dict[str, Path]:
    """The modules that define `objects`, and every other loaded module of the user's own."""
    defining = {type(item).__module__ for item in objects}
    files = {}
    for name, module in list(sys.modules.items()):
        file = inspect.getattr_static(module, "__file__", None)
        if not isinstance(file, str) or not file.endswith(".py") or not Path(file).is_absolute():
            continue
        installed = "site-packages" in file or file.startswith((sys.base_prefix + "/lib", str(_PACKAGE)))
        is_own = not installed and any(Path(file).is_relative_to(root) for root in roots)
        if (is_own or name in defining) and Path(file).is_file():
            files[name] = Path(file)
    return files
