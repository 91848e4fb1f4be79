"""Gives the tensors of the authors' LSK3DNet checkpoints our names and layouts."""

import logging
import math
import re
from collections.abc import Iterable, Mapping

from torch import Tensor

from zerotrain.errors import InputError

log = logging.getLogger(__name__)

# Their modules and ours, with # for any number. Other indices into a sequence of layers are the same on both sides.
_MODULES = {
    "voxel_3d_generator.PPmodel": "embed",
    "spv_enc.#.v_enc.#.layers.0": "stages.{}.blocks.{}.conv1",
    "spv_enc.#.v_enc.#.layers.1": "stages.{}.blocks.{}.norm1",
    "spv_enc.#.v_enc.#.layers.3": "stages.{}.blocks.{}.conv2",
    "spv_enc.#.v_enc.#.layers.4": "stages.{}.blocks.{}.norm2",
    "spv_enc.#.v_enc.#.layers_in": "stages.{}.blocks.{}.shortcut",
    "spv_enc.#.p_enc.layer_in": "stages.{}.branch.own",
    "spv_enc.#.p_enc.PPmodel": "stages.{}.branch.around",
    "spv_enc.#.p_enc.layer_out": "stages.{}.branch.join",
}
AUTHORS_GEOMETRY = {"data": {"normals": "scrambled"}}


def are_the_authors(names: Iterable[str]) -> bool:
    return any(name.removeprefix("module.").startswith("spv_enc.") for name in names)


def from_authors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
    """None if the names are not the authors'. A tensor of a module that we lack keeps its name."""
    if not are_the_authors(tensors):
        return None
    converted = {}
    for name, tensor in tensors.items():
        module, _, field = name.rpartition(".")
        # Each of our BatchNorms lies inside a RowNorm.
        ours = _renamed(f"{module}.norm.{field}" if f"{module}.running_var" in tensors else name)
        if ours.endswith(".shortcut.0.weight"):
            converted[ours] = _shortcut(name, tensor)
        elif tensor.ndim == 5:
            converted[ours] = _kernel(name, tensor)
        else:
            converted[ours] = tensor
    log.info("Converting the weights of the authors' LSK3DNet.")
    return converted


def _renamed(name: str) -> str:
    for theirs, ours in _MODULES.items():
        pattern = r"(\d+)".join(map(re.escape, theirs.split("#"))) + r"(?=\.)"
        if found := re.match(pattern, name):
            return ours.format(*found.groups()) + name[found.end() :]
    return name


def _kernel(name: str, weight: Tensor) -> Tensor:
    """As (x, y, z, in, out), from spconv 2.1's (z, y, x, out, in) or the (out, z, y, x, in) of later versions."""
    shape = list(weight.shape)
    early = len(set(shape[:3])) == 1 and shape[3] == shape[4]
    late = len(set(shape[1:4])) == 1 and shape[0] == shape[4]
    if early == late:
        raise InputError(
            f"{name} has the shape {shape}, which does not tell whether it is (z, y, x, out, in), as under spconv 2.1, "
            "or (out, z, y, x, in), as under later versions. Only cubic kernels of another size than the width convert."
        )
    if late:
        weight = weight.movedim(0, 3)
    return weight.transpose(0, 2).transpose(3, 4).contiguous()


def _shortcut(name: str, weight: Tensor) -> Tensor:
    """As a linear layer's (out, in). spconv reads a 1x1x1 kernel's memory as (in, out), whatever its shape says."""
    width = math.isqrt(weight.numel())
    if width**2 != weight.numel():
        raise InputError(f"{name} has the shape {list(weight.shape)}, but a shortcut has as many inputs as outputs.")
    return weight.reshape(width, width).T.contiguous()
