import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from matplotlib.image import imread
from shapely import LineString, Point

from tests.perception.datasets.waymo.records import scenario, write_shard
from zerotrain.errors import InputError
from zerotrain.perception.datasets.waymo import Lane, Signal
from zerotrain.perception.metrics.motion import MotionMetrics
from zerotrain.perception.metrics.motion.drawing import draw_scene
from zerotrain.perception.metrics.motion.scoring import forecasts_by_scene
from zerotrain.recipes.motion import MotionTransformer, SyntheticMotion, WaymoMotion
from zerotrain.recipes.motion.datasets import junction_scene
from zerotrain.recipes.motion.views import Sample, collate, lane_pieces, make_sample


def test_a_view_worked_by_hand_far_from_the_origin(tmp_path):
    """The target drives north at 10 m/s, where float32 has steps of 0.5 m."""
    x = 5e6 + 0.123
    y = -7e6 + 0.456
    target = [(x, y + step - 10, 0, 10, np.pi / 2, step not in (0, 90)) for step in range(91)]
    far, near, gone = ([(x - left, y + 0.01, 0, 0, 0, valid)] * 91 for left, valid in [(30, 1), (2.02, 1), (1, 0)])
    lanes = [(1, 2, [(x, y - 60), (x, y - 50)]), (2, 3, [(x + 0.03, y + 20), (x + 0.03, y + 29)])]
    tracks = [(1, far), (3, target), (2, near), (1, gone)]
    write_shard(tmp_path / "training/a.tfrecord", [scenario("a", tracks, [1], lanes=lanes, lights=[(2, 4)])])
    (view,) = WaymoMotion(str(tmp_path), max_agents=2, max_lanes=1)[0].views
    np.testing.assert_allclose(view["position"], [[0, 0], [0.01, 2.02]], atol=1e-5)
    np.testing.assert_allclose(view["history"][0], [[0, 0, 0, 0]] + [[1, 0, 3, 1]] * 10, atol=1e-5)
    np.testing.assert_allclose(view["lanes"], [[[20 + step, -0.03, 1, 1, 0] for step in range(10)]], atol=1e-5)
    np.testing.assert_allclose(view["future"][:79], [[step, 0] for step in range(1, 80)], atol=1e-5)
    assert view["future_valid"].tolist() == [True] * 79 + [False]


@given(seed=st.integers(0, 999), angle=st.floats(-4, 4), shift=st.floats(-1e7, 1e7))
def test_views_do_not_depend_on_the_world_frame(seed, angle, shift):
    scene = junction_scene("a", np.random.default_rng(seed))
    scene = replace(scene, lanes=[Lane(scene.lanes[-1].points[:19])])  # one piece, since near ties may swap
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    moved = replace(
        scene,
        position=scene.position @ turn + shift,
        velocity=scene.velocity @ turn,
        heading=scene.heading + angle,
        lanes=[Lane(lane.points @ turn + shift) for lane in scene.lanes],
    )
    for view, other in zip(make_sample(scene, 3, 9).views, make_sample(moved, 3, 9).views, strict=True):
        for key in view:
            np.testing.assert_allclose(other[key], view[key], atol=1e-4, err_msg=key)


@given(st.lists(st.tuples(st.integers(-50, 50), st.integers(-50, 50)), min_size=1, max_size=6))
def test_pieces_are_evenly_spaced_along_the_whole_lane(points):
    pieces = lane_pieces([Lane(np.array(points, float), signal=Signal.GO)])
    line = LineString(points + points[-1:])
    assert (len(pieces) - 1) * 20 <= line.length + 1e-9 and line.length <= len(pieces) * 20 + 1e-9
    for (piece, step), _ in np.ndenumerate(pieces[..., 0]):
        expected = line.interpolate((piece + step / 9) / len(pieces) * line.length)
        assert Point(pieces[piece, step, :2]).distance(expected) < 1e-6
    assert (pieces[..., 2:] == (0, 0, 1)).all()


