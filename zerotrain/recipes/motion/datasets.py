"""The recipe's data sets. A sample is a scene, with a view for each agent to predict.

The generated scenes are junctions, where each stage of the model has something to learn. The history gives the speed.
The map gives the exits, of which an agent takes one by chance, and the signal. The car behind cannot pass the agent
ahead of it.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from zerotrain.errors import InputError
from zerotrain.perception.datasets.waymo import (
    CURRENT,
    STEP_SECONDS,
    STEPS,
    Lane,
    ObjectType,
    Scene,
    Signal,
    WaymoScenes,
)
from zerotrain.recipes.motion.views import Sample, collate, make_sample

_FOLDERS = {"test": "testing", "val": "validation"}
_SYNTHETIC_VIEW = {"max_agents": 3, "max_lanes": 18}

TIMES = (np.arange(STEPS) - CURRENT) * STEP_SECONDS
FUTURE_TIMES = TIMES.clip(min=0)
# Metres along a route, at which its points lie. The stop line is at 0.
MARKS = np.arange(-60.0, 91.0)
STOP_LINE = int(np.searchsorted(MARKS, 0))
EXIT_DEGREES = ((60, 110), (-15, 15), (-110, -60))
GAP_METRES = 7.0


class _Shards(Dataset[Sample]):
    collate = staticmethod(collate)

    def __init__(
        self, root: str | Path, split: str, records: str, anywhere: bool, max_agents: int, max_lanes: int
    ) -> None:
        _check_at_least(1, max_agents=max_agents, max_lanes=max_lanes)
        self.max_agents = max_agents
        self.max_lanes = max_lanes
        self.scenes = WaymoScenes(root, split, records, anywhere)

    def __len__(self) -> int:
        return len(self.scenes)

    def __getitem__(self, index: int) -> Sample:
        sample = make_sample(self.scenes[index], self.max_agents, self.max_lanes)
        return replace(sample, of_whole_split=self.scenes.is_whole)


class WaymoMotion(_Shards):
    """Waymo Open Motion as downloaded. A view holds the nearest `max_agents` agents and `max_lanes` pieces of lane."""

    def __init__(
        self, root: str, split: str = "training", records: str = "scenario", max_agents: int = 32, max_lanes: int = 256
    ) -> None:
        super().__init__(root, split, records, False, max_agents, max_lanes)

    @classmethod
    def for_inputs(cls, inputs: Path | None, *, root: str, split: str, records: str, **view: int) -> _Shards:
        """A shard, a folder of shards, or the download's own folder for its test split."""
        if inputs is None:
            return cls(root, _FOLDERS[split], records, **view)
        return _Shards(inputs, "testing", records, anywhere=True, **view)


class SyntheticMotion(Dataset[Sample]):
    """Generated junctions. Sets with different seeds share no scene."""

    collate = staticmethod(collate)

    def __init__(self, scenes: int = 10_000, seed: int = 0) -> None:
        _check_at_least(1, scenes=scenes)
        _check_at_least(0, seed=seed)
        self.scenes = scenes
        self.seed = seed

    @classmethod
    def for_inputs(cls, inputs: Path | None, **settings: Any) -> Dataset[Sample]:
        if inputs is None:
            return cls(**settings)
        return _Shards(inputs, "testing", "scenario", anywhere=True, **_SYNTHETIC_VIEW)

    def __len__(self) -> int:
        return self.scenes

    def __getitem__(self, index: int) -> Sample:
        number = range(self.scenes)[index]
        scene = junction_scene(f"junction-{self.seed}-{number:05d}", np.random.default_rng([self.seed, number]))
        return make_sample(scene, **_SYNTHETIC_VIEW)


def _check_at_least(least: int, **arguments: int) -> None:
    for name, value in arguments.items():
        if value < least:
            raise InputError(f"The data set's {name} is {value}. Use {least} or more.")


def junction_scene(name: str, rng: np.random.Generator) -> Scene:
    """A car or cyclist, a car behind it, and a pedestrian. Points in the plane are complex numbers here."""
    exits = rng.permutation(len(EXIT_DEGREES))[: rng.integers(1, len(EXIT_DEGREES) + 1)]
    routes = [_route(np.radians(rng.uniform(*EXIT_DEGREES[side])), rng.uniform(15, 35)) for side in exits]
    signal = Signal.STOP if rng.random() < 0.25 else Signal.GO

    cycling = rng.random() < 0.25
    start = rng.uniform(-25, -10)
    speed = rng.uniform(3, 6) if cycling else rng.uniform(4, 11)
    if signal is Signal.STOP:
        leader = _progress(start, speed, final_speed=0, seconds=-start / speed)
    else:
        leader = _progress(start, speed, final_speed=5 if cycling else 9, seconds=3)
    follower = _progress(start - rng.uniform(12, 22), rng.uniform(4, 11), final_speed=9, seconds=3)
    follower = -np.logaddexp(-follower, GAP_METRES - leader)  # a smooth minimum
    paths = [np.interp(progress, MARKS, routes[rng.integers(len(routes))]) for progress in (leader, follower)]
    paths.append(_walk(rng))

    rotation = np.exp(1j * rng.uniform(-np.pi, np.pi))
    shift = complex(*rng.uniform(-10_000, 10_000, 2))
    position = np.stack(paths) * rotation + shift
    # Backward differences, so that the current velocity tells nothing of the future.
    velocity = np.diff(position, prepend=2 * position[:, :1] - position[:, 1:2]) / STEP_SECONDS
    lanes = [Lane(_xy(routes[0][: STOP_LINE + 1] * rotation + shift))]
    lanes += [Lane(_xy(route[STOP_LINE:] * rotation + shift), signal=signal) for route in routes]
    types = [ObjectType.CYCLIST if cycling else ObjectType.VEHICLE, ObjectType.VEHICLE, ObjectType.PEDESTRIAN]
    return Scene(
        id=name,
        position=_xy(position),
        velocity=_xy(velocity),
        heading=np.angle(velocity),
        valid=np.ones(position.shape, bool),
        object_type=np.array(types, np.int64),
        targets=[0, 1, 2] if rng.random() < 0.5 else [0, 1],
        lanes=lanes,
    )


def _route(angle: float, bend_metres: float) -> np.ndarray:
    """Straight up to the stop line, through a bend, and straight on."""
    points = np.exp(1j * angle * np.clip(MARKS / bend_metres, 0, 1)).cumsum()
    return points - points[STOP_LINE]


def _progress(start: float, speed: float, final_speed: float, seconds: float) -> np.ndarray:
    """Metres along a route. The speed is steady until now, and then eases to the final one."""
    easing = FUTURE_TIMES + seconds * np.expm1(-FUTURE_TIMES / seconds)
    return start + speed * TIMES + (final_speed - speed) * easing


def _walk(rng: np.random.Generator) -> np.ndarray:
    """Along the pavement, and then perhaps across the road."""
    crosses = rng.random() < 0.5
    final_bearing = np.pi / 2 if crosses else 0.0
    bearing = final_bearing * np.clip(FUTURE_TIMES / 2, 0, 1)
    start = complex(rng.uniform(-12, -4), -4)
    speed = rng.uniform(1, 1.8)
    return start + (speed * STEP_SECONDS * np.exp(1j * bearing)).cumsum()


def _xy(points: np.ndarray) -> np.ndarray:
    return np.stack([points.real, points.imag], axis=-1)
