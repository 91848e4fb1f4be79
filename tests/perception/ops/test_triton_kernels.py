import importlib
import os
import subprocess
import sys

import pytest
import torch

from zerotrain.perception.ops.point_search import ball_query, compiled, dispatch, farthest_point_sample, portable

CPU = torch.device("cpu")


@pytest.fixture
def kernels():
    pytest.importorskip("triton")
    dispatch.checked_triton.cache_clear()
    yield importlib.import_module("zerotrain.perception.ops.point_search.triton_kernels")
    dispatch.checked_triton.cache_clear()


def compare_in_the_interpreter():
    kernels = dispatch.checked_triton(CPU)
    assert kernels is not portable
    for size, channels in [(1, 3), (37, 9), (700, 3)]:
        points = torch.rand(2, channels, size, generator=torch.Generator().manual_seed(size)) * 70
        assert torch.equal(kernels.farthest_point_sample(points, 9), compiled.farthest_point_sample(points, 9))
        for radii in [(0.0, 1.0), (100.0, 400.0), (0.0, 1e5)]:
            query = (points[:, :3].contiguous(), points[:, -3:, :11].contiguous(), *radii, 5)
            assert torch.equal(kernels.ball_query(*query), compiled.ball_query(*query))


def test_the_kernels_match_the_cpu_version_in_the_interpreter(kernels):
    # Triton chooses between compiler and interpreter when it is imported, so this needs a process of its own.
    run = subprocess.run(
        [sys.executable, "-P", __file__], env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("name", ["sample_kernel", "query_kernel"])
def test_the_kernels_compile_for_sm_90_with_no_fused_multiply_add(kernels, name):
    import triton
    from triton.backends.compiler import GPUTarget

    types, constants, options = {
        "sample_kernel": ("*fp32 *fp32 *i64 i32 i32 i32", {"BLOCK": kernels.SAMPLE_BLOCK}, kernels.SAMPLE_OPTIONS),
        "query_kernel": ("*fp32 *fp32 *i64 i32 i32 i32 fp32 fp32", kernels.QUERY_BLOCKS, kernels.QUERY_OPTIONS),
    }[name]
    kernel = getattr(kernels, name)
    signature = dict(zip(kernel.arg_names, types.split() + ["constexpr"] * len(constants), strict=True))
    source = triton.compiler.ASTSource(kernel, signature, constants)
    built = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
    assert built.asm["cubin"].startswith(b"\x7fELF")
    assert ".target sm_90" in built.asm["ptx"]
    assert "fma." not in built.asm["ptx"]


def fail(*_):
    raise RuntimeError("no driver")


@pytest.mark.parametrize(
    ("query", "reason"),
    [(lambda *given: compiled.ball_query(*given).flip(-1), "results differ"), (fail, "RuntimeError: no driver")],
)
def test_the_portable_version_takes_over_with_one_warning(kernels, monkeypatch, caplog, query, reason):
    monkeypatch.setattr(kernels, "farthest_point_sample", compiled.farthest_point_sample)
    monkeypatch.setattr(kernels, "ball_query", query)
    assert [dispatch.checked_triton(CPU) for _ in range(2)] == [portable, portable]
    assert caplog.text.count(reason) == 1


def test_without_triton_the_warning_names_the_extra(kernels, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert dispatch.checked_triton(CPU) is portable
    assert "zerotrain[triton]" in caplog.text


def test_the_check_leaves_the_random_state_alone(kernels):
    before = torch.get_rng_state()
    dispatch.checked_triton(CPU)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "channels", "count"), [(16384, 3, 4096), (4096, 67, 512), (301, 131, 77)])
def test_the_gpu_picks_the_same_points_as_the_cpu(kernels, size, channels, count):
    points = torch.rand(3, size, channels, generator=torch.Generator().manual_seed(0)) * 20
    on_gpu = points.cuda()
    assert dispatch.checked_triton(on_gpu.device) is kernels
    assert torch.equal(farthest_point_sample(on_gpu, count).cpu(), farthest_point_sample(points, count))
    found = [ball_query(each[..., :3], each[:, :count, :3], 1.6, 32, 0.8).cpu() for each in (on_gpu, points)]
    assert torch.equal(*found)


if __name__ == "__main__":
    compare_in_the_interpreter()
