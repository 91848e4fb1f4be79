import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from zerotrain.errors import InputError
from zerotrain.perception.datasets.kitti import SyntheticKitti
from zerotrain.perception.ops.point_search import farthest_point_sample
from zerotrain.recipes.ssd3d import SSD3D
from zerotrain.recipes.ssd3d.head import Candidates, encode_heading
from zerotrain.recipes.ssd3d.layers import Ball, Neighbourhoods, take
from zerotrain.recipes.ssd3d.losses import detection_losses

BOX = [20.0, 5, -1, 4, 2, 2, math.pi / 2]


def make_batch(num_points=300):
    data = SyntheticKitti(point_range=(50, -10, -3, 70, 10, 1), num_points=num_points)
    return data.collate([data[0], data[1]])


def candidates(positions, box=BOX):
    """Candidates that have not moved from their seeds, and that all predict `box` exactly."""
    box = torch.tensor(box).expand(1, len(positions), 7)
    positions = torch.tensor([positions])
    bins, residuals = encode_heading(box[..., 6])
    chosen = torch.nn.functional.one_hot(bins, 12)
    zeros = torch.zeros_like(positions)
    offsets = box[..., :3] - positions
    return Candidates(
        positions,
        zeros,
        positions,
        zeros[..., :1],
        offsets,
        box[..., 3:6] / 2,
        50.0 * chosen,
        residuals[..., None] * chosen,
    )


@given(st.floats(-7, 7))
def test_a_heading_survives_encoding(yaw):
    bins, residuals = encode_heading(torch.tensor([yaw]))
    assert abs(residuals) <= 0.5001
    found = candidates([[0.0, 0, 0]], [*BOX[:6], yaw]).boxes(bins[None])[0, 0].tolist()
    assert found[:6] == BOX[:6]
    assert math.remainder(found[6] - yaw, 2 * math.pi) == pytest.approx(0, abs=1e-5)


def test_the_seven_losses_on_a_worked_example():
    # The box is turned by 90 degrees. One candidate is 1 m from its centre along its length; one is just outside its
    # side, but within the margin for seeds; one is far away.
    found = candidates([[20.0, 6, -1], [21.03, 5, -1], [0, 0, 0]])
    found.class_logits = found.class_logits + 2
    found.offsets[0, 0, 0] += 0.5
    found.half_sizes[0, 0, 2] += 0.25
    found.bin_logits[0, 0] = 0
    found.residuals[0, 0, 4] = 9

    losses = detection_losses(found, [torch.tensor([BOX])], [torch.tensor([0])])

    target = (1 / 3) ** (1 / 3)
    assert {name: value.item() for name, value in losses.items()} == pytest.approx(
        {
            "centreness_loss": math.log(1 + math.exp(2)) - 2 * target / 3,
            "centre_loss": 0.5**2 / 2,
            "size_loss": 0.25**2 / 2,
            "bin_loss": math.log(12),
            "residual_loss": 0,
            "corner_loss": 8 * (0.5**2 + 0.25**2) / 2,
            "shift_loss": (0.5 + 0.53) / 2,
            "positives": 1,
        },
        abs=1e-4,
    )


def test_a_candidate_takes_its_first_box_and_is_ignored_far_from_the_top_centre():
    long_box = [20.0, 5, -1, 30, 2, 2, math.pi / 2]
    found = candidates([[20.0, 5, -1], [20, 17, -1]])
    found.class_logits = torch.tensor([[[0.0], [30.0]]])
    found.residuals[0, 0, 3] = 0.2
    losses = detection_losses(found, [torch.tensor([BOX, long_box])], [torch.tensor([0, 0])])
    assert (losses["positives"], losses["size_loss"]) == (1, 0)
    assert losses["centreness_loss"].item() == pytest.approx(math.log(2), abs=1e-4)
    assert losses["residual_loss"].item() == pytest.approx(0.02, abs=1e-4)


def test_shells_pool_what_a_loop_over_the_points_pools():
    torch.manual_seed(0)
    group = Neighbourhoods(2, [Ball(0.3, 3, (4, 5)), Ball(0.6, 4, (6,))], shells=True).eval()
    xyz = torch.rand(2, 30, 3)
    features = torch.rand(2, 30, 2)
    pooled = group(xyz, features, xyz[:, :4])
    for cloud in range(2):
        for centre in range(4):
            offsets = xyz[cloud] - xyz[cloud, centre]
            expected = []
            for branch, inner, ball in zip(group.branches, (0, 0.3), group.balls, strict=True):
                hits = [i for i in range(30) if i == centre or inner <= offsets[i].norm() < ball.radius]
                rows = torch.cat([offsets, features[cloud]], dim=1)[hits[: ball.neighbours]]
                expected.append(branch.layers(rows).relu().amax(dim=0))
            torch.testing.assert_close(pooled[cloud, centre], torch.cat(expected))


