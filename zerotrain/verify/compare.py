"""Follows an engine's recorded steps with the plain loop, and measures where they differ.

Each step starts from the engine's weights, so that a sampling choice cannot blow rounding up into a mismatch. The
plain optimizer is fed the engine's gradients, since Adam turns the noise of a zero gradient into a full-size step.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

from zerotrain.config.schema import Config
from zerotrain.verify import switches, trace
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
    first_departure: str | None = None
    never_get_a_gradient: list[str] = field(default_factory=list)
    always_frozen: list[str] = field(default_factory=list)

    def note(self, measure: str, difference: float, what: str, allowance: float = 1) -> None:
        setattr(self, measure, max(getattr(self, measure), difference))
        if not difference <= (WEIGHT_TOLERANCE if measure == "weights" else self.tolerance * allowance):
            self.first_departure = self.first_departure or f"{what} differs by {difference:.2g}"


def compare(folder: Path, config: Config, rank_count: int, tolerance: float) -> Comparison:
    start = trace.load_start(folder)
    # Sums, and so discrete choices, depend on the number of threads.
    torch.set_num_threads(start.threads)
    loop, found = PlainLoop(config, rank_count, start.masks), Comparison(tolerance)
    for name, mask in start.masks.items():
        loop.parameters[name].data *= mask.to(loop.parameters[name].device)
    _compare_weights(loop, start.weights, found, "before training")
    allowance = _KINK_ALLOWANCE if loop.norms.layers else 1
    used, trained, weights = set[str](), set[str](), start.weights
    for step in range(len(list(folder.glob("[0-9]*.pt")))):
        engine, when = trace.load_step(folder, step), f"at step {step + 1}"
        loop.model.load_state_dict(engine.weights_after_hooks or weights, strict=False)
        switches.apply(loop.model, engine.switched)
        loss, norm = loop.backward(step), loop.norm()
        used |= loop.gradients().keys()
        trained |= {name for name, parameter in loop.parameters.items() if parameter.requires_grad}
        for name, difference in _gradient_differences(loop, engine.gradients, norm):
            found.note("gradients", difference, f"{when}, the gradient of {name}", allowance)
        found.note("loss", abs(engine.loss - loss) / max(abs(loss), 1e-6), f"{when}, the loss")
        found.note("grad_norm", abs(engine.grad_norm - norm) / max(norm, 1e-30), f"{when}, the gradient norm")
        loop.update(engine)
        _compare_weights(loop, engine.weights, found, when)
        weights = engine.weights
    found.never_get_a_gradient = [name for name in loop.parameters if name in trained - used]
    found.always_frozen = [name for name in loop.parameters if name not in trained]
    return found


def _gradient_differences(loop: PlainLoop, gradients: trace.Tensors, norm: float) -> Iterator[tuple[str, float]]:
    """A gradient that one side lacks counts as zero."""
    own, none = loop.gradients(), torch.zeros(())
    for name in loop.parameters:
        plain = own.get(name, none).cpu()
        scale = max(float(plain.norm()), _GRADIENT_FLOOR * norm, 1e-30)
        yield name, float((gradients.get(name, none) - plain).norm()) / scale


def _compare_weights(loop: PlainLoop, weights: trace.Tensors, found: Comparison, when: str) -> None:
    for name, parameter in loop.model.named_parameters():
        if parameter.numel():
            plain = parameter.detach().cpu().float()
            found.note(
                "weights", float(((weights[name] - plain) / plain.abs().clamp(min=1)).abs().max()), f"{when}, {name}"
            )
