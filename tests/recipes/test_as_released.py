"""What users' checkpoints and configs rely on in the perception recipes."""

import hashlib

import pytest
import torch

from zerotrain.config.build import build
from zerotrain.config.read.files import find_config, read_config
from zerotrain.config.read.resolving import check_config, override
from zerotrain.engine.model.modules import callable_modules

# Of each model's names and shapes in the first release.
DIGESTS = {"3dssd/kitti": "0067fdac204d", "pointpillars/kitti": "98573b58e8b2", "lsk3dnet/nuscenes": "c1522cd83071"}


def published(name, keys=()):
    config = check_config(override(read_config(find_config(name)), dict(keys)))
    with torch.device("meta"):
        return config, build(config.model, "model")


@pytest.mark.parametrize("name", DIGESTS)
def test_the_names_and_shapes_stay(name):
    shapes = [(key, list(tensor.shape)) for key, tensor in published(name)[1].state_dict().items()]
    assert hashlib.sha256(repr(shapes).encode()).hexdigest()[:12] == DIGESTS[name]


@pytest.mark.parametrize("name", ["lsk3dnet/semantickitti", "e2ec/coco"])
def test_blocks_stand_for_all_layers_with_a_norm_and_leave_the_units(name):
    config, model = published(name, {"engine.recompute": ["blocks"]})
    inside = tuple(f"{module}." for module in callable_modules(model, config.engine.recompute, "engine.recompute"))
    assert all(key.startswith(inside) for key, _ in model.named_buffers())
    assert config.engine.units == read_config(find_config(name))["engine"].get("units")
