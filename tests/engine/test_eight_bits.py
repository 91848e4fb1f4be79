"""The 8-bit code, its kernels, and runs that change between 8 and 32 bits."""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from zerotrain.config.read.resolving import check_config, override, to_json
from zerotrain.engine.optim.eight_bit import kernels, portable
from zerotrain.engine.optim.eight_bit.portable import STEP_STRIDE, Codes, Numbers
from zerotrain.errors import InputError

CPU = torch.device("cpu")


def moments(weight, start=0):
    return [Codes.zeros(weight, start, dtype) for dtype in (torch.int8, torch.uint8)]


def adam(update, weight, gradients, start=0, lr=0.01, betas=(0.9, 0.999)):
    weight, (beta1, beta2), state = weight.clone(), betas, moments(weight, start)
    for step, gradient in enumerate(gradients, 1):
        sizes = lr / (1 - beta1**step), (1 - beta2**step) ** -0.5, 1e-8
        numbers = Numbers(1, 0, 1, beta1, 1 - beta1, beta2, 1 - beta2, *sizes)
        update(weight, gradient, *state, numbers, (start * portable.WEIGHT_STRIDE + step * STEP_STRIDE) % 2**32)
    return weight, *(codes.read() for codes in state)


@given(st.integers(1, 300), st.integers(0, 200), st.integers(-12, 6))
def test_a_value_is_within_half_a_code_and_coding_it_again_changes_nothing(length, start, power):
    values = torch.randn(length, generator=torch.Generator().manual_seed(length)) * 10.0**power
    for codes, wanted, largest in zip(moments(values, start), (values, values.abs()), (127, 255), strict=True):
        codes.write(wanted)
        first = codes.read()
        assert (first - wanted).abs().max() <= wanted.abs().max() / largest
        codes.write(first)
        assert torch.equal(codes.read(), first)


@pytest.mark.parametrize(("length", "start"), [(1, 63), (64, 0), (700, 37), (40_000, 5)])
def test_the_compiled_kernel_follows_the_portable_update_in_any_chunks(length, start, monkeypatch):
    monkeypatch.setattr(portable, "_CPU_CHUNK", 256)
    weight, *gradients = torch.randn(5, length, generator=torch.Generator().manual_seed(0))
    for ours, theirs in zip(
        *(adam(u, weight, gradients, start) for u in (kernels.fast_update(CPU), portable.update)), strict=True
    ):
        assert torch.isclose(ours, theirs, 1e-4, 1e-7).float().mean() > 0.995


def test_a_cut_between_blocks_changes_nothing():
    weight, *gradients = torch.randn(9, 300, generator=torch.Generator().manual_seed(0))
    update = kernels.fast_update(CPU)
    parts = [adam(update, weight[a:b], [g[a:b] for g in gradients], a)[0] for a, b in [(0, 128), (128, 300)]]
    assert torch.equal(torch.cat(parts), adam(update, weight, gradients)[0])


def test_slow_moments_follow_torchs_over_many_steps():
    """Gradients of very different sizes share each block, and every other one stops after 100 steps."""
    torch.manual_seed(0)
    gradients = (torch.randn(1500, 256) + 0.3) * torch.logspace(-2, 0, 256)[torch.randperm(256)]
    gradients[100:, ::2] = 0
    plain = torch.zeros(256, requires_grad=True)
    optimizer = torch.optim.Adam([plain], lr=0.01)
    for plain.grad in gradients:
        optimizer.step()
    weight, first, root = adam(kernels.fast_update(CPU), torch.zeros(256), gradients)
    assert (root / optimizer.state[plain]["exp_avg_sq"].sqrt()).median() == pytest.approx(1, abs=0.02)
    assert (weight - plain).norm() < 0.05 * plain.norm()
    assert not first[::2].any(), "a first moment that stuck would move its weight for ever"


def test_the_triton_kernel_agrees_in_the_interpreter_and_compiles_for_sm_90():
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from zerotrain.engine.optim.eight_bit.triton_kernel import CONSTANTS, update_kernel

    # Triton chooses between compiler and interpreter when it is imported, so this needs a process of its own.
    check = f"import torch, {kernels.__name__} as k; assert k.agrees(k.from_triton(), torch.device('cpu'))"
    subprocess.run([sys.executable, "-c", check], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
    types = ["*fp32", "*fp32", "*i8", "*u8", "*fp32", "*fp32", *["i32"] * 3, *["fp32"] * 10, *["constexpr"] * 3]
    source = triton.compiler.ASTSource(update_kernel, dict(zip(update_kernel.arg_names, types, strict=True)), CONSTANTS)
    assert ".target sm_90" in triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ptx"]


@pytest.mark.gpu
def test_the_triton_kernel_is_taken_on_a_gpu():
    pytest.importorskip("triton")
    assert kernels.fast_update(torch.device("cuda", 0)) is kernels.from_triton()


def test_a_wrong_kernel_is_not_taken():
    assert not kernels.agrees(lambda *given: portable.update(*given[:-1], 0), CPU)


def test_a_run_goes_from_32_bits_to_8_and_back_on_other_ranks(project):
    project.configure({"train.steps": 6})
    project.train(into="plain")
    project.train("--steps", 2)
    project.train(
        "--resume",
        "--steps",
        4,
        "--nproc",
        2,
        "--zero",
        3,
        "--cfg-options",
        "optimizer.state_bits=8",
        "checkpoint.background=True",
        "checkpoint.every_steps=1",
    )
    assert project.info()["optimizer"].endswith("EightBitAdam")
    project.train("--resume")
    differences = [(ours - project.weights("plain")[name]).abs().max() for name, ours in project.weights().items()]
    assert 0 < max(differences) < 2e-3


LEAST = dict(model=dict(type="gpt"), data=dict(train=dict(type="text"), batch_size=1), train=dict(steps=1))


@pytest.mark.parametrize("optimizer", [dict(type="sgd"), dict(amsgrad=True)])
def test_other_optimizers_are_refused(optimizer):
    with pytest.raises(InputError, match=r"state_bits=8 is for"):
        check_config(LEAST | dict(optimizer=optimizer | dict(state_bits=8)))


@pytest.mark.parametrize("kind", ["sgd", "torch.optim:NAdam"])
def test_a_stored_config_can_still_change_its_optimizer(kind):
    stored = to_json(check_config(LEAST | dict(optimizer=dict(state_bits=8))))
    changed = check_config(override(stored, {"optimizer.type": kind})).optimizer
    assert changed.state_bits == 32 and "state_bits" not in changed.arguments
