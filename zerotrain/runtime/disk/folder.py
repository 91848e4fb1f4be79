"""The folder that `engine.offload_path` names."""

import math
import shutil
import tempfile
from pathlib import Path
from typing import BinaryIO

import psutil

from zerotrain.errors import InputError

_FILE_SYSTEMS_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs", "hugetlbfs")
_DEVICES_IN_MEMORY = ("/dev/zram", "/dev/ram")


def offload_folder(path: str) -> Path:
    """It need not exist yet. One that lies in memory is refused."""
    try:
        folder = Path(path).expanduser().resolve()
    except (RuntimeError, ValueError) as error:
        raise InputError(f"engine.offload_path: {path!r} is no path ({error}).") from None
    above = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    # Of two mounts at one point, the later hides the earlier.
    mount = max(reversed(above), key=lambda mount: len(mount.mountpoint), default=None)
    if mount and (mount.fstype in _FILE_SYSTEMS_IN_MEMORY or mount.device.startswith(_DEVICES_IN_MEMORY)):
        raise InputError(
            f"engine.offload_path: {folder} lies in memory ({mount.fstype} on {mount.mountpoint}), so files there "
            "would save none. Name a folder on a local disk."
        )
    return folder


def nameless_file(folder: Path) -> BinaryIO:
    """No other job can meet it, and the system frees its space when this process ends, even by a kill."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=folder, prefix="zerotrain-", buffering=0)
    except OSError as error:
        raise InputError(
            f"engine.offload_path: no file can be made in {folder} ({error.strerror}). "
            "Name a folder that you can write to."
        ) from None


def free_bytes(folder: Path) -> float:
    """Where `folder` is, or will be. Some file systems report no size at all."""
    usage = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists()))
    return usage.free if usage.total else math.inf
