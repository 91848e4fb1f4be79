"""What 3DSSD and PointPillars both promise the trainer."""

import functools

import pytest
import torch

from tests.perception.layers.plain import as_plain, scramble_norms
from tests.sampling import in_ci
from zerotrain.errors import InputError
from zerotrain.perception.datasets.kitti import Kitti, SyntheticKitti
from zerotrain.recipes.pointpillars import PointPillars
from zerotrain.recipes.pointpillars import model as pillars
from zerotrain.recipes.ssd3d import SSD3D, backbone, layers

RANGE = (4, -5.12, -3, 14.24, 5.12, 1)
SMALL = {
    "3dssd": functools.partial(SSD3D, samples=(64, 8, 4)),
    "pointpillars": functools.partial(PointPillars, ["Car"], RANGE, 0.32, score_threshold=0.0),
}
FULL = {
    "3dssd": (SSD3D, dict(num_points=16384)),
    "pointpillars": (PointPillars, dict(classes=["Car", "Pedestrian", "Cyclist"])),
}
SEARCHES = [(backbone, "farthest_point_sample"), (layers, "ball_query"), (pillars, "make_pillars"), (pillars, "match")]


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
    model = SMALL[recipe]()
    calls = []
    for name, module in model.named_modules():
        module.register_forward_pre_hook(lambda *_, name=name: calls.append(name))
    total(model(make_batch())).backward()
    usual = calls.copy()
    calls[:] = []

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
    model = SMALL[recipe]()
    batch = make_batch()
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        losses = model(batch)
        found = model.eval().predict(batch)[0]
    assert {value.dtype for value in [*losses.values(), found.boxes, found.scores]} == {torch.float32}
    assert total(losses).isfinite()
    assert not torch.equal(found.boxes[:, 0], found.boxes[:, 0].bfloat16().float())


def test_other_classes_in_the_data_are_refused(recipe):
    with pytest.raises(InputError, match=r"model\.\w*classes=.*but the data has \['Car', 'Cyclist'\]"):
        SMALL[recipe]()({**make_batch(), "classes": [["Car", "Cyclist"]] * 2})


@pytest.fixture
def gradient_of(monkeypatch):
    """A model's whole gradient. Each call gets the first one's points, groups and matches, which rounding could tip."""
    tape = []
    place = [0]

    def replayed(search):
        def run(*arguments):
            if place[0] == len(tape):
                tape.append(search(*arguments))
            place[0] += 1
            return tape[place[0] - 1]

        return run

    for module, name in SEARCHES:
        monkeypatch.setattr(module, name, replayed(getattr(module, name)))

    def gradient(model, batch):
        place[0] = 0
        dtype = next(model.parameters()).dtype
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "float", lambda tensor: tensor.to(dtype))
            loss = total(model(batch | dict(boxes=[boxes.to(dtype) for boxes in batch["boxes"]])))
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])

    return gradient


def test_the_gradient_and_the_statistics_are_the_plain_forms(recipe, gradient_of):
    model = scramble_norms(SMALL[recipe]().double())
    batch = make_batch()
    plain = as_plain(model)
    torch.testing.assert_close(gradient_of(model, batch), gradient_of(plain, batch), rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("frames", [in_ci(["000142"]), ["000007", "000217"]])
def test_the_full_size_gradient_in_fp32_is_within_a_hundredth_of_fp64(recipe, frames, samples, gradient_of):
    model, arguments = FULL[recipe]
    model = model()
    data = Kitti(samples("kitti"), frames=frames, **arguments)
    batch = Kitti.collate([data[index] for index in range(len(frames))])
    ours = gradient_of(model, batch)
    plain = gradient_of(as_plain(model), batch)
    exact = gradient_of(as_plain(model).double(), batch)
    errors = [float((gradient - exact).norm() / exact.norm()) for gradient in (ours, plain)]
    print(f"{recipe}, {len(frames)} frames: {errors[0]:.2%} off, and the plain form {errors[1]:.2%}")
    assert errors[0] < 0.01
