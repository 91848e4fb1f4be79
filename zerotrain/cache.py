"""Where built kernels and data indexes are kept between runs."""

import os
from pathlib import Path


def cache_dir(name: str) -> Path:
    """The folder for one kind of cached file, under $ZEROTRAIN_CACHE or else the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "zerotrain"
    folder = Path(os.environ.get("ZEROTRAIN_CACHE") or default) / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder
