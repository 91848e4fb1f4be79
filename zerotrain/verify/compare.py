"""Follows an engine's recorded steps with the plain loop, and measures where they differ.

Each step starts from the engine's weights, so that a sampling choice cannot blow rounding up into a mismatch. The
plain optimizer is fed the engine's gradients, since Adam turns the noise of a zero gradient into a full-size step.
The plain loop never evaluates, so any trace that the engine's evaluation leaves is a difference.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from zerotrain.config.schema import Config
from zerotrain.protocols.step_result import StepResult
from zerotrain.utils.patterns import uncompiled
from zerotrain.verify import trace
from zerotrain.verify.plain import PlainLoop

WEIGHT_TOLERANCE = 1e-5
# A gradient this far below the whole norm is compared as if it were that large: it may be rounding alone.
_GRADIENT_FLOOR = 1e-2
# Synchronised BatchNorm rounds unlike torch's, so a value that is next to a ReLU's kink may land on its other side.
# That leaves the loss and the whole norm alone, and moves one parameter's gradient by about a thousandth.
_KINK_ALLOWANCE = 10


@dataclass
class Comparison:
    """Largest differences. Those of the loss and the gradients are relative."""

    tolerance: float
    loss: float = 0.0
    grad_norm: float = 0.0
    gradients: float = 0.0
    weights: float = 0.0
    buffers: float = 0.0
    first_departure: str | None = None
    never_get_a_gradient: list[str] = field(default_factory=list)
    always_frozen: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    def note(self, measure: str, difference: float, what: str, allowance: float = 1) -> None:
        if math.isfinite(difference):
            setattr(self, measure, max(getattr(self, measure), difference))
        limit = WEIGHT_TOLERANCE if measure == "weights" else self.tolerance * allowance
        # Written so that NaN counts as too large.
        if not difference <= limit:
            how = f"by {difference:.2g}" if math.isfinite(difference) else "in kind"
            self.first_departure = self.first_departure or f"{what} differs {how}"


def compare(folder: Path, config: Config, rank_count: int, tolerance: float) -> Comparison:
    # torch 2.5 cannot switch the user's own compiling off.
    set_stance = getattr(torch.compiler, "set_stance", contextlib.nullcontext)
    with set_stance("force_eager"), contextlib.ExitStack() as cleanup:
        return _follow(folder, config, rank_count, tolerance, cleanup)


def first_other_bits(in_files: Path, in_memory: Path) -> str | None:
    """Where two records of the same steps first differ at all."""
    for step in range(trace.count_steps(in_files)):
        ours = trace.load_step(in_files, step)
        theirs = trace.load_step(in_memory, step)
        for name, value in ours.state.items():
            if _difference(value, theirs.state[name]):
                return f"at step {step + 1}, {name} differs from the same run in memory"
    return None


def _follow(
    folder: Path, config: Config, rank_count: int, tolerance: float, cleanup: contextlib.ExitStack
) -> Comparison:
    start = trace.load_start(folder)
    # Sums, and so discrete choices, depend on the number of threads.
    torch.set_num_threads(start.threads)
    loop = PlainLoop(config, rank_count, start, folder / "run", cleanup)
    found = Comparison(tolerance)
    _compare_state(loop, start.state, found, "before training")
    remarks = [*start.remarks, *loop.call_hooks("before_train", 0)]
    allowance = _KINK_ALLOWANCE if loop.norms.layers else 1
    used: set[str] = set()
    trained: set[str] = set()
    for step in range(trace.count_steps(folder)):
        engine = trace.load_step(folder, step)
        when = f"at step {step + 1}"
        loss, gradients, totals = loop.backward(step, engine.totals)
        used |= gradients.keys()
        trained |= {name for name, parameter in loop.parameters.items() if parameter.requires_grad}
        for name, difference in _gradient_differences(loop, gradients, engine.gradients):
            found.note("gradients", difference, f"{when}, the gradient of {name}", allowance)
        for key, count in totals.items():
            found.note("loss", abs(engine.totals.get(key, 0) - count) / max(count, 1), f"{when}, a count of {key[0]}")
        norm = loop.update(gradients, engine)
        found.note("loss", abs(engine.loss - loss) / max(abs(loss), 1e-6), f"{when}, the loss")
        found.note("grad_norm", abs(engine.grad_norm - norm) / max(norm, 1e-30), f"{when}, the gradient norm")
        remarks += loop.call_hooks("after_step", step + 1, StepResult(True, engine.loss, engine.grad_norm))
        _compare_state(loop, engine.state, found, when)
        loop.take_weights(engine.state)
    found.never_get_a_gradient = [name for name in loop.parameters if name in trained - used]
    found.always_frozen = [name for name in loop.parameters if name not in trained]
    found.remarks = list(dict.fromkeys(remarks))
    return found


def _gradient_differences(loop: PlainLoop, own: trace.Tensors, theirs: trace.Tensors) -> Iterator[tuple[str, float]]:
    """A gradient that one side lacks counts as zero."""
    norm = math.hypot(*(float(gradient.norm()) for gradient in own.values()))
    none = torch.zeros(())
    for name in loop.parameters:
        plain = own.get(name, none).cpu()
        scale = max(float(plain.norm()), _GRADIENT_FLOOR * norm, 1e-30)
        yield name, float((theirs.get(name, none) - plain).norm()) / scale


def _compare_state(loop: PlainLoop, state: dict[str, Any], found: Comparison, when: str) -> None:
    first = loop.replicas[0]
    own = first.state_dict()
    weights = {uncompiled(name) for name, _ in first.model.named_parameters(remove_duplicate=False)}
    for name in {**own, **state}:
        difference = _difference(own[name], state[name]) if name in own and name in state else math.inf
        found.note("weights" if name in weights else "buffers", difference, f"{when}, {name}")


def _difference(plain: Any, engines: Any) -> float:
    """The largest, and relative where the values are above 1."""
    if not (isinstance(plain, torch.Tensor) and isinstance(engines, torch.Tensor)):
        return 0.0 if repr(plain) == repr(engines) else math.inf
    if (plain.shape, plain.dtype) != (engines.shape, engines.dtype):
        return math.inf
    plain = plain.cpu().contiguous()
    # This also serves for types that torch cannot compute with.
    if torch.equal(_as_bytes(plain), _as_bytes(engines)):
        return 0.0
    wide = torch.cdouble if plain.is_complex() else torch.double
    plain = plain.to(wide)
    engines = engines.to(wide)
    differences = (engines - plain).abs() / plain.abs().clamp(min=1)
    same = (plain == engines) | (plain.isnan() & engines.isnan())
    return float(differences.masked_fill(same, 0).max())


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8)
