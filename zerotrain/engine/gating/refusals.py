"""What the gates cannot serve, and the way out of each."""

import traceback
from typing import Any, NoReturn

from zerotrain.errors import InputError


def other_backward(name: str, is_in_the_model: bool) -> NoReturn:
    """A backward pass that the engine has not begun has reached `name`."""
    if is_in_the_model:
        inner_backward(name)
    # The caller stands just above the outermost of torch's functions of that name.
    stack = traceback.extract_stack()
    calls = [i for i, frame in enumerate(stack) if frame.name == "backward" and "/torch/" in frame.filename]
    where = "The loop runs a backward pass of its own."
    if calls:
        caller = stack[calls[0] - 1]
        where = f"{caller.filename}, line {caller.lineno}, runs a backward pass of its own: {caller.line}"
    raise InputError(f"{where}\nThe engine must reduce the gradient of {name}, so write engine.backward(loss) there.")


def earlier_pass(name: str) -> NoReturn:
    raise InputError(
        f"The loss depends on a use of {name} from before the last engine.backward, step or save, and the engine has "
        "let go of that pass. Add the losses up and call engine.backward once, call the model again, or detach what "
        "is kept from the earlier call."
    )


def other_engine() -> NoReturn:
    raise InputError(
        "The loss depends on another wrapped model, and a backward pass trains one. Detach that model's results, or "
        "wrap the two together, as in torch.nn.ModuleList([first, second])."
    )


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
    raise InputError(f"{unit} is sharded, so it runs only inside a call of the model, or in engine.infer.")


def if_from_torch_func(error: RuntimeError, unit: str) -> None:
    if "functorch" in str(error) or "torch.func" in str(error):
        raise InputError(
            f"{unit} is gathered where torch.func's transforms run. Use torch.autograd.grad there, "
            "or set engine.units=[] or engine.zero=1."
        ) from error
