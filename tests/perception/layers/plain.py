"""The oracles: each lean layer as torch's own modules compute it, on the same weights."""

import copy
from types import MethodType

import torch
from torch import nn

from zerotrain.perception.layers import NeighbourPool, NormedConvolutions, SlotPool, SparseImage, Upsampling
from zerotrain.recipes.pointpillars.network import AnchorOutputs, Head


def _neighbour_pool(self, xyz, features, centres, neighbours):
    clouds = torch.arange(len(xyz))[:, None, None]
    offsets = (xyz[clouds, neighbours] - centres[:, :, None]).to(features.dtype)
    rows = torch.cat([offsets, features[clouds, neighbours]], dim=3).to(self.layers[0].weight.dtype)
    return self.layers(rows.flatten(0, 2)).unflatten(0, neighbours.shape).max(dim=2).values.relu()


def _slot_pool(self, points):
    rows = self.norm(self.linear(points.flatten(0, 1).to(self.linear.weight.dtype)))
    return rows.unflatten(0, points.shape[:2]).relu().max(dim=1).values


def _convolutions(self, image):
    if isinstance(image, SparseImage):
        dense = image.features.new_zeros(image.images, image.features.shape[1], image.height, image.width)
        dense[image.places[:, 0], :, image.places[:, 1], image.places[:, 2]] = image.features
        image = dense
    return nn.Sequential.forward(self, image)


def _anchor_head(self, scales):
    maps = (layer(torch.cat(scales, 1)).permute(0, 2, 3, 1) for layer in (self.classify, self.regress, self.direct))
    return list(map(AnchorOutputs, *(m.reshape(len(m), -1, m.shape[3] // self.anchors_per_cell) for m in maps)))


_FORWARDS = {
    NeighbourPool: _neighbour_pool,
    SlotPool: _slot_pool,
    NormedConvolutions: _convolutions,
    Upsampling: nn.Sequential.forward,
    Head: _anchor_head,
}


def as_plain(model):
    model = copy.deepcopy(model)
    for module in model.modules():
        if type(module) in _FORWARDS:
            module.forward = MethodType(_FORWARDS[type(module)], module)
    return model


def scramble_norms(model):
    """Scales of both signs, and running statistics that are not the defaults."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            nn.init.normal_(module.weight, mean=0.3)
            nn.init.normal_(module.bias, std=0.3)
            nn.init.normal_(module.running_mean, std=0.3)
            nn.init.uniform_(module.running_var, 0.5, 2)
    return model
