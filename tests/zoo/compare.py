"""Tells how a run departs from the oracle's."""

import math

import torch

from tests.zoo.plain import SGD

# An error may be this share of how far the tensor moved, plus rounding: this share of the tensor itself.
_OF_MOVEMENT, _ROUNDING = 1e-3, 4 * torch.finfo(torch.float32).eps
_OF_LOSS, _OF_OUTPUT = 1e-5, 1e-4


def _size(tensor):
    """Masks and running extremes hold infinities on purpose."""
    return float(tensor.double().nan_to_num(math.nan, 0, 0).norm())


def _distance(one, other):
    return float(torch.where(one == other, 0, one.double() - other.double()).norm())


def _allowance(name, expected):
    first, last = expected.first.get(name), expected.last[name]
    if not last.is_floating_point():
        return 0.0
    has_past = first is not None and first.shape == last.shape
    moved = _size(torch.where(last == first, 0, last - first) if has_past else last)
    return _OF_MOVEMENT * moved + _ROUNDING * _size(last)


def _departure(name, found, expected, allowance):
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        yield f"{name} is {found.dtype} {list(found.shape)}, not {expected.dtype} {list(expected.shape)}"
    elif not (error := _distance(found, expected)) <= allowance:
        yield f"{name} is off by {error:.2g}, and may be by {allowance:.2g}"


def differences(found, expected):
    """One line for each, in the order in which they arose."""
    for step, (loss, plain_loss) in enumerate(zip(found.losses, expected.losses, strict=True)):
        if not math.isclose(loss, plain_loss, rel_tol=_OF_LOSS):
            yield f"the loss of step {step + 1} is {loss}, not {plain_loss}"
        output, plain = found.outputs[step], expected.outputs[step]
        yield from _departure(f"the output after step {step + 1}", output, plain, _OF_OUTPUT * _size(plain))
    for name in sorted(found.last.keys() ^ expected.last.keys()):
        yield f"{name} is in only one of the two models"
    for name in filter(found.last.__contains__, expected.last):
        yield from _departure(name, found.last[name], expected.last[name], _allowance(name, expected))


def share_moved(expected):
    """The share of parameters that their gradient moved well beyond the allowance. Weight decay moves them all."""
    moved = [SGD["lr"] * pull > 10 * _allowance(name, expected) for name, pull in expected.pulls.items()]
    return sum(moved) / len(moved)
