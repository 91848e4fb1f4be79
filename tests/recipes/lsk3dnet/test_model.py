from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine import Config

from zerotrain.errors import InputError
from zerotrain.recipes.lsk3dnet import LSK3DNet, SyntheticLidarseg
from zerotrain.recipes.lsk3dnet.data import AUGMENTATIONS
from zerotrain.recipes.lsk3dnet.geometry import Pyramid

CONFIGS = Path(__file__).parents[3] / "configs/lsk3dnet"
VOLUME = [-8, -8, -2, 8, 8, 2]
SCANS = [SyntheticLidarseg(point_range=VOLUME)[index] for index in range(3)]
collate = SyntheticLidarseg.collate


def tiny(**changes):
    torch.manual_seed(0)
    settings = dict(num_labels=7, point_range=VOLUME, grid=[20, 20, 7], scales=[2, 4, 4], width=4, kernel_size=3)
    return LSK3DNet(**{**settings, **changes})


def first_points(count):
    return {key: value if key == "id" else value[:count] for key, value in SCANS[0].items()}


def backward(model, samples, share=1.0):
    outputs = model(collate(samples))
    loss = share * (outputs["loss_ce"] + outputs["loss_lovasz"])
    loss.backward()
    return loss.item()


@pytest.mark.parametrize(
    ("name", "count", "kernels"), [("nuscenes", 239_604_395, 20), ("semantickitti", 47_944_366, 16)]
)
def test_published_configs_have_the_published_size_and_mask_only_the_large_kernels(name, count, kernels):
    config = Config.fromfile(CONFIGS / f"{name}.py")
    with torch.device("meta"):
        model = LSK3DNet(**{key: value for key, value in config.model.items() if key != "type"})
    assert sum(weight.numel() for weight in model.parameters()) == count
    (pattern,) = config.sparsity.match
    width = config.model.width
    masked = [weight.shape for key, weight in model.named_parameters() if fnmatch(key, pattern)]
    assert masked == [(9, 9, 9, width, width)] * kernels
    assert config.model.point_range == config.data.train.point_range == config.data.val.point_range


def test_features_and_voxels_of_a_worked_example():
    points = torch.tensor([[0.2, 0.2, 1.2, 9], [0.4, 0.8, 1.8, 8], [2.5, 0.5, 1.5, 7], [-0.5, 0.5, 0.5, 6]])
    features, (level,) = Pyramid([0, 0, 0, 4, 4, 3], [4, 4, 3], [2], 3).build(points, torch.eye(4)[:, :3], [3, 1])
    expected = [0.2, 0.2, 1.2, 9, -0.1, -0.3, -0.3, 0.2, 0.2, 0.2, 1, 0, 0]
    torch.testing.assert_close(features[0], torch.tensor(expected))
    assert level.voxels.cells.tolist() == [[0, 0, 0, 1], [0, 2, 0, 1], [1, -1, 0, 0]]
    assert level.context.cells.tolist() == [[0, 0, 0, 0], [0, 1, 0, 0], [1, -1, 0, 0]]
    # Scale 2 has ceil(3 / 2) layers of 1.5 m, which part the first voxel's two points.
    assert level.pooled.cells.tolist() == [[0, 0, 0, 0], [0, 0, 0, 1], [0, 1, 0, 1], [1, -1, 0, 0]]
    assert level.pool(torch.tensor([[1.0], [2.0], [3.0]])).flatten().tolist() == [1, 1, 2, 3]


@pytest.mark.parametrize("weights", [None, [7, 6, 5, 4, 3, 2, 1]])
def test_cross_entropy_is_torchs_with_smoothing_and_label_0_ignored(weights):
    model = tiny(label_weights=weights)
    batch = collate(SCANS[:1] if weights else SCANS)
    logits = []
    model.classifier.register_forward_hook(lambda module, inputs, output: logits.append(output))
    loss = model(batch)["loss_ce"]
    reference = torch.nn.CrossEntropyLoss(weights and torch.Tensor(weights), ignore_index=0, label_smoothing=0.2)
    torch.testing.assert_close(loss, reference(logits[0], batch["labels"]))


def test_splitting_a_batch_by_loss_weight_keeps_the_gradient():
    # Eval mode takes BatchNorm's batch statistics out of the comparison.
    whole, split = (tiny(label_weights=[7, 6, 5, 4, 3, 2, 1]).eval() for _ in range(2))
    parts = [[SCANS[0], first_points(0)], [first_points(0)], [first_points(50), SCANS[1]]]
    everything = [sample for part in parts for sample in part]
    total = whole.loss_weight(collate(everything))
    losses = [backward(split, part, split.loss_weight(collate(part)) / total) for part in parts]
    assert backward(whole, everything) == pytest.approx(sum(losses))
    torch.testing.assert_close(*([weight.grad for weight in model.parameters()] for model in (whole, split)))


def modules_called(model, run):
    called = []
    hooks = [module.register_forward_hook(lambda module, *_: called.append(module)) for module in model.modules()]
    run()
    for hook in hooks:
        hook.remove()
    return [module for module in called if module is not model]


@pytest.mark.parametrize(
    "sample",
    [
        SyntheticLidarseg(point_range=[90, 90, 90, 99, 99, 99], augmentations=list(AUGMENTATIONS))[0],
        first_points(1),
        first_points(2),
        {**SCANS[0], "labels": np.zeros_like(SCANS[0]["labels"])},
        {**first_points(2), "points": np.float32([[1e9, -1e9, 1e9, 0], [-1e9, 1e9, -1e9, 0]])},
    ],
    ids=["none in range", "one point", "two points", "no labels", "strays"],
)
def test_an_odd_scan_trains_and_calls_the_same_modules(sample):
    model = tiny()
    called = modules_called(model, lambda: backward(model, [sample]))
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    assert all(buffer.isfinite().all() for buffer in model.buffers())
    assert all(value.isfinite() for value in model(collate([sample])).values())
    assert called == modules_called(model, lambda: backward(model, SCANS[:1]))
    assert called == modules_called(model, lambda: model.eval().predict(collate([sample])))


def test_predictions_are_per_scan_independent_of_the_batch_and_never_0():
    model = tiny().eval()
    torch.nn.init.normal_(model.classifier[0].weight, std=30)
    model.classifier[-1].bias.data[0] = 1e6
    together = model.predict(collate(SCANS))
    assert [len(labels) for labels in together] == [len(scan["labels"]) for scan in SCANS]
    assert together[1].min() > 0
    assert torch.equal(together[1], model.predict(collate(SCANS[1:2]))[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_gives_nearly_the_same_loss_in_fp32(dtype):
    model = tiny()
    batch = collate(SCANS[:1])
    with torch.autocast("cpu", dtype):
        outputs = model(batch)
    (outputs["loss_ce"] + outputs["loss_lovasz"]).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    for key in ("loss_ce", "loss_lovasz"):
        torch.testing.assert_close(outputs[key], model(batch)[key], rtol=0.01, atol=0)


@pytest.mark.parametrize(
    "wrong",
    [
        dict(num_labels=3),
        dict(point_range=[0, 1]),
        dict(grid=[4, 4]),
        dict(scales=[]),
        dict(width=1),
        dict(kernel_size=8),
        dict(label_smoothing=2),
        dict(label_weights=[1.0]),
    ],
)
def test_a_wrong_setting_is_named(wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        tiny(**wrong)(collate(SCANS))
