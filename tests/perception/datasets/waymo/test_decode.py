import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.perception.datasets.waymo.records import example, example_features, scenario
from zerotrain.perception.datasets.waymo import Signal
from zerotrain.perception.datasets.waymo.decode import decode_example, decode_scenario
from zerotrain.perception.datasets.waymo.messages import MalformedRecordError

LANES = [(7, 2, [(0.0, 1.0), (2.0, 3.0)]), (9, 3, [(4.0, 5.0)]), (300, 1, [(6.0, 7.0), (8.0, 9.0), (9.0, 9.0)])]
LIGHTS = [(7, 6), (300, 5)]


def content(steps=91, seed=0):
    """Arguments for both writers. Every number is exact in float32."""
    states = np.random.default_rng(seed).integers(-999, 999, (3, steps, 6)) / 4
    states[..., 5] = states[..., 5] > -100
    states[:, 10, 5] = 1
    tracks = list(zip((1, 2, 3), states, strict=True))
    return dict(name="abc", tracks=tracks, targets=[0, 2], lanes=LANES, lights=LIGHTS), states


@given(seed=st.integers(0, 999), steps=st.sampled_from([11, 91]), as_example=st.booleans())
def test_both_kinds_of_record_give_what_was_written(seed, steps, as_example):
    written, states = content(steps, seed)
    scene = decode_example(example(example_features(**written))) if as_example else decode_scenario(scenario(**written))
    expected = np.zeros((3, 91, 6))
    expected[:, :steps] = states * states[..., 5:]
    np.testing.assert_array_equal(np.dstack([scene.position, scene.velocity, scene.heading, scene.valid]), expected)
    assert (scene.id, scene.targets, scene.object_type.tolist()) == ("abc", [0, 2], [1, 2, 3])
    assert [list(map(tuple, lane.points)) for lane in scene.lanes] == [points for _, _, points in LANES]
    assert [lane.for_bikes for lane in scene.lanes] == [False, True, False]
    assert [lane.signal for lane in scene.lanes] == [Signal.GO, Signal.NONE, Signal.STOP]


@pytest.mark.parametrize(("now", "steps"), [(3, 20), (10, 199), (150, 199)])
def test_other_lengths_are_laid_around_the_current_step(now, steps):
    scene = decode_scenario(scenario(tracks=[(1, [(step, 0, 0, 0, 0, 1) for step in range(steps)])], now=now))
    recorded = np.arange(91) - 10 + now
    np.testing.assert_array_equal(scene.valid[0], (recorded >= 0) & (recorded < steps))
    np.testing.assert_array_equal(scene.position[0, :, 0], recorded * scene.valid[0])


def test_road_lines_are_not_lanes():
    written, _ = content()
    features = example_features(**written | dict(lanes=[(1, 6, [(0.0, 0.0), (1.0, 1.0)])]))
    assert decode_example(example(features)).lanes == []


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (dict(targets=[1]), "track 1, and has 1 tracks"),
        (dict(targets=[-1]), "track -1"),
        (dict(now=11), "current step is 11"),
        (dict(tracks=[(1, [(0, 0, 0, 0, 0, 0)] * 11)]), "no valid state at the current step"),
        (dict(tracks=[(1, [(np.nan, 0, 0, 0, 0, 1)] * 11)]), "not finite"),
        (dict(lanes=[(1, 1, [(np.inf, 0)])]), "not finite"),
    ],
)
def test_a_scenario_that_makes_no_sense_is_refused(fault, message):
    with pytest.raises(MalformedRecordError, match=message):
        decode_scenario(scenario(**fault))


def test_a_missing_or_short_feature_is_named():
    features = example_features(**content()[0])
    with pytest.raises(MalformedRecordError, match="state/past/x has 2 values, not 30"):
        decode_example(example(features | {"state/past/x": [0.0, 1.0]}))
    del features["roadgraph_samples/xyz"]
    with pytest.raises(MalformedRecordError, match="no feature roadgraph_samples/xyz"):
        decode_example(example(features))


@given(payload=st.binary(max_size=30), decode=st.sampled_from([decode_scenario, decode_example]))
def test_other_bytes_are_refused_without_a_crash(payload, decode):
    with pytest.raises(MalformedRecordError):
        decode(payload)
