"""Cuts a loss that was computed outside the model into its summands, and tells how each adds up over the ranks.

Such a loss is a single tensor, so all that is known of it is its graph.
"""

import itertools
import math
import operator
from collections.abc import Container, Sequence
from typing import Any, Literal, NamedTuple

import torch

from zerotrain.engine.gating.graph import nodes_below
from zerotrain.engine.weighting import divisors
from zerotrain.engine.weighting.divisors import Finding, operand_shape, operation_of
from zerotrain.torch_internals import output_shape, saved_by, saved_dimensions, sequence_number

# No weights make these add up over parts of a batch.
_OVER_THE_BATCH = {"LinalgVectorNorm", "Norm", "Max", "Min", "Amax", "Amin", "Median", "Var", "Std", "Logsumexp"}
_PAIRING = {"Mm", "Cdist", "EuclideanDist"}
# These mix the samples if they work along the first dimension.
_ALONG_A_DIMENSION = _OVER_THE_BATCH | {"Sum", "Mean", "Softmax", "LogSoftmax", "Topk", "Sort", "Cumsum"}
_MOVING_DIMENSIONS = {"Stack", "Transpose", "Permute", "T"}


class Summand(NamedTuple):
    """The input `place` of the node `parent`, which only adds and scales.

    A "sum" is one over samples, and "weights" are the same on all ranks. A "mean" is all else but a "global" one.
    """

    parent: Any
    place: int
    kind: Literal["mean", "global", "sum", "weights"]
    findings: tuple[Finding, ...] = ()
    # A plain number that divides a sum. If all ranks have the same, it may as well be a constant as a count.
    plain_divisor: float | None = None
    # The counts of the means that it averages. With one or two samples, those may as well be the terms of all.
    inner_counts: tuple[float, ...] | None = None
    problem: str | None = None

    @property
    def node(self) -> Any:
        return self.parent.next_functions[self.place][0]


