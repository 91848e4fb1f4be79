"""What a step reports."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class StepResult:
    """The same on every rank. `overflow` is a skip that only the fp16 loss scale caused."""

    applied: bool
    loss: float
    grad_norm: float
    overflow: bool = False
    nonfinite_parameters: list[str] = field(default_factory=list)
    nonfinite_buffers: list[str] = field(default_factory=list)
