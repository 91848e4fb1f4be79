"""Weights that OpenPCDet trained."""

import logging
from collections.abc import Mapping, Sequence

from torch import Tensor

from zerotrain.perception.datasets.kitti.dataset import intensity_geometry
from zerotrain.recipes.pointpillars.anchors import KINDS
from zerotrain.utils import departures

log = logging.getLogger(__name__)

_ENCODER = "vfe.pfn_layers.0.linear.weight"
_STAGES = "backbone_2d.blocks."
_PARTS = {
    "vfe.pfn_layers.0.": "encoder.",
    "backbone_2d.deblocks.": "backbone.ups.",
    "dense_head.conv_cls.": "head.classify.",
    "dense_head.conv_box.": "head.regress.",
    "dense_head.conv_dir_cls.": "head.direct.",
}


def from_openpcdet(tensors: Mapping[str, Tensor], classes: Sequence[str]) -> dict[str, Tensor] | None:
    """The tensors under this recipe's names, or None if they are not those of OpenPCDet's PointPillars."""
    if _ENCODER not in tensors or not any(name.startswith(_STAGES) for name in tensors):
        return None
    log.info("Converting the weights of OpenPCDet's PointPillars.")
    _check_classes(classes)
    return {_our_name(name): tensor for name, tensor in tensors.items() if name != "global_step"}


def geometry_of_openpcdet(names: Sequence[str]) -> dict[str, dict[str, str]] | None:
    """What the published weights expect of the data, if these are their names."""
    if not any(name.endswith(_ENCODER) for name in names):
        return None
    return {"data": intensity_geometry(1.0)}


def _check_classes(classes: Sequence[str]) -> None:
    ours = [name.capitalize() for name in classes]
    published = list(KINDS)
    if ours == published:
        return
    problem = (
        f"OpenPCDet's files do not record their classes. Its published model has {published}, in that order, and this "
        f"model has {list(classes)}."
    )
    is_reordered = any(name in published and name != theirs for name, theirs in zip(ours, published, strict=False))
    # With another number of classes, the published head does not fit, and so is not loaded.
    if is_reordered and len(ours) == len(published):
        way_out = "Unless the file was trained on yours, give model.classes and the data sets the published order."
        departures.current().require("changed_geometry", problem, way_out)
    else:
        log.warning(f"{problem} A head that fits is taken to be for this model's classes, in their order.")


def _our_name(name: str) -> str:
    if name.startswith(_STAGES):
        stage, layer, rest = name.removeprefix(_STAGES).split(".", 2)
        # Each of its stages starts with a layer that only pads.
        return f"backbone.stages.{stage}.{int(layer) - 1}.{rest}"
    for theirs, ours in _PARTS.items():
        if name.startswith(theirs):
            return ours + name.removeprefix(theirs)
    return name
