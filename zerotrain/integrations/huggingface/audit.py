"""Checks a head's counts against what the model really divided by, which autograd has recorded."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from zerotrain.integrations.huggingface.heads import Batch, Head, Terms
from zerotrain.torch_internals import saved_by

_LINEAR = ("AddBackward", "ToCopyBackward", "ViewBackward", "SqueezeBackward", "CloneBackward")
_SCALING = ("MulBackward", "DivBackward")
_PLAIN_MEANS = ("MseLossBackward", "BinaryCrossEntropyWithLogitsBackward", "MeanBackward")


def miscount(head: Head, batch: Batch, terms: Terms) -> str | None:
    """What is wrong with the counts of this batch, if anything."""
    counts = head.count(batch)
    for name in head.audited:
        count = counts[name] if isinstance(counts, dict) else counts
        summands = list(_summands(terms[name].grad_fn))
        for node in summands:
            if node.name().startswith(("NllLoss", "LinearCrossEntropy")):
                divisor = node.counted.float() if hasattr(node, "counted") else saved_by(node, "total_weight")
                precision = max(torch.finfo(divisor.dtype).eps, 1e-4)
                if not math.isclose(found := float(divisor), count or 0, rel_tol=precision):
                    return f"its loss is a mean over {found:g} labels where zerotrain counted {count:g}"
            elif len(summands) > 1 or not node.name().startswith(_PLAIN_MEANS):
                return "its loss has a term that is not a mean over the labels"
    return None


def adds_up(terms: Terms, loss: torch.Tensor) -> bool:
    total = torch.stack([term.detach().float().sum() for term in terms.values()]).sum()
    # Wide enough for a total that was summed in bf16.
    return bool(torch.allclose(total, loss.detach().float(), rtol=0.02, atol=1e-4, equal_nan=True))


def _summands(node: Any) -> Iterator[Any]:
    """The nodes that made the terms of a weighted sum."""
    if node is None:
        return
    inputs = [source for source, _ in node.next_functions if source is not None]
    if node.name().startswith(_LINEAR) or (node.name().startswith(_SCALING) and len(inputs) == 1):
        for source in inputs:
            yield from _summands(source)
    else:
        yield node
