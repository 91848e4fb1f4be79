"""Tells the user's own code from Python's, the installed libraries' and zerotrain's."""

import os
import re
import sysconfig
from pathlib import Path

_FOLDERS = ("<frozen", sysconfig.get_path("stdlib") + os.sep, str(Path(__file__).parents[1]) + os.sep)
_INSTALLED = re.compile("/(site|dist)-packages/")


def is_library(file: str) -> bool:
    return file.startswith(_FOLDERS) or bool(_INSTALLED.search(file))
