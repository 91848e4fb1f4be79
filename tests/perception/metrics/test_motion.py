"""Worked examples of Waymo's definitions. Agents stand at the origin and face +x."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from zerotrain.perception.metrics.motion import MotionMetrics
from zerotrain.perception.metrics.motion.scoring import Manoeuvre, classify, forecasts_by_scene

TIMES = np.arange(1, 81)[:, None] / 10
HIT = (0, 0)
MISS = (50, 0)


def agent(offsets=(HIT,), scores=None, speed=11.0, end=None, heading=0.0, end_speed=None, kind=1, invalid=()):
    """It moves steadily to `end`, and each mode is the truth plus an offset. `invalid` lists steps, from 1."""
    future = TIMES / 8 * (end or (8 * speed, 0))
    return {
        "trajectories": np.stack([future + offset for offset in offsets]),
        "scores": np.array(scores or np.linspace(0.9, 0.1, len(offsets))),
        "object_type": np.array(kind),
        "velocity": np.array([speed, 0.0]),
        "future": future,
        "future_velocity": np.full((80, 2), (speed if end_speed is None else end_speed, 0.0)),
        "future_heading": np.full(80, heading, float),
        "future_valid": ~np.isin(np.arange(1, 81), invalid),
    }


def batch_of(agents, counts=None):
    batch = {key: torch.from_numpy(np.stack([one[key] for one in agents])) for key in agents[0]}
    return batch | {"targets_per_scene": torch.tensor(counts or [1] * len(agents))}


def evaluate(*agents):
    batch = batch_of(agents)
    return MotionMetrics().compute(MotionMetrics().process(batch, batch))


def test_ade_and_fde_each_take_their_own_best_mode():
    # Mode 0 is off by t metres at t seconds: its mean at 0.5, 1, ... s is 1.75, 2.75 and 4.25. Mode 1 is off by 4.
    result = evaluate(agent([TIMES * (0.6, 0.8), (0, 4)]))
    assert [result[f"vehicle/{seconds}s/minADE"] for seconds in (3, 5, 8)] == pytest.approx([1.75, 2.75, 4])
    assert [result[f"vehicle/{seconds}s/minFDE"] for seconds in (3, 5, 8)] == pytest.approx([3, 4, 4])


def test_only_every_fifth_step_is_scored():
    wild = np.where(np.arange(1, 81)[:, None] % 5, 99.0, 0.0)
    assert evaluate(agent([wild]))["minADE"] == 0


def test_invalid_truth_is_skipped():
    result = evaluate(agent([TIMES * (1, 0)], invalid=[5, 30]), agent(invalid=range(1, 31)))
    assert result["vehicle/3s/minADE"] == pytest.approx((1 + 1.5 + 2 + 2.5) / 4)
    assert [key for key in result if "/3s/" in key] == ["vehicle/3s/minADE"]
    assert result["vehicle/5s/minFDE"] == pytest.approx(2.5)


@pytest.mark.parametrize(("seconds", "lateral"), [(3, 1.0), (5, 1.8), (8, 3.0)])
@pytest.mark.parametrize(("speed", "factor"), [(0.0, 0.5), (1.4, 0.5), (6.2, 0.75), (11.0, 1.0), (30.0, 1.0)])
def test_a_hit_lies_in_a_box_that_grows_with_the_current_speed(seconds, lateral, speed, factor):
    def miss_rate(ahead, left):
        offset = (2 * lateral * factor * ahead, lateral * factor * left)
        return evaluate(agent([offset], speed=speed, end_speed=20.0))[f"vehicle/{seconds}s/miss_rate"]

    assert [miss_rate(0.99, -0.99), miss_rate(-1.01, 0), miss_rate(0, 1.01)] == [0, 1, 1]


def test_the_box_turns_with_the_true_heading_at_the_horizon():
    heading = np.where(np.arange(1, 81) == 30, math.pi / 4, 0)
    assert evaluate(agent([(1.3, 1.3)], heading=heading))["vehicle/3s/miss_rate"] == 0
    assert evaluate(agent([(1.3, -1.3)], heading=heading))["vehicle/3s/miss_rate"] == 1


def test_only_the_first_six_modes_count():
    assert evaluate(agent([MISS] * 5 + [HIT]))["miss_rate"] == 0
    assert evaluate(agent([MISS] * 6 + [HIT], scores=[0.1] * 6 + [0.4]))["miss_rate"] == 1


def test_a_forecast_that_is_not_a_number_is_a_miss():
    result = evaluate(agent([(np.nan, 0)]))
    assert result["miss_rate"] == 1 and result["mAP"] == 0 and math.isnan(result["minFDE"])


@pytest.mark.parametrize(
    ("motion", "expected"),
    [
        (dict(end=(2.9, 0), speed=1.9), Manoeuvre.STATIONARY),
        (dict(end=(3.1, 0), speed=1.9), Manoeuvre.STRAIGHT),
        (dict(end=(2.9, 0), speed=0, end_speed=2.1), Manoeuvre.STRAIGHT),
        (dict(end=(2.9, 0), speed=2.1, end_speed=0), Manoeuvre.STRAIGHT),
        (dict(end=(40, 2.4), heading=math.tau - 0.5), Manoeuvre.STRAIGHT),
        (dict(end=(40, 2.6), heading=0.5), Manoeuvre.STRAIGHT_LEFT),
        (dict(end=(40, -2.6)), Manoeuvre.STRAIGHT_RIGHT),
        (dict(end=(40, -4), invalid=range(41, 81)), Manoeuvre.STRAIGHT),
        (dict(end=(40, 1), heading=0.55), Manoeuvre.LEFT_TURN),
        (dict(end=(20, -20), heading=-1.5), Manoeuvre.RIGHT_TURN),
        (dict(end=(-1, 9), heading=3.1), Manoeuvre.LEFT_U_TURN),
        (dict(end=(-1, -9), heading=-3.1), Manoeuvre.RIGHT_TURN),
    ],
)
def test_manoeuvres(motion, expected):
    batch = batch_of([agent(**motion)])
    assert classify(forecasts_by_scene(batch, batch)[0][0]) == expected


def test_map_counts_a_second_hit_as_wrong_and_soft_map_ignores_it():
    # By score: right, second hit, wrong, right, wrong, wrong. Precision is 1 at recall 1/3, and 2/4 (soft: 2/3) at 2/3.
    result = evaluate(agent([HIT, HIT], [0.8, 0.9]), agent([MISS, HIT], [0.7, 0.6]), agent([MISS, MISS], [0.5, 0.4]))
    assert result["mAP"] == pytest.approx((1 + 2 / 4) / 3)
    assert result["soft_mAP"] == pytest.approx((1 + 2 / 3) / 3)
    assert result["miss_rate"] == pytest.approx(1 / 3)


def test_map_ranks_wrong_ones_first_on_ties_and_averages_buckets():
    straight = [agent([HIT], [0.5]), agent([MISS], [0.5])]
    assert evaluate(*straight)["mAP"] == pytest.approx(1 / 4)
    assert evaluate(*straight, agent([HIT], [0.1], speed=0.0))["mAP"] == pytest.approx((1 / 4 + 1) / 2)


@given(st.lists(st.lists(st.tuples(st.booleans(), st.integers(1, 5)), min_size=3, max_size=3), min_size=1, max_size=6))
def test_map_equals_the_area_found_by_brute_force(agents):
    ranked = []
    for modes in agents:
        best = max((score for hit, score in modes if hit), default=None)
        marks = [(-score, False) for _, score in modes]
        if best:
            marks[marks.index((-best, False))] = (-best, True)
        ranked += marks
    found = np.cumsum([right for _, right in sorted(ranked)])
    best_precisions = [
        max((count / rank for rank, count in enumerate(found, 1) if count >= wanted), default=0)
        for wanted in range(1, len(agents) + 1)
    ]
    given_modes = [agent([HIT if hit else MISS for hit, _ in modes], [s for _, s in modes]) for modes in agents]
    assert evaluate(*given_modes)["mAP"] == pytest.approx(np.mean(best_precisions))


def test_types_are_scored_apart_and_weigh_the_same():
    result = evaluate(agent([(1, 0)]), agent([(3, 0)]), agent([(5, 0)], kind=2), agent([(8, 0)], kind=3), agent(kind=4))
    assert [result[f"{kind}/8s/minFDE"] for kind in ("vehicle", "pedestrian", "cyclist")] == pytest.approx([2, 5, 8])
    assert result["minFDE"] == pytest.approx(5)


def test_a_short_forecast_is_scored_as_far_as_it_reaches():
    short = agent([(0, 1)])
    result = evaluate(short | {"trajectories": short["trajectories"][:, :30]})
    assert {key.split("/")[1] for key in result if "/" in key} == {"3s"}


def test_each_scene_gets_one_record_even_without_targets(caplog):
    batch = batch_of([agent([(1, 0)]), agent([(1, 0)]), agent([(7, 0)])], counts=[2, 0, 1])
    records = MotionMetrics().process(batch, batch)
    assert [MotionMetrics().compute([record]).get("minFDE") for record in records] == [1, None, 7]
    assert "Nothing to score" in caplog.text
