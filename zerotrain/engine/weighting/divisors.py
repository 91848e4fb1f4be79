"""Reads from autograd's graph what a loss was divided by."""

import math
from collections.abc import Container, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch

from zerotrain.torch_internals import output_shape, saved_by

_MEAN = 1
_SUM = 2
# They add, move or retype single numbers.
LINEAR = {"Add", "Sub", "Rsub", "Neg", "ToCopy", "Clone", "View", "Squeeze", "Unsqueeze", "Alias"}
_OVER_ELEMENTS = {"MseLoss", "SmoothL1Loss", "HuberLoss", "SoftMarginLoss", "BinaryCrossEntropy"}
_OVER_ELEMENTS |= {"BinaryCrossEntropyWithLogits"}
_OVER_LABELS = {"NllLoss", "NllLoss2D"}
_OVER_ROWS = {"MultiMarginLoss", "MultilabelMarginLoss"}
_NONLINEAR = {"Sqrt": "result", "Exp": "result", "Log": "self", "Log1P": "self", "Log10": "self", "Pow": "self"}


class Finding(NamedTuple):
    """What one node says of the loss.

    A "mean" is one of torch's own, over `value` things. A "divisor" is one of the model's. An "operand" is a
    reduction that went through a function that is not linear. A "sum" is a loss function's unscaled sum,
    and the rest is "opaque".
    """

    kind: Literal["mean", "divisor", "operand", "sum", "opaque"]
    operation: str
    value: torch.Tensor | float = 0.0
    # Whether a divisor stands above it.
    is_divided: bool = False


def read_divisors(loss: torch.Tensor, samples: int | None, ends: Container[Any]) -> list[Finding]:
    """From the single number `loss` down to its reductions, or to the nodes `ends`."""
    return read_node(loss.grad_fn, samples, ends)


def read_node(top: Any, samples: int | None, ends: Container[Any] = ()) -> list[Finding]:
    """The same for the node that has made a single number."""
    found: list[Finding] = []
    pending: list[tuple[Any, bool, bool]] = [(top, False, False)]
    while pending:
        node, is_scaled, is_divided = pending.pop()
        if node is None or node in ends:
            continue
        operation = operation_of(node)
        finding, below = _finding_of(node, operation, samples)
        if finding is not None:
            if finding.kind == "sum" and is_scaled:
                finding = finding._replace(kind="opaque")
            is_vague = finding.kind in ("sum", "opaque")
            if not (is_vague and is_divided):
                found.append(finding._replace(is_divided=is_divided))
            is_divided |= finding.kind in ("divisor", "operand")
        pending += [(source, is_scaled or operation == "Mul", is_divided) for source in below]
    return found


def certain_count(findings: Sequence[Finding]) -> float | None:
    """How many things a loss is a mean over, if it is made of torch's own means and of nothing unknown."""
    means = [found for found in findings if found.kind == "mean"]
    is_plain = all(found.kind not in ("sum", "opaque") and not found.is_divided for found in findings)
    return float(means[0].value) if means and is_plain else None


def _finding_of(node: Any, operation: str, samples: int | None) -> tuple[Finding | None, list[Any]]:
    """What the node itself shows, and the nodes to go on with."""
    sources = [source for source, _ in node.next_functions if source is not None]
    if operation in LINEAR:
        return None, sources
    if operation == "Mul":
        if multiplies_by_zero(node):
            return None, []
        return None, sources
    if operation == "Div":
        return _divided(operation, saved_by(node, "other").detach(), [node.next_functions[0][0]], samples)
    if operation in _NONLINEAR and any(map(_is_reduced, sources)):
        return Finding("operand", operation, saved_by(node, _NONLINEAR[operation]).detach()), []
    if operation in ("Mean", "Sum"):
        return _read_reduction(node, operation, samples)
    return _read_loss_function(node, operation), []


def _is_reduced(node: Any) -> bool:
    """Whether this number was made from many, and is not one sample's own."""
    operation = operation_of(node)
    if operation in LINEAR | {"Mul", "Div"}:
        return any(_is_reduced(source) for source, _ in node.next_functions if source is not None)
    return operation in {"Mean", "Sum"} | _OVER_ELEMENTS | _OVER_LABELS


def operation_of(node: Any) -> str:
    return type(node).__name__.rpartition("Backward")[0]


def _read_reduction(node: Any, operation: str, samples: int | None) -> tuple[Finding | None, list[Any]]:
    shape = operand_shape(node)
    count = float(math.prod(shape))
    source = node.next_functions[0][0]
    if not shape:
        return None, [source]
    if type(source).__name__ == "StackBackward0" and len(shape) == 1:
        terms = [term for term, _ in source.next_functions]
        if operation == "Mean":
            return _divided(operation, count, terms, samples)
        return None, terms
    if operation == "Mean":
        return Finding("mean", operation, count), []
    if count:
        return Finding("opaque", operation), []
    return None, []


def _read_loss_function(node: Any, operation: str) -> Finding:
    if operation == "CountedMean":
        return Finding("mean", "NllLoss", node.counted)
    if operation == "LinearCrossEntropy":
        if node.targets.reduction == "mean":
            return Finding("mean", "NllLoss", node.counted)
        return Finding("sum", "NllLoss")
    reduction = saved_by(node, "reduction") if operation in _OVER_LABELS | _OVER_ELEMENTS | _OVER_ROWS else None
    if reduction == _SUM:
        return Finding("sum", operation)
    if reduction != _MEAN:
        return Finding("opaque", operation)
    if operation in _OVER_LABELS:
        return Finding("mean", operation, saved_by(node, "total_weight").detach())
    shape = operand_shape(node)
    return Finding("mean", operation, float(math.prod(shape[:-1] if operation in _OVER_ROWS else shape)))


def _divided(
    operation: str, divisor: torch.Tensor | float, terms: list[Any], samples: int | None
) -> tuple[Finding, list[Any]]:
    """A mean over the samples' own losses is right whatever those are. Two terms may as well be two heads."""
    is_on_host = not isinstance(divisor, torch.Tensor) or divisor.is_cpu
    is_over_samples = is_on_host and float(divisor) in (1, samples) and float(divisor) != 2
    below = [] if is_over_samples else terms
    return Finding("divisor", operation, divisor), below


def multiplies_by_zero(node: Any) -> bool:
    """As a model does that has no targets, and keeps its head in the graph."""
    return any(factor.is_cpu and float(factor) == 0 for factor in constant_factors(node))


def constant_factors(node: Any) -> Iterator[torch.Tensor]:
    for (source, _), name in zip(node.next_functions, ("self", "other"), strict=False):
        if source is None:
            yield saved_by(node, name)


def operand_shape(node: Any) -> list[int]:
    source, output = next(edge for edge in node.next_functions if edge[0] is not None)
    return output_shape(source, output)
