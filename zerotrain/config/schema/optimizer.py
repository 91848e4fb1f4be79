"""The keys of the `optimizer` section."""

from dataclasses import dataclass, field
from typing import Any, Literal

from zerotrain.config.hints import NO_KEY, ClassName, Fraction, NonNegative, Positive, Typed
from zerotrain.errors import InputError


@dataclass(frozen=True)
class ParameterGroup:
    match: list[str]
    lr_scale: NonNegative = 1.0
    weight_decay: NonNegative | None = None
    optimizer: "OptimizerConfig | None" = None

    def __post_init__(self) -> None:
        if self.optimizer and (self.optimizer.groups or self.optimizer.idle or self.optimizer.built):
            raise InputError(
                "The optimizer of one of optimizer.groups is a dict of a type and its arguments. "
                "Set groups and idle on optimizer itself."
            )


@dataclass(frozen=True)
class OptimizerConfig(Typed):
    COMMON = ("type", "groups", "idle")

    type: Literal["adam", "adamw", "sgd"] | ClassName = "adamw"
    lr: NonNegative = 1e-3
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: Positive = 1e-8
    weight_decay: NonNegative | None = None
    amsgrad: bool = False
    momentum: Fraction = 0.0
    nesterov: bool = False
    groups: list[ParameterGroup] = field(default_factory=list)
    idle: Literal["skip", "zero"] | None = None
    state_bits: Literal[32, 8] = field(default=32, kw_only=True)
    # The user's own torch.optim.Optimizer, if that was given in place of the section.
    built: Any = field(default=None, kw_only=True, metadata=NO_KEY)

    def __post_init__(self) -> None:
        if self.type != "sgd" and (self.momentum or self.nesterov):
            raise InputError(f"optimizer.momentum and nesterov belong to sgd. For {self.type}, set optimizer.betas.")
        if self.type == "sgd" and self.amsgrad:
            raise InputError("optimizer.amsgrad belongs to adam and adamw, not sgd.")
        if self.state_bits == 8 and (self.type == "sgd" or self.amsgrad):
            raise InputError('optimizer.state_bits=8 is for type="adam" and "adamw", without amsgrad.')
        if self.nesterov and not self.momentum:
            raise InputError("optimizer.nesterov needs optimizer.momentum above 0.")

    @classmethod
    def of_object(cls, built: Any) -> "OptimizerConfig | None":
        if not hasattr(built, "param_groups"):
            return None
        name = f"{type(built).__module__}:{type(built).__qualname__}"
        return cls(name, arguments=dict(getattr(built, "defaults", {})), built=built)

    @property
    def decay(self) -> float:
        """The weight decay, which defaults as in torch."""
        if self.weight_decay is None:
            return 0.01 if self.type == "adamw" else 0.0
        return self.weight_decay
