"""What both kinds of record are read into."""

from dataclasses import dataclass
from enum import Enum, IntEnum

import numpy as np

STEP_SECONDS = 0.1
CURRENT = 10
FUTURE_STEPS = 80
STEPS = CURRENT + 1 + FUTURE_STEPS


class ObjectType(IntEnum):
    """The kinds of agent that are scored, under Waymo's numbers."""

    VEHICLE = 1
    PEDESTRIAN = 2
    CYCLIST = 3


class Signal(Enum):
    """What a lane's traffic light shows at the current step. Amber counts as stop."""

    NONE = 0
    STOP = 1
    GO = 2


@dataclass(frozen=True)
class Lane:
    """A centre line, as (points, 2) float64 world coordinates in driving order."""

    points: np.ndarray
    for_bikes: bool = False
    signal: Signal = Signal.NONE


@dataclass(frozen=True)
class Scene:
    """Nine seconds of traffic in float64 world coordinates. States that are not valid hold zeros."""

    id: str
    position: np.ndarray  # (tracks, STEPS, 2), metres
    velocity: np.ndarray  # (tracks, STEPS, 2), metres a second
    heading: np.ndarray  # (tracks, STEPS), radians
    valid: np.ndarray  # (tracks, STEPS)
    object_type: np.ndarray  # (tracks,)
    targets: list[int]  # the tracks to predict, each valid at the current step
    lanes: list[Lane]
    track_ids: np.ndarray | None = None  # (tracks,), as a submission names them; by default their indices