class Cut:
    """`calls` are the numbers of the nodes that the model has made, and `global_means` the nodes of those.

    With a number of `samples`, a sum of as many terms over that number is read as a mean over the samples.
    """

    def __init__(self, top: Any, calls: Sequence[range], global_means: Container[Any], samples: int | None) -> None:
        self._calls = calls
        self._global_means = global_means
        self._samples = samples
        self._parents: set[Any] = set()
        # The sums and means along the samples that the loss is linear in.
        self._pooled: set[Any] = set()
        # What the means are divided by afterwards.
        self.constants: list[float] = []
        self.has_mean_over_samples = False
        # A rank with nothing to learn from may have a loss with no graph.
        found = self._summands_of(top, 0) if top else []
        self.summands = list(map(self._checked, found))
        own_nodes = [node for node in nodes_below([top], stop=self._is_the_models) if not self._is_the_models(node)]
        self.mixes_samples = any(self._is_pairing(node) or self._is_statistic(node) for node in own_nodes)

    def _is_pairing(self, node: Any) -> bool:
        """Whether it multiplies two of the model's results with each other, as a contrastive loss does."""
        sources = [source for source, _ in node.next_functions if source is not None]
        return operation_of(node) in _PAIRING and len(sources) == 2 and all(map(self._has_samples, sources))

    def _is_statistic(self, node: Any) -> bool:
        return node not in self._pooled and self._is_along_samples(node)

    def _is_along_samples(self, node: Any) -> bool:
        if operation_of(node) not in _ALONG_A_DIMENSION or self._is_the_models(node) or not _is_along_rows(node):
            return False
        # The rows are the samples if they have been as many ever since the model gave them.
        below = nodes_below([node], stop=lambda each: self._is_the_models(each) or not self._keeps_samples(each))
        return any(self._is_the_models(each) for each in below)

    def _keeps_samples(self, node: Any) -> bool:
        shapes = [output_shape(source, i) for source, i in node.next_functions if source is not None]
        return operation_of(node) not in _MOVING_DIMENSIONS and any(shape[:1] == [self._samples] for shape in shapes)

    def _pooling_under(self, node: Any) -> Any:
        """The sum or mean along the samples that this node is a linear function of, if there is one."""
        while operation_of(node) in divisors.LINEAR | {"Mul", "Select", "Slice", "Sum", "Mean"}:
            sources = [source for source, _ in node.next_functions if source is not None]
            if self._is_along_samples(node):
                self._pooled.add(node)
                return node
            node = sources[0] if len(sources) == 1 else None
        return None

    def _summands_of(self, top: Any, place: int) -> list[Summand]:
        summands = []
        pending = [(top, place)]
        while pending:
            parent, place = pending.pop()
            node = parent.next_functions[place][0]
            if node in self._global_means:
                summands.append(Summand(parent, place, "global"))
            elif _divisor_of(node) is not None:
                summands += self._divided(parent, place)
            elif self._is_times_reciprocal(node):
                summands += self._times_reciprocal(parent, place)
            elif (inputs := _added_inputs(node)) is not None:
                self._parents.add(node)
                pending += [(node, i) for i in reversed(inputs)]
            else:
                summands.append(self._reduction(parent, place))
        return summands

    def _divided(self, parent: Any, place: int) -> list[Summand]:
        node = parent.next_functions[place][0]
        divisor: Any = _divisor_of(node)
        value = float(divisor)
        earlier_constants = list(self.constants)
        below = self._summands_of(node, 0)
        kinds = {summand.kind for summand in below}
        if self._is_over_samples(node, value, below):
            self.constants = earlier_constants
            self.has_mean_over_samples = True
            counts = tuple(float(found.value) for summand in below for found in summand.findings)
            is_in_doubt = value <= 2 and len(below) > 1
            return [Summand(parent, place, "mean", _mean_of(value), inner_counts=counts if is_in_doubt else None)]
        if kinds == {"sum"}:
            return [self._quotient(parent, place, divisor, [operand_shape(summand.node) for summand in below])]
        if kinds == {"sum", "weights"}:
            problem = "It divides a sum over the samples and a term of the weights by one number."
            return [Summand(parent, place, "mean", problem=problem)]
        self._parents.add(node)
        if "mean" in kinds:
            self.constants.append(value)
        return below

    def _is_times_reciprocal(self, node: Any) -> bool:
        """A half is too common a constant to be doubted."""
        if operation_of(node) != "Mul" or node.next_functions[0][0] is None or (self._samples or 0) <= 2:
            return False
        factors = [factor for factor in divisors.constant_factors(node) if _is_plain_number(factor)]
        return any(math.isclose(float(factor) * (self._samples or 0), 1) for factor in factors)

    def _times_reciprocal(self, parent: Any, place: int) -> list[Summand]:
        node = parent.next_functions[place][0]
        self._parents.add(node)
        problem = (
            f"A sum in it is multiplied by 1 / {self._samples} on a rank with {self._samples} samples. "
            "If that is their count, divide by it. If it is a constant, give it as a tensor."
        )
        below = self._summands_of(node, 0)
        return [each._replace(problem=problem) if each.kind == "sum" else each for each in below]

    def _is_over_samples(self, node: Any, divisor: float, below: list[Summand]) -> bool:
        if divisor != self._samples or len(below) % int(divisor) or any(each.kind == "global" for each in below):
            return False
        return operation_of(node.next_functions[0][0]) in ("Add", "Stack", "Sum")

    def _quotient(self, parent: Any, place: int, divisor: Any, shapes: list[list[int]]) -> Summand:
        """Sums that are divided by their count, unless that is a constant."""
        value = float(divisor)
        sizes = {size for shape in shapes for size in itertools.accumulate(shape, operator.mul)}
        if value in sizes or value == self._samples:
            return Summand(parent, place, "mean", _mean_of(value))
        if value == 1:
            # It may be a count of 0 that was clamped.
            return Summand(parent, place, "mean", (Finding("divisor", "Div", value),))
        return Summand(parent, place, "mean", _mean_of(value), value if _is_plain_number(divisor) else None)

    def _reduction(self, parent: Any, place: int) -> Summand:
        node = parent.next_functions[place][0]
        operation = operation_of(node)
        findings = tuple(found._replace(value=float(found.value)) for found in divisors.read_node(node, self._samples))
        is_sum = operation == "Sum" or [found.kind for found in findings] == ["sum"]
        is_mean = bool(findings) and findings[0].kind == "mean"
        if not is_mean and not self._has_samples(node):
            return Summand(parent, place, "weights")
        if operation in _OVER_THE_BATCH:
            return Summand(parent, place, "mean", problem=f"It takes the {operation.lower()} of the whole batch.")
        if pooled := self._pooling_under(node):
            if operation_of(pooled) == "Sum":
                return Summand(parent, place, "sum")
            return Summand(parent, place, "mean", _mean_of(operand_shape(pooled)[0]))
        if not is_sum:
            return Summand(parent, place, "mean", findings)
        summed: Any = _unscaled(node.next_functions[0][0]) if operation == "Sum" else None
        if operation_of(summed) == "Mean" and _is_along_rows(summed):
            return Summand(parent, place, "mean", _mean_of(operand_shape(summed)[0]))
        if operation_of(summed) == "Div" and _divisor_of(summed) is not None:
            self._pooling_under(summed.next_functions[0][0])
            inner = self._quotient(parent, place, _divisor_of(summed), [operand_shape(node)])
            # A plain number there is a scale, such as a variance, unless it is one of the sizes.
            if inner.plain_divisor is None and inner.findings[0].kind == "mean":
                return inner
        return Summand(parent, place, "sum")

    def _checked(self, summand: Summand) -> Summand:
        """Each summand's gradient is scaled once, so none may lie inside another."""
        if summand.kind == "global":
            return summand
        # What a division has under it was cut too, before it proved to be one summand.
        was_cut = _divisor_of(summand.node) is not None
        for node in nodes_below([summand.node], stop=_has_many_values):
            if node in self._global_means:
                return summand._replace(problem="It is not linear in its global_mean.")
            if node in self._parents and not was_cut:
                return summand._replace(problem="A part of it is added to it once as it is, and once changed.")
        return summand

    def _is_the_models(self, node: Any) -> bool:
        number = sequence_number(node)
        return any(number in call for call in self._calls)

    def _has_samples(self, top: Any) -> bool:
        """A regulariser is made outside the model, or else from one weight, element by element."""
        is_the_models = False
        sizes = set()
        for node in nodes_below([top]):
            is_the_models |= self._is_the_models(node)
            sizes |= {math.prod(output_shape(source, i)) for source, i in node.next_functions if source is not None}
            if is_the_models and len(sizes - {1}) > 1:
                return True
        return False


