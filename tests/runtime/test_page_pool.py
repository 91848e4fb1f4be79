"""The page pool, in a process of its own: it replaces torch's allocator for good."""

import json
import random
import resource
import sys

import pytest
import torch

from tests.launch import run
from zerotrain.runtime.allocator import host_memory, page_pool
from zerotrain.runtime.kernels.toolchain import compiler

MIB = 2**20


def faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def churn():
    """Make and free tensors of many sizes, and report on their contents and on this process's memory."""
    torch.set_num_threads(1)
    torch.full((MIB,), 1, dtype=torch.uint8).eq(1).all()
    page_pool.use(True)
    idle, choose = host_memory.resident_bytes(), random.Random(0)
    live, most, damaged = {}, 0, 0
    for i in range(600):
        if len(live) > choose.randrange(16):
            value = choose.choice(list(live))
            damaged += [int(end) for end in live.pop(value).aminmax()] != [value % 251] * 2
        else:
            live[i] = torch.full((choose.randrange(1, 16 * MIB),), i % 251, dtype=torch.uint8)
            most = max(most, sum(map(len, live.values())))
    live.clear()
    before = faults()
    for _ in range(50):
        torch.ones(8 * MIB, dtype=torch.uint8)
    report = dict(damaged=damaged, most=most, peak=host_memory.peak_resident_bytes() - idle, faults=faults() - before)
    page_pool.use(False)
    return report | dict(left=host_memory.resident_bytes() - idle)


def report(**env):
    return json.loads(run(sys.executable, "-m", "tests.runtime.test_page_pool", env=env).stdout)


@pytest.mark.skipif(compiler() is None, reason="needs a C++ compiler")
def test_pages_are_reused_and_the_peak_does_not_rise():
    found = report()
    assert found["damaged"] == 0
    assert found["peak"] == pytest.approx(found["most"], abs=10 * MIB)
    # Fresh memory takes at least 200 faults, even in huge pages.
    assert found["faults"] < 50
    assert found["left"] < 10 * MIB


@pytest.mark.skipif(compiler() is None, reason="needs a C++ compiler")
def test_a_built_pool_loads_without_a_compiler():
    report()
    assert report(CXX="no-such-compiler")["faults"] < 50


def test_without_a_compiler_torch_keeps_its_own_allocator(tmp_path):
    assert report(CXX="no-such-compiler", ZEROTRAIN_CACHE=str(tmp_path))["damaged"] == 0
    assert not list(tmp_path.rglob("*.so"))


if __name__ == "__main__":
    print(json.dumps(churn()))
