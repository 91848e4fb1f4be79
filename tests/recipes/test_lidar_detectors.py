"""What 3DSSD and PointPillars both promise the trainer."""

import fnmatch
import functools
import json
import subprocess
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.conftest import REPO
from zerotrain.errors import InputError
from zerotrain.perception.datasets.kitti import Kitti, SyntheticKitti
from zerotrain.recipes.pointpillars import PointPillars
from zerotrain.recipes.ssd3d import SSD3D

RANGE = (4, -5.12, -3, 14.24, 5.12, 1)
SMALL = {
    "3dssd": functools.partial(SSD3D, samples=(64, 8, 4)),
    "pointpillars": functools.partial(PointPillars, ["Car"], RANGE, 0.32, score_threshold=0.0),
}
FULL = {
    "3dssd": (SSD3D, dict(num_points=16384)),
    "pointpillars": (PointPillars, dict(classes=["Car", "Pedestrian", "Cyclist"])),
}
RECOMPUTE = {"3dssd": ["*.branches.?"], "pointpillars": ["encoder", "backbone.stages.?", "backbone.ups.?"]}


@pytest.fixture(params=SMALL)
def recipe(request):
    torch.manual_seed(0)
    return request.param


def make_batch(objects=2, size=2):
    data = SyntheticKitti(objects=objects, point_range=RANGE, num_points=256)
    return data.collate([data[index] for index in range(size)])


def total(losses):
    return sum(value for name, value in losses.items() if "loss" in name)


@pytest.mark.parametrize(("model", "count"), [(SSD3D, 2_513_858), (PointPillars, 4_834_888)])
def test_the_published_parameter_count(model, count):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in model().parameters()) == count


@pytest.mark.parametrize("case", ["no boxes", "no point in range", "one point", "boxes with no point"])
def test_a_bare_scene_trains_through_the_same_modules(recipe, case):
    model, calls = SMALL[recipe](), []
    for name, module in model.named_modules():
        module.register_forward_pre_hook(lambda *_, name=name: calls.append(name))
    model(make_batch())
    usual, calls[:] = calls.copy(), []

    bare = make_batch(objects=2 if case == "boxes with no point" else 0, size=1)
    if case != "no boxes":
        # What the data set gives for such scans: a fixed number of points for 3DSSD, and what there is for pillars.
        point = torch.tensor([[8.0, 1, -1, 0.5]]) * (case == "one point")
        bare["points"] = [point.repeat(256 if recipe == "3dssd" else int(case == "one point"), 1)]
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
            torch.nn.init.normal_(module.bias, std=0.2)
    total(model(bare)).backward()

    assert calls == usual
    assert torch.stack([parameter.grad.norm() for parameter in model.parameters()]).norm().isfinite()
    assert all(buffer.isfinite().all() for buffer in model.buffers())
    with torch.no_grad():
        assert model.eval().predict(bare)[0].boxes.isfinite().all()


def test_losses_and_boxes_are_fp32_under_autocast(recipe):
    model, batch = SMALL[recipe](), make_batch()
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        losses, found = model(batch), model.eval().predict(batch)[0]
    assert {value.dtype for value in [*losses.values(), found.boxes, found.scores]} == {torch.float32}
    assert total(losses).isfinite()
    assert not torch.equal(found.boxes[:, 0], found.boxes[:, 0].bfloat16().float())


def test_other_classes_in_the_data_are_refused(recipe):
    with pytest.raises(InputError, match=r"model\.\w*classes=.*but the data has \['Car', 'Cyclist'\]"):
        SMALL[recipe]()({**make_batch(), "classes": [["Car", "Cyclist"]] * 2})


@pytest.mark.parametrize("size", ["small", pytest.param("full", marks=pytest.mark.slow)])
def test_the_documented_recompute_patterns_at_least_halve_what_is_kept(recipe, size, samples):
    if size == "small":
        model, batch = SMALL[recipe](), make_batch()
    else:
        model, arguments = FULL[recipe]
        model, batch = model(), Kitti.collate([Kitti(samples("kitti"), frames=["000142"], **arguments)[0]])
    weights = {parameter.data_ptr() for parameter in model.parameters()}

    def kept_bytes_and_gradients():
        kept = {}

        def pack(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            loss = total(model(batch))
        return sum(kept[key] for key in kept.keys() - weights), torch.autograd.grad(loss, list(model.parameters()))

    before, expected = kept_bytes_and_gradients()
    for name, module in model.named_modules():
        if any(fnmatch.fnmatch(name, pattern) for pattern in RECOMPUTE[recipe]):
            module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)
    after, gradients = kept_bytes_and_gradients()
    print(f"{recipe} keeps {before / 2**20:.0f} MiB for backward, and {after / 2**20:.0f} MiB with recompute")
    assert after < before / 2
    torch.testing.assert_close(gradients, expected)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_overfitting_recovers_the_moderate_cars_of_real_frames(recipe, samples, tmp_path):
    command = [sys.executable, "-m", "zerotrain", "train", f"configs/{recipe}/overfit.py", "--backend", "torch"]
    subprocess.run([*command, "--data-root", samples("kitti"), "--work-dir", tmp_path / "run"], cwd=REPO, check=True)
    lines = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert [line for line in lines if line["split"] == "val"][-1]["Car/3d/moderate/recall"] >= 80
