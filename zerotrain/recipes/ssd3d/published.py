"""Weights that mmdetection3d trained."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from zerotrain.errors import InputError
from zerotrain.perception.datasets.kitti.dataset import intensity_geometry

log = logging.getLogger(__name__)

_MARKS = ("backbone.aggregation_mlps.", "bbox_head.vote_module.")
_STACKS = {
    r"backbone\.SA_modules\.(\d+)\.mlps\.(\d+)\.layer": "backbone.levels.{}.group.branches.{}.layers",
    r"backbone\.aggregation_mlps\.(\d+)": "backbone.levels.{}.fuse",
    r"bbox_head\.vote_module\.vote_conv\.": "head.shift",
    r"bbox_head\.vote_aggregation\.mlps\.(\d+)\.layer": "head.group.branches.{}.layers",
    r"bbox_head\.conv_pred\.shared_convs\.layer": "head.shared",
    r"bbox_head\.conv_pred\.cls_convs\.layer": "head.classify",
    r"bbox_head\.conv_pred\.reg_convs\.layer": "head.regress",
}
"""Its numbered blocks of convolution, norm and ReLU, and the sequence that holds the same layers here."""
_OUTPUTS = {
    "bbox_head.vote_module.conv_out": "head.shift.3",
    "bbox_head.conv_pred.conv_cls": "head.classify.3",
    "bbox_head.conv_pred.conv_reg": "head.regress.3",
}
_OLD_BOXES = (
    "Before version 1.0, mmdetection3d swapped length and width, and measured the heading from another axis and the "
    "other way round. Such weights fit by name, and give wrong boxes."
)
_WAY_OUT = (
    "If the file works with mmdetection3d 1.0 or later, as those in that version's model zoo do, set "
    "model.assume_mmdet3d_1=True. Otherwise take the zoo's file, or train again."
)


def from_mmdetection3d(tensors: Mapping[str, Tensor], meta: Any, assume_1: bool) -> dict[str, Tensor] | None:
    """The tensors under this recipe's names, or None if they are not those of mmdetection3d's 3DSSD."""
    if not all(any(name.startswith(mark) for name in tensors) for mark in _MARKS):
        return None
    if not isinstance(meta, Mapping):
        meta = {}
    if not assume_1:
        _refuse_old_boxes(meta)
    log.info("Converting the weights of mmdetection3d's 3DSSD, with the boxes of its version 1.0 and later.")
    # Its pointwise layers are convolutions, whose kernels end in one or two axes of size 1.
    return {_our_name(name): tensor.flatten(1) if tensor.ndim > 2 else tensor for name, tensor in tensors.items()}


def geometry_of_mmdetection3d(names: Sequence[str]) -> dict[str, dict[str, str]] | None:
    """What the published weights expect of the data, if these are their names."""
    if not all(any(mark in name for name in names) for mark in _MARKS):
        return None
    return {"data": intensity_geometry(1.0)}


def _refuse_old_boxes(meta: Mapping[str, Any]) -> None:
    version = str(meta.get("mmdet3d_version", ""))
    if version.startswith("0."):
        raise InputError(f"These are weights of 3DSSD from mmdetection3d {version}. {_OLD_BOXES} {_WAY_OUT}")
    # From 1.1 on, mmengine writes the file, and records only its own version.
    if not re.match(r"[1-9]\d*\.", version) and "mmengine_version" not in meta:
        raise InputError(
            f"These are weights of 3DSSD from mmdetection3d, but no `meta` in the file tells of which version. "
            f"{_OLD_BOXES} {_WAY_OUT}"
        )


def _our_name(name: str) -> str:
    module, _, leaf = name.rpartition(".")
    for theirs, ours in _STACKS.items():
        if found := re.fullmatch(theirs + r"(\d*)\.(conv|bn)", module):
            *outer, block, layer = found.groups()
            index = 3 * int(block or 0)
            if layer == "bn":
                index += 1
            return f"{ours.format(*outer)}.{index}.{leaf}"
    return f"{_OUTPUTS[module]}.{leaf}" if module in _OUTPUTS else name
