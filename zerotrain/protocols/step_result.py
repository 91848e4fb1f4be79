"""What a step reports."""

from dataclasses import dataclass, field

from zerotrain.errors import InputError


class StepUndone(InputError):
    """All ranks refuse a step together, and leave the training state as that step found it."""


@dataclass(frozen=True)
class StepResult:
    """What `Engine.step` returns, and a hook's `after_step` gets. It is the same on every rank.

    Attributes:
        applied: False if the step was skipped, as something was not finite.
        loss: The loss over all ranks and micro-batches.
        grad_norm: The norm of all gradients, before clipping.
        overflow: Whether only the fp16 loss scale caused the skip.
        nonfinite_parameters: After a skip, the parameters whose gradients were not finite.
        nonfinite_buffers: After a skip, the buffers that were not finite.

    Example:
        if not result.applied:
            print("Skipped, because of", result.nonfinite_parameters)
    """

    applied: bool
    loss: float
    grad_norm: float
    overflow: bool = False
    nonfinite_parameters: list[str] = field(default_factory=list)
    nonfinite_buffers: list[str] = field(default_factory=list)
