"""Names the hardware that a figure was measured on."""

import os
import platform
import re
from pathlib import Path

from zerotrain.runtime import devices


def describe_machine() -> str:
    name = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    gpus = devices.count()
    device = f"{gpus} x {devices.name()}" if gpus else "no GPU"
    return f"{len(os.sched_getaffinity(0))} cores of {name[1] if name else platform.machine()}, {device}"