def test_generated_scenes_depend_on_seed_and_index_alone():
    def future(seed, index):
        return pickle.loads(pickle.dumps(SyntheticMotion(4, seed)))[index].views[0]["future"].tobytes()

    assert future(0, 1) == future(0, 1)
    assert len({future(seed, index) for seed in range(2) for index in range(4)}) == 8


@given(st.integers(0, 9999))
def test_generated_traffic_keeps_to_lanes_and_stops_at_red(seed):
    scene = junction_scene("a", np.random.default_rng(seed))
    lanes = [LineString(lane.points) for lane in scene.lanes]
    red = scene.lanes[-1].signal is Signal.STOP
    for end in scene.position[:2, -1]:
        assert min(lane.distance(Point(end)) for lane in (lanes[:1] if red else lanes[1:])) < 1e-6
    assert np.linalg.norm(scene.velocity, axis=-1).max() < 11.01


def test_the_known_constant_velocity_errors_come_through_views_and_metric(samples):
    batch = collate([WaymoMotion(str(samples("waymo")), "validation")[0]])
    held = batch["velocity"][:, None, None] * torch.arange(1, 81)[:, None] / 10
    metric = MotionMetrics()
    result = metric.compute(metric.process({"trajectories": held, "scores": torch.ones(3, 1)}, batch))
    # Track 43 is not valid at 8 s, which leaves the pedestrian 72 and the vehicle 42.
    for measure in ("minFDE", "constant_velocity_FDE"):
        assert result[f"pedestrian/8s/{measure}"] == pytest.approx(1.7321, abs=1e-4)
        assert result[f"vehicle/8s/{measure}"] == pytest.approx(9.6084, abs=1e-4)


def test_both_real_kinds_and_bare_scenes_train_in_one_batch(samples, tmp_path):
    write_shard(tmp_path / "testing/a.tfrecord", [scenario("no map or future"), scenario("no targets", targets=[])])
    real = [WaymoMotion(str(samples("waymo")), "validation", records) for records in ("scenario", "tf_example")]
    batch = collate([*(pickle.loads(pickle.dumps(data))[0] for data in real), *WaymoMotion(str(tmp_path), "testing")])
    assert batch["targets_per_scene"].tolist() == [3, 8, 1, 0]
    assert batch["history"].shape == (12, 32, 11, 4) and batch["lanes"].shape == (12, 256, 10, 5)
    model = MotionTransformer(width=16, depth=1)
    assert model.loss_weight(batch) == 11
    losses = model(batch)
    (losses["regression_loss"] + losses["classification_loss"]).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_pictures_show_each_mode_and_the_truth_over_the_lanes(tmp_path):
    sample = replace(SyntheticMotion()[0], scene_id="../a$b")
    batch = collate([Sample("no targets", []), sample])
    with torch.no_grad():
        predictions = MotionTransformer(width=16, depth=1).predict(batch)
    MotionMetrics().draw(predictions, batch, tmp_path / "new")
    (picture,) = (tmp_path / "new").iterdir()
    assert picture.name.startswith("_._a$b-") and imread(picture).std() > 0.05

    figure = Figure()
    draw_scene(figure, "a", forecasts_by_scene(predictions, batch)[1], batch)
    panels = figure.axes
    for panel, view, modes in zip(panels, sample.views, predictions["trajectories"].numpy(), strict=True):
        for path in [*modes, view["future"]]:
            assert any(np.array_equal(line.get_xydata(), path) for line in panel.lines)
        np.testing.assert_array_equal(panel.collections[0].get_segments(), view["lanes"][..., :2])


def test_a_bad_setting_is_named():
    with pytest.raises(InputError, match="max_lanes is 0"):
        WaymoMotion("anywhere", max_lanes=0)
    with pytest.raises(InputError, match="seed is -1"):
        SyntheticMotion(seed=-1)
