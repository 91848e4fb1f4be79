"""The Lovasz-softmax loss (Berman et al., 2018)."""

import torch
from torch import Tensor


def lovasz_softmax(probabilities: Tensor, labels: Tensor, present: Tensor | None = None) -> Tensor:
    """A convex stand-in for 1 - IoU, averaged over the classes among `labels` (N,). `probabilities` is (N, classes).

    A caller that knows those classes saves a wait for the device by passing them as `present`.
    """
    present = labels.unique() if present is None else present
    truth = labels == present[:, None]
    scores = probabilities.T.index_select(0, present)
    errors, order = torch.where(truth, 1 - scores, scores).sort(dim=1, descending=True, stable=True)
    truth = truth.gather(1, order)
    # What is left of the intersection and the union once the k worst points count as wrong.
    total = truth.sum(1, keepdim=True)
    intersection = total - truth.cumsum(1)
    union = total + (~truth).cumsum(1)
    # Each point's step in 1 - IoU, in closed form: subtracting neighbouring IoUs would cancel most digits.
    steps = torch.where(truth, 1, intersection.to(errors.dtype) / (union - 1).clamp(min=1)) / union
    return (errors * steps).sum() / max(len(present), 1)