def _mean_of(count: float) -> tuple[Finding, ...]:
    return (Finding("mean", "Mean", float(count)),)


def _is_along_rows(node: Any) -> bool:
    """Whether it works along the first dimension, and is not just a reduction of all values."""
    dimensions = saved_dimensions(node)
    rank = len(operand_shape(node))
    is_total = operation_of(node) in ("Sum", "Mean") and len(dimensions) == rank
    return not is_total and (0 in dimensions or -rank in dimensions)


def _has_many_values(node: Any) -> bool:
    return any(math.prod(output_shape(source, i)) != 1 for source, i in node.next_functions if source is not None)


def _added_inputs(node: Any) -> list[int] | None:
    """Which of its inputs a node adds up or scales, or None if it does anything else."""
    operation = operation_of(node)
    inputs = [i for i, (source, _) in enumerate(node.next_functions) if source is not None]
    if operation == "Mul" and len(inputs) == 1:
        return [] if divisors.multiplies_by_zero(node) else inputs
    if operation in ("Sum", "Mean") and (_is_of_a_stack(node) or not _has_many_values(node)):
        is_one_sample = bool(operand_shape(node)) and not _is_of_a_stack(node)
        return None if is_one_sample else inputs
    if operation in divisors.LINEAR or operation == "Stack":
        return inputs
    return None


def _is_of_a_stack(node: Any) -> bool:
    return operation_of(node.next_functions[0][0]) == "Stack" and len(operand_shape(node)) == 1


def _divisor_of(node: Any) -> torch.Tensor | float | None:
    """The single number with no gradient that a node divides by, if it does."""
    operation = operation_of(node)
    if operation == "Mean" and _is_of_a_stack(node):
        return operand_shape(node)[0]
    if operation != "Div" or any(source is not None for source, _ in node.next_functions[1:]):
        return None
    divisor = saved_by(node, "other")
    return divisor if torch.as_tensor(divisor).numel() == 1 else None


def _is_plain_number(divisor: torch.Tensor | float) -> bool:
    """torch saves Python's numbers as tensors, which still yield to any other tensor's type."""
    if not isinstance(divisor, torch.Tensor):
        return True
    narrow = torch.float16 if divisor.is_floating_point() else torch.int8
    return divisor.dtype != narrow and torch.result_type(divisor, torch.empty((), dtype=narrow)) == narrow


def _unscaled(node: Any) -> Any:
    while operation_of(node) in ("Mul", "Neg", "ToCopy"):
        sources = [source for source, _ in node.next_functions if source is not None]
        if len(sources) > 1:
            break
        node = sources[0]
    return node
