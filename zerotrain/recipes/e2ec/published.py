"""Gives the tensors of the authors' E2EC checkpoints our names. Their shapes and layouts are ours already."""

import logging
from collections.abc import Mapping

from torch import Tensor

from zerotrain.recipes.e2ec.backbone import UNUSED_WEIGHTS
from zerotrain.recipes.e2ec.heads import DILATIONS

log = logging.getLogger(__name__)

_BACKBONE = "dla.base."


def from_authors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
    """None if the names are not the authors'. A tensor of a module that we lack keeps its name."""
    if not any(name.startswith(_BACKBONE) for name in tensors):
        return None
    unused = tuple(_BACKBONE + start for start in UNUSED_WEIGHTS)
    modules = _modules()
    converted = {}
    for name, tensor in tensors.items():
        if not name.startswith(unused):
            parents = [module for module in modules if name.startswith(f"{module}.")]
            theirs = max(parents, key=len, default="")
            converted[modules.get(theirs, "") + name.removeprefix(theirs)] = tensor
    log.info("These weights have the names of the authors' E2EC, and are converted.")
    return converted


def _modules() -> dict[str, str]:
    """Our name for each of their modules."""
    names = {
        "dla.base": "backbone",
        "dla.ct_hm": "heat_head",
        "dla.wh": "contour_head",
        "train_decoder.refine.trans_feature": "deformation.features",
        "train_decoder.refine.trans_poly": "deformation.offsets.0",
        "train_decoder.refine.trans_fuse": "deformation.offsets.1",
    }
    lifts = [(f"dla.dla_up.ida_{sweep}", step) for sweep in range(3) for step in range(1, sweep + 2)]
    joins = [("dla.ida_up", 1), ("dla.ida_up", 2)]
    for kind, merges in (("lifts", lifts), ("joins", joins)):
        for index, (owner, step) in enumerate(merges):
            merge = f"neck.{kind}.{index}"
            names[f"{owner}.up_{step}"] = f"{merge}.upsample"
            names |= _mixing_layer(f"{owner}.proj_{step}", f"{merge}.project")
            names |= _mixing_layer(f"{owner}.node_{step}", f"{merge}.mix")
    circular = {"head": "entry"} | {f"res{index}": f"blocks.{index}" for index in range(len(DILATIONS))}
    for index, owner in enumerate(["gcn.evolve_gcn", "gcn.evolve_gcn0", "gcn.evolve_gcn1"]):
        refiner = f"refiners.{index}"
        names[f"{owner}.fusion"] = f"{refiner}.summary"
        names[f"{owner}.prediction"] = f"{refiner}.offsets"
        for theirs, ours in circular.items():
            names[f"{owner}.{theirs}.conv.fc"] = f"{refiner}.{ours}.0"
            names[f"{owner}.{theirs}.norm"] = f"{refiner}.{ours}.2"
    return names


def _mixing_layer(theirs: str, ours: str) -> dict[str, str]:
    return {
        f"{theirs}.conv": f"{ours}.0",
        f"{theirs}.actf.0": f"{ours}.1",
        # The original DCNv2 and mmcv's call the same layer differently.
        f"{theirs}.conv.conv_offset_mask": f"{ours}.0.steering",
        f"{theirs}.conv.conv_offset": f"{ours}.0.steering",
    }
