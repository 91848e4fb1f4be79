"""Waymo's definitions: what one forecast scores at each horizon, and the average precision of many."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from zerotrain.perception.datasets.waymo import STEP_SECONDS

SCORED_MODES = 6

# seconds -> the largest (longitudinal, lateral) error of a hit at full speed, in metres
HORIZONS = {3: (2.0, 1.0), 5: (3.6, 1.8), 8: (6.0, 3.0)}
SCORING_STRIDE = 5  # tracks are at 10 Hz, and scoring at 2 Hz

# One agent at one horizon. All but min_ade count only where the truth is valid at the horizon itself.
OUTCOME = np.dtype(
    [
        ("object_type", "i1"),
        ("seconds", "i1"),
        ("manoeuvre", "i1"),
        ("min_ade", "f4"),
        ("valid_at_horizon", "?"),
        ("min_fde", "f4"),
        ("constant_velocity_fde", "f4"),
        ("present", "?", SCORED_MODES),
        ("scores", "f4", SCORED_MODES),  # falling
        ("hits", "?", SCORED_MODES),
    ]
)


@dataclass(frozen=True)
class Forecast:
    """Positions are in the agent's frame: it stands at the origin and faces +x. Steps are 0.1 s, from 0.1 s on."""

    row: int  # in the batch
    trajectories: np.ndarray  # (modes, steps, 2)
    scores: np.ndarray  # (modes,)
    object_type: int
    velocity: np.ndarray  # (2,), at the current step
    future: np.ndarray  # (80, 2)
    future_velocity: np.ndarray  # (80, 2)
    future_heading: np.ndarray  # (80,)
    future_valid: np.ndarray  # (80,)


def forecasts_by_scene(predictions: Mapping[str, Tensor], batch: Mapping[str, Any]) -> list[list[Forecast]]:
    """Split a batch, which has a row for each agent to predict, back into its scenes."""
    predicted = {key: predictions[key][:, :SCORED_MODES].double().cpu().numpy() for key in ("trajectories", "scores")}
    truth_keys = ("object_type", "velocity", "future", "future_velocity", "future_heading", "future_valid")
    columns = predicted | {key: batch[key].cpu().numpy() for key in truth_keys}
    forecasts = (
        Forecast(row=row, **{key: values[row] for key, values in columns.items()})
        for row in range(len(predicted["scores"]))
    )
    return [list(islice(forecasts, count)) for count in batch["targets_per_scene"].tolist()]


class Manoeuvre(IntEnum):
    """The buckets of mAP. Right U-turns count as right turns."""

    STATIONARY = 0
    STRAIGHT = 1
    STRAIGHT_LEFT = 2
    STRAIGHT_RIGHT = 3
    LEFT_TURN = 4
    RIGHT_TURN = 5
    LEFT_U_TURN = 6


def classify(forecast: Forecast) -> Manoeuvre:
    """What the agent really did, from the current state to its last valid one."""
    last = np.flatnonzero(forecast.future_valid)[-1]
    ahead, left = forecast.future[last]
    speed = max(math.hypot(*forecast.velocity), math.hypot(*forecast.future_velocity[last]))
    if speed < 2.0 and math.hypot(ahead, left) < 3.0:
        return Manoeuvre.STATIONARY
    if abs(math.remainder(forecast.future_heading[last], math.tau)) < math.radians(30):
        if abs(left) < 2.5:
            return Manoeuvre.STRAIGHT
        return Manoeuvre.STRAIGHT_RIGHT if left < 0 else Manoeuvre.STRAIGHT_LEFT
    if left < 0:
        return Manoeuvre.RIGHT_TURN
    return Manoeuvre.LEFT_U_TURN if ahead < 0 else Manoeuvre.LEFT_TURN


def score(forecast: Forecast) -> np.ndarray:
    """An OUTCOME for each horizon that the forecast reaches, and up to which some of the truth is valid."""
    order = np.argsort(-forecast.scores, kind="stable")
    modes, steps, _ = forecast.trajectories.shape
    errors = forecast.trajectories[order] - forecast.future[:steps]
    distances = np.linalg.norm(errors, axis=-1)
    tolerance = np.interp(math.hypot(*forecast.velocity), (1.4, 11.0), (0.5, 1.0))

    outcomes = np.zeros(len(HORIZONS), OUTCOME)
    for outcome, (seconds, limits) in zip(outcomes, HORIZONS.items(), strict=True):
        end = round(seconds / STEP_SECONDS) - 1
        scored = [step for step in range(SCORING_STRIDE - 1, end + 1, SCORING_STRIDE) if forecast.future_valid[step]]
        if end >= steps or not scored:
            continue
        cos = math.cos(forecast.future_heading[end])
        sin = math.sin(forecast.future_heading[end])
        along_and_across = errors[:, end] @ np.array([[cos, -sin], [sin, cos]])
        outcome["object_type"] = forecast.object_type
        outcome["seconds"] = seconds
        outcome["manoeuvre"] = classify(forecast)
        outcome["min_ade"] = distances[:, scored].mean(axis=1).min()
        outcome["valid_at_horizon"] = forecast.future_valid[end]
        outcome["min_fde"] = distances[:, end].min()
        outcome["constant_velocity_fde"] = np.linalg.norm(forecast.velocity * seconds - forecast.future[end])
        outcome["present"][:modes] = True
        outcome["scores"][:modes] = forecast.scores[order]
        outcome["hits"][:modes] = (np.abs(along_and_across) <= tolerance * np.array(limits)).all(axis=1)
    return outcomes[outcomes["seconds"] > 0]


def mean_average_precision(outcomes: np.ndarray, soft: bool) -> float:
    """The mean over the manoeuvres that occur. An agent's hits after its first are wrong, or ignored if `soft`."""
    precisions = []
    for manoeuvre in np.unique(outcomes["manoeuvre"]):
        bucket = outcomes[outcomes["manoeuvre"] == manoeuvre]
        repeated = bucket["hits"] & (bucket["hits"].cumsum(axis=1) > 1)
        counted = bucket["present"] & ~repeated if soft else bucket["present"]
        correct = (bucket["hits"] & ~repeated)[counted]
        ranked = correct[np.lexsort((correct, -bucket["scores"][counted]))]  # wrong ones first on ties
        precision = ranked.cumsum() / np.arange(1, len(ranked) + 1)
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        precisions.append(envelope[ranked].sum() / len(bucket))
    return float(np.mean(precisions))
