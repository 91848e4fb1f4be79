"""What the gates cannot serve, and the way out of each."""

from typing import Any, NoReturn

from zerotrain.errors import InputError


def inner_backward(name: str, *_gradient: Any) -> NoReturn:
    raise InputError(
        f"{name} is used in a backward pass of the model's own, whose gradients no engine can reduce. "
        "Give torch.utils.checkpoint use_reentrant=False, name the module in engine.recompute in place of a "
        "hand-written checkpoint, and inside forward call torch.autograd.grad in place of backward."
    )


def hidden_reference(name: str) -> NoReturn:
    raise InputError(
        f"The model gives a reference that it kept to {name} to an autograd function or to scripted code, "
        "which cannot gather it. Read it from its module in each forward, or use engine.zero=1."
    )


def replay_outside(unit: str) -> NoReturn:
    raise InputError(
        f"{unit} is recomputed in the backward pass from outside its own unit, when its weights are not "
        "gathered. Name a module around both in engine.units, or set engine.units=[]."
    )


def between_passes(unit: str) -> NoReturn:
    raise InputError(f"{unit} is sharded, so it runs only inside the engine's forward or predict.")


def if_from_torch_func(error: RuntimeError, unit: str) -> None:
    if "functorch" in str(error) or "torch.func" in str(error):
        raise InputError(
            f"{unit} is gathered where torch.func's transforms run. Use torch.autograd.grad there, "
            "or set engine.units=[] or engine.zero=1."
        ) from error
