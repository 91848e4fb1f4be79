"""The C++ compiler that builds the page pool and the engines' kernels."""

import os
import shutil


def compiler() -> str | None:
    return shutil.which(os.environ.get("CXX", "c++"))
