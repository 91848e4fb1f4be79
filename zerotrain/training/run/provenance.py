"""Keeps what it takes to tell later what ran. People share run folders, so secrets stay out."""

import importlib.metadata
import itertools
import os
import platform
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable
from fnmatch import fnmatchcase
from inspect import getattr_static
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import torch

from zerotrain.config.references import hide
from zerotrain.secrets.redaction import redact_command
from zerotrain.utils.libraries import is_library
from zerotrain.version import __version__

T = TypeVar("T")

_FILE_LIMIT = 2**20
_TOTAL_LIMIT = 10 * 2**20
_TOO_LARGE = "over the limit of 1 MiB for a file or 10 MiB in all"
_PRIVATE = (
    ".env", ".env.*", ".env-*", ".env_*", "*.env", ".envrc", "*secret*", "*credential*", "local_settings.py",
    "*.pem", "*.key", "*.p12", "*.pfx", "id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*", ".ssh", ".aws",
    ".netrc", ".npmrc", ".pypirc", ".pgpass", ".htpasswd", "kaggle.json", "token", "token.txt", "*.token",
)  # fmt: skip
# The user's git settings must not run a program that decrypts a file, nor change the diff's form.
_DIFF = (
    "diff", "HEAD", "--no-ext-diff", "--no-textconv", "--no-color", "--no-renames", "--submodule=short",
    "--src-prefix=a/", "--dst-prefix=b/",
)  # fmt: skip
_OLD_LINE = re.compile(rb"(?m)^[- ].*")
_CODE = (".py", ".pyi", ".pyx", ".c", ".cc", ".cpp", ".h", ".cu", ".cuh", ".js", ".ts", ".rs")
_GIT_ERRORS = (OSError, subprocess.SubprocessError)


