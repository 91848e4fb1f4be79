import re
import sys

from tests.launch import REPO, run

SWITCHES = """
import torch
from zerotrain.runtime.devices import set_arithmetic

def state(*asked):
    return *set_arithmetic(*asked).values(), torch.backends.cudnn.allow_tf32

assert state(None, None) == (False, False, False)
torch.set_float32_matmul_precision("high")
torch.backends.cudnn.benchmark = True
assert state(None, None) == (True, True, True)
assert state(False, False) == (False, False, False) and not torch.backends.cuda.matmul.allow_tf32
if hasattr(torch.backends, "fp32_precision"):
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    assert state(None, None) == (True, False, True)
"""


def test_the_config_decides_the_switches_and_else_the_program():
    run(sys.executable, "-c", SWITCHES)


def test_the_device_is_decided_in_one_place():
    sources = (REPO / "zerotrain").rglob("*.py")
    asking = [path.name for path in sources if re.search(r"cuda\.(is_available|device_count)", path.read_text())]
    assert asking == ["devices.py"]
