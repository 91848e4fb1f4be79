"""Names the hardware that a figure was measured on."""

import os
import platform
import re
from pathlib import Path

import torch


def describe_machine() -> str:
    """Call it only after the last rank has ended, as it opens the GPU."""
    name = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    gpus = torch.cuda.device_count()
    device = f"{gpus} x {torch.cuda.get_device_name()}" if gpus else "no GPU"
    return f"{len(os.sched_getaffinity(0))} cores of {name[1] if name else platform.machine()}, {device}"
