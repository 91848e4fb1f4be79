import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional as F

from zerotrain.errors import InputError
from zerotrain.recipes.e2ec import E2EC
from zerotrain.recipes.e2ec.backbone import bilinear_upsampler

WIDTHS = [2, 3, 4, 5, 6, 7]


def published_weights():
    """Random weights under the names and in the layout of the published DLA-34, written out independently."""
    weights = {"fc.weight": torch.rand(10, 7, 1, 1), "fc.bias": torch.rand(10)}

    def add(conv, norm, inputs, outputs, kernel):
        weights[f"{conv}.weight"] = torch.rand(outputs, inputs, kernel, kernel)
        for name in ("weight", "bias", "running_mean", "running_var"):
            weights[f"{norm}.{name}"] = torch.rand(outputs)

    for name, sizes in {"base_layer": (3, 2, 7), "level0": (2, 2, 3), "level1": (2, 3, 3)}.items():
        add(f"{name}.0", f"{name}.1", *sizes)
    trees = {
        "level2": (3, 4, 8),
        "level3.tree1": (4, 5, 10),
        "level3.tree2": (5, 5, 19),
        "level4.tree1": (5, 6, 12),
        "level4.tree2": (6, 6, 23),
        "level5": (6, 7, 20),
    }
    for tree, (inputs, outputs, root_inputs) in trees.items():
        for block, number in (("tree1", 1), ("tree1", 2), ("tree2", 1), ("tree2", 2)):
            width = inputs if (block, number) == ("tree1", 1) else outputs
            add(f"{tree}.{block}.conv{number}", f"{tree}.{block}.bn{number}", width, outputs, 3)
        add(f"{tree}.root.conv", f"{tree}.root.bn", root_inputs, outputs, 1)
        if inputs != outputs:
            for owner in (tree, tree.removesuffix(".tree1")):
                add(f"{owner}.project.0", f"{owner}.project.1", inputs, outputs, 1)
    return weights


def build(path, widths=WIDTHS):
    return E2EC(3, widths, head_width=4, refiner_width=4, vertices=16, backbone_weights=str(path))


def save_like_timm(weights, path):
    counters = {name.replace("running_var", "num_batches_tracked"): torch.tensor(5) for name in weights}
    weights = counters | weights
    save_file({k: v for k, v in weights.items() if not k.startswith(("level3.project", "level4.project"))}, path)


SAVERS = {
    "published.pth": lambda weights, path: torch.save(weights, path, _use_new_zipfile_serialization=False),
    "wrapped.pt": lambda weights, path: torch.save(
        {"state_dict": {f"module.{k}": v for k, v in weights.items()}}, path
    ),
    "detector.pth": lambda weights, path: torch.save(
        {"net": {f"dla.base.{k}": v for k, v in weights.items()} | {"dla.wh.0.bias": torch.ones(1)}}, path
    ),
    "timm.safetensors": save_like_timm,
}


@pytest.mark.parametrize("name", SAVERS)
def test_imagenet_weights_fill_the_whole_backbone(tmp_path, name):
    weights = published_weights()
    SAVERS[name](weights, tmp_path / name)
    loaded = {k: v for k, v in build(tmp_path / name).backbone.state_dict().items() if v.is_floating_point()}
    assert len(loaded) == 37 * 5
    assert all(torch.equal(value, weights[key]) for key, value in loaded.items())


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.99])
def test_a_cut_file_is_named(tmp_path, name, kept):
    path = tmp_path / name
    SAVERS[name](published_weights(), path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=f"{name} is not a whole"):
        build(path)


def test_other_weights_are_refused(tmp_path):
    path = tmp_path / "weights.pth"
    weights = published_weights()
    with pytest.raises(InputError, match="does not exist"):
        build(path)
    for saved, reason in [
        ({"conv1.weight": torch.ones(1)}, "fills none of its parameters"),
        ({k: v for k, v in weights.items() if k != "level5.root.bn.running_var"}, "1 only in the model: level5"),
        (weights | {"level2.tree1.conv3.weight": torch.ones(1)}, "1 only saved: level2.tree1.conv3"),
        (weights | {"level0.0.weight": torch.ones(1)}, r"1 of another shape: level0\.0\.weight"),
        (torch.nn.Linear(1, 1), r"weights\.pth does not fit the model"),
        (torch.ones(1), r"weights\.pth holds no state_dict"),
    ]:
        torch.save(saved, path)
        with pytest.raises(InputError, match=reason):
            build(path)


@pytest.mark.parametrize("factor", [2, 4])
def test_upsampling_starts_bilinear(factor):
    x = torch.rand(1, 3, 5, 6)
    inner = slice(factor, -factor)
    expected = F.interpolate(x, scale_factor=factor, mode="bilinear")
    torch.testing.assert_close(bilinear_upsampler(3, factor)(x)[..., inner, inner], expected[..., inner, inner])