def versions(backend: str) -> dict[str, str]:
    found = {"zerotrain": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    if backend not in found:
        found[backend] = importlib.metadata.version(backend)
    return found


def record_start(folder: Path, source_folders: Iterable[str], objects: Iterable[Any]) -> None:
    """Write the command line, the git state and copies of the user's source files into `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    words = redact_command([hide(word) for word in sys.argv])
    _write(folder / "command.txt", os.fsencode(shlex.join(words) + "\n"))
    roots = [Path(name).resolve() for name in (*source_folders, ".")]
    left_out = _record_git(folder, roots[::-1])
    left_out += _record_sources(folder, _source_files(roots, objects))
    if left_out:
        _write(folder / "left_out.txt", os.fsencode("".join(f"{line}\n" for line in left_out)))


def _record_git(folder: Path, places: list[Path]) -> list[str]:
    for place in places:
        try:
            commit, top = _git(place, "rev-parse", "HEAD", "--show-toplevel").splitlines()
        except _GIT_ERRORS:
            continue
        _write(folder / "git_commit.txt", commit + b"\n")
        try:
            diff, left_out = _diff(Path(os.fsdecode(top)))
        except _GIT_ERRORS as error:
            return [f"git.diff: git failed with {type(error).__name__}"]
        left_out += _record_diff(folder, diff)
        return [f"git.diff: {line}" for line in left_out]
    return []


def _record_diff(folder: Path, parts: list[bytes]) -> list[str]:
    """A mask in a line that the commit has would keep the whole diff from applying, so such a file stands apart."""
    applying = []
    apart = {}
    for part in parts:
        name = _name_in(part)
        masked = _without_secrets(part, is_code=name.endswith(_CODE))
        if _OLD_LINE.findall(masked) == _OLD_LINE.findall(part):
            applying.append(masked)
        else:
            apart[name] = masked
    (folder / "git.diff").write_bytes(b"".join(applying))
    if apart:
        (folder / "masked.diff").write_bytes(b"".join(apart.values()))
    return [f"{name}: it is in masked.diff, since committed lines of it hold a secret" for name in apart]


def _diff(top: Path) -> tuple[list[bytes], list[str]]:
    """The changes of each file, and what was left out."""
    changed = _names(_git(top, *_DIFF, "--name-only", "-z"))
    private = _private(top, changed)
    excluded = [f":(exclude,literal){name}" for name in private]
    # Git calls a file over the threshold binary, and so names it without reading it.
    diff = _git(top, "-c", f"core.bigFileThreshold={_FILE_LIMIT}", *_DIFF, "--", ".", *excluded)
    parts = [part for part in re.split(rb"(?m)^(?=diff --git )", diff) if part]
    # A binary file's stub would stop `git apply`.
    texts = {i: len(part) for i, part in enumerate(parts) if b"\nBinary files " not in part}
    kept = _within_limit(texts)
    left_out = [f"{name}: {reason}" for name, reason in private.items()]
    for i in sorted(set(range(len(parts))) - kept):
        reason = _TOO_LARGE if i in texts else f"binary, or {_TOO_LARGE}"
        left_out.append(f"{_name_in(parts[i])}: {reason}")
    return [parts[i] for i in sorted(kept)], left_out


def _name_in(part: bytes) -> str:
    """Git puts a name with odd characters in quotes."""
    return re.split(' "?b/', os.fsdecode(part.splitlines()[0]))[-1].removesuffix('"')


def _record_sources(folder: Path, files: dict[str, Path]) -> list[str]:
    reasons: dict[Path, str] = {}
    real = {name: path.resolve() for name, path in files.items()}
    for parent in {path.parent for path in real.values()}:
        names = [path.name for path in real.values() if path.parent == parent]
        reasons |= {parent / name: reason for name, reason in _private(parent, names).items()}
    kept = _within_limit({name: path.stat().st_size for name, path in real.items() if path not in reasons})
    for name in kept:
        ending = "/__init__.py" if files[name].stem == "__init__" else ".py"
        target = folder / "source" / (name.replace(".", "/") + ending)
        target.parent.mkdir(parents=True, exist_ok=True)
        _write(target, real[name].read_bytes())
    return [f"source: {name}: {reasons.get(path, _TOO_LARGE)}" for name, path in real.items() if name not in kept]


def _private(folder: Path, names: list[str]) -> dict[str, str]:
    """Those of the files under `folder` that must not be shared, each with the reason."""
    reasons = {name: "its name suggests secrets" for name in names if _suggests_secrets(name)}
    if not names or not any((parent / ".git").exists() for parent in (folder, *folder.parents)):
        return reasons
    # With --no-index, a file counts as ignored even if it is tracked. Status 1 says that none is.
    listed = b"".join(os.fsencode(f"./{name}\0") for name in names)
    try:
        ignored = _names(_git(folder, "check-ignore", "--no-index", "--stdin", "-z", stdin=listed, fine=(0, 1)))
    except _GIT_ERRORS:
        return dict.fromkeys(names, "git could not say whether it is ignored") | reasons
    return {name.removeprefix("./"): "git ignores it" for name in ignored} | reasons


def _suggests_secrets(name: str) -> bool:
    return any(fnmatchcase(part.lower(), pattern) for part in Path(name).parts for pattern in _PRIVATE)


def _within_limit(sizes: dict[T, int]) -> set[T]:
    """The smallest come first, so that one large file does not push out many small ones."""
    names = sorted((name for name in sizes if sizes[name] <= _FILE_LIMIT), key=sizes.__getitem__)
    totals = itertools.accumulate(sizes[name] for name in names)
    return {name for name, total in zip(names, totals, strict=True) if total <= _TOTAL_LIMIT}


def _git(place: Path, *words: str, stdin: bytes = b"", fine: tuple[int, ...] = (0,)) -> bytes:
    done = subprocess.run(["git", *words], cwd=place, input=stdin, capture_output=True, check=False, timeout=30)
    if done.returncode not in fine:
        done.check_returncode()
    return done.stdout


def _names(output: bytes) -> list[str]:
    return [os.fsdecode(name) for name in output.split(b"\0") if name]


def _write(path: Path, content: bytes) -> None:
    path.write_bytes(_without_secrets(content))


def _without_secrets(content: bytes, is_code: bool = True) -> bytes:
    return os.fsencode(hide(os.fsdecode(content), is_code=is_code))


def _source_files(roots: list[Path], objects: Iterable[Any]) -> dict[str, Path]:
    """The modules that define `objects`, and every other loaded module of the user's own."""
    defining = {type(item).__module__ for item in objects}
    files = {}
    for name, module in list(sys.modules.items()):
        # A lazy module would import itself if it were asked, and the careful way is slow for thousands.
        file = vars(module).get("__file__") if type(module) is ModuleType else getattr_static(module, "__file__", None)
        if not isinstance(file, str) or not file.endswith(".py"):
            continue
        is_own = not is_library(file) and any(Path(file).is_relative_to(root) for root in roots)
        if (is_own or name in defining) and Path(file).is_absolute() and Path(file).is_file():
            files[name] = Path(file)
    return files