def test_the_levels_sample_by_distance_and_by_features():
    model = SSD3D(samples=(64, 16, 4))
    seen = []
    for level in model.backbone.levels:
        level.register_forward_pre_hook(lambda _, given: seen.append(given))
    with torch.no_grad():
        model(make_batch())
    (xyz1, _, chosen1), (xyz2, features2, chosen2), (xyz3, features3, chosen3) = seen

    assert torch.equal(chosen1, farthest_point_sample(xyz1, 64))
    assert torch.equal(xyz2, take(xyz1, chosen1))
    assert torch.equal(chosen2[:, :16], farthest_point_sample(torch.cat([xyz2, features2], dim=2), 16))
    assert torch.equal(chosen2[:, 16:], farthest_point_sample(xyz2, 16))
    assert not torch.equal(chosen2[:, :16], chosen2[:, 16:])
    assert torch.equal(chosen3[:, :4], farthest_point_sample(torch.cat([xyz3, features3], dim=2)[:, :16], 4))
    assert torch.equal(chosen3[:, 4:], 16 + farthest_point_sample(xyz3[:, 16:], 4))


@pytest.mark.parametrize(("dtype", "half_weights"), [(torch.bfloat16, True), (torch.float16, False)])
def test_first_level_samples_and_groups_do_not_change_with_precision(dtype, half_weights):
    model = SSD3D(samples=(64, 4, 2))
    seen = []
    for branch in model.backbone.levels[0].group.branches:
        branch.register_forward_pre_hook(lambda _, given: seen.append(given[2:]))
    with torch.no_grad():
        model(make_batch())
        with torch.autocast("cpu", dtype):
            (model.to(dtype) if half_weights else model)(make_batch())
    torch.testing.assert_close(seen[3:], seen[:3], rtol=0, atol=0)


def test_the_published_counts_cope_with_few_points():
    with torch.no_grad():
        assert SSD3D()(make_batch(num_points=12))["centreness_loss"].isfinite()


def test_cars_parked_at_an_angle_are_all_kept_and_a_second_box_on_one_is_not(monkeypatch):
    found = candidates([[0.0, 0, 0]] * 4, [0.0, 0, 0, 4.4, 1.8, 1.6, math.pi / 4])
    found.offsets = torch.tensor([[[0.0, 0, 0], [1.5, -1.5, 0], [3, -3, 0], [0.3, 0.3, 0]]])
    found.class_logits = torch.tensor([[[1.0], [2.0], [0.0], [0.5]]])
    model = SSD3D()
    monkeypatch.setattr(model.head, "forward", lambda *_: found)
    [kept] = model.predict(make_batch(num_points=12))
    assert kept.boxes[:, 0].tolist() == pytest.approx([1.5, 0, 3])
    assert kept.scores.tolist() == pytest.approx(torch.tensor([2.0, 1, 0]).sigmoid().tolist())


def test_clouds_of_different_sizes_are_refused():
    with pytest.raises(InputError, match="Set num_points"):
        SSD3D()(dict(points=[torch.zeros(9, 4), torch.zeros(8, 4)]))


@pytest.mark.parametrize("keys", [{}, {"nms_per_class": True}])
def test_suppression_is_within_each_class(monkeypatch, keys):
    found = candidates([[0.0, 0, 0]] * 3)
    found.class_logits = torch.tensor([[[1.0, 0], [0, 3], [0, 2]]])
    model = SSD3D(num_classes=2, **keys)
    monkeypatch.setattr(model.head, "forward", lambda *_: found)
    [kept] = model.predict(dict(points=make_batch(num_points=12)["points"]))
    assert (kept.labels.tolist(), kept.boxes.tolist()) == ([1, 0], [pytest.approx(BOX)] * 2)


def test_suppression_across_classes_is_refused():
    with pytest.raises(InputError, match=r"Leave out model\.nms_per_class"):
        SSD3D(nms_per_class=False)


def test_the_first_weights_of_a_short_run_favour_the_offsets_and_give_boxes_of_a_cars_size():
    torch.manual_seed(0)
    model = SSD3D(samples=(64, 16, 8), init="short_run")
    for branch in model.head.group.branches:
        squares = branch.layers[0].weight.square()
        assert squares[:, :3].sum() > squares[:, 3:].sum()
    sizes = model.predict(make_batch())[0].boxes[:, 3:6]
    assert sizes.mean(dim=0).tolist() == pytest.approx([3.9, 1.6, 1.56], abs=0.2)


def test_the_published_first_weights():
    torch.manual_seed(0)
    layers = {name: each for name, each in SSD3D().named_modules() if isinstance(each, torch.nn.Linear)}
    for name in ("head.shift.3", "head.classify.3", "head.regress.3"):
        output = layers.pop(name)
        assert output.weight.abs().max() <= 128**-0.5 and output.bias.all()
    assert len(layers) == 41
    for layer in layers.values():
        error = 4 / math.sqrt(2 * layer.weight.numel())
        assert layer.weight.std().item() == pytest.approx(math.sqrt(2 / layer.out_features), rel=error)
        assert not layer.bias.any()
