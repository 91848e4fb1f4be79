"""The C++ compiler that builds the page pool and the optimizers' kernels."""

import os
import re
import shutil
from pathlib import Path

NO_COMPILER = "no C++ compiler was found (install g++, or name one in CXX)"


def compiler() -> str | None:
    return shutil.which(os.environ.get("CXX", "c++"))


def processor_flags() -> str | None:
    """Kernels are built for this very CPU, and a cluster's hosts may share the cache."""
    flags = re.search(r"^(?:flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return flags[0] if flags else None
