"""Whether the CUDA toolkit can build a kernel for this torch, and the paths that complete it with pip's packages."""

import importlib.util
import os
import re
import subprocess
from pathlib import Path

import torch


def problem() -> str | None:
    """Why no CUDA kernel can be built, or None."""
    wanted = torch.version.cuda
    if wanted is None:
        # ROCm, whose builders make their own checks.
        return None
    found = re.search(r"release ((\d+)\.\d+)", _ask_nvcc("--version"))
    if not found:
        return "no CUDA toolkit was found"
    # The releases of one major version are compatible. The variable is DeepSpeed's way to try regardless.
    if found[2] != wanted.partition(".")[0] and os.environ.get("DS_SKIP_CUDA_CHECK") != "1":
        return f"the CUDA toolkit is {found[1]} and torch was built for {wanted}"
    return None


def way_out() -> str:
    return f"install the CUDA {torch.version.cuda} toolkit, and set CUDA_HOME to it"


def search_paths(links: Path) -> dict[str, str]:
    """Variables that the compiler and the linker read after their flags, so pip's files only fill gaps.

    torch's headers include those of cuSPARSE and cuBLAS, which a slim toolkit lacks. `links` is a folder to make.
    """
    # nvcc knows where its toolkit is, even if torch found only a script that calls it.
    dry_run = _ask_nvcc("--dryrun", "none.cu")
    flags = " ".join(re.findall(r"^#\$ \w*(?:INCLUDES|LIBRARIES)=(.*)", dry_run, re.MULTILINE))
    headers = re.findall(r'"-I([^"]+)"', flags)
    libraries = re.findall(r'"-L([^"]+)"', flags)
    links.mkdir(exist_ok=True)
    for package in _pip_packages():
        headers.append(str(package / "include"))
        # Wheels hold no links, and -lcudart looks for the name without a version.
        for runtime in package.glob("lib/libcudart.so.*"):
            (links / "libcudart.so").unlink(missing_ok=True)
            (links / "libcudart.so").symlink_to(runtime)
    return {
        "CPLUS_INCLUDE_PATH": _extended("CPLUS_INCLUDE_PATH", headers),
        "LIBRARY_PATH": _extended("LIBRARY_PATH", [*libraries, str(links)]),
    }


def _extended(variable: str, paths: list[str]) -> str:
    return os.pathsep.join(filter(None, [os.environ.get(variable), *paths]))


def _pip_packages() -> list[Path]:
    """From CUDA 13 on they share a folder such as nvidia/cu13. Before, each had its own, such as nvidia/cusparse."""
    spec = importlib.util.find_spec("nvidia")
    if spec is None:
        return []
    roots = spec.submodule_search_locations or []
    packages = [headers.parent for root in roots for headers in sorted(Path(root).glob("*/include"))]
    major = str(torch.version.cuda).partition(".")[0]
    shared = [package for package in packages if package.name == f"cu{major}"]
    return shared or [package for package in packages if not re.fullmatch(r"cu\d+", package.name)]


def _ask_nvcc(*words: str) -> str:
    """What the compiler that torch would use prints, or nothing if there is none."""
    from torch.utils.cpp_extension import CUDA_HOME

    if not CUDA_HOME:
        return ""
    try:
        done = subprocess.run([Path(CUDA_HOME, "bin", "nvcc"), *words], capture_output=True, text=True, check=False)
    except OSError:
        return ""
    return done.stdout + done.stderr
