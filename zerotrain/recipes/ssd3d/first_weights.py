"""Two ways to start the weights. Each changes what torch's layers start with."""

from itertools import pairwise

import torch
from torch import nn

from zerotrain.perception.layers import NeighbourPool
from zerotrain.recipes.ssd3d.head import Head

_OFFSET_GAIN = 20.0
_OUTPUT_GAIN = 0.1
_HALF_OF_A_CAR = (1.95, 0.8, 0.78)


def init_as_published(model: nn.Module) -> None:
    for stack in model.modules():
        for layer, following in pairwise(stack.children()):
            if isinstance(layer, nn.Linear) and isinstance(following, nn.BatchNorm1d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
                nn.init.zeros_(layer.bias)


@torch.no_grad()
def init_for_a_short_run(model: nn.Module, head: Head) -> None:
    """Each pool starts by reading its neighbours' offsets, and each candidate with a box of a car's size.

    A pool's first layer takes three offsets beside up to 256 features, which are noise at first. With equal weights on
    all of them, a run of a few hundred steps is over before the offsets stand out.
    """
    for pool in model.modules():
        if isinstance(pool, NeighbourPool):
            weight = pool.get_parameter("layers.0.weight")
            offsets = weight[:, :3]
            features = weight[:, 3:]
            if features.numel() > offsets.numel():
                offsets *= _OFFSET_GAIN
    for output in ("shift.3", "regress.3"):
        head.get_parameter(f"{output}.weight").mul_(_OUTPUT_GAIN)
        head.get_parameter(f"{output}.bias").zero_()
    head.get_parameter("regress.3.bias")[3:6] = torch.tensor(_HALF_OF_A_CAR)
