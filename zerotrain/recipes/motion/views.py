"""A view is a scene as one target sees it: the target is agent 0, stands at the origin and faces +x."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from zerotrain.perception.datasets.waymo import CURRENT, STEP_SECONDS, STEPS, Lane, Scene, Signal

HISTORY_VALUES = 4  # velocity in metres a step (2), object type, 1; all zero where the state is not valid
LANE_ATTRIBUTES = 3  # for bikes, signal says stop, signal says go
PIECE_POINTS = 10
PIECE_METRES = 20.0
LOOK_AHEAD_SECONDS = 3.0

View = dict[str, np.ndarray]


@dataclass(frozen=True)
class Sample:
    """One scene: a view for each of its targets. A submission also needs their ids, and their x, y and heading."""

    scene_id: str
    views: list[View]
    track_ids: Sequence[int] = ()
    poses: Sequence[Sequence[float]] = ()
    of_whole_split: bool = True


def make_sample(scene: Scene, max_agents: int, max_lanes: int) -> Sample:
    pieces = lane_pieces(scene.lanes)
    views = [_view(scene, target, pieces, max_agents, max_lanes) for target in scene.targets]
    ids = [target if scene.track_ids is None else int(scene.track_ids[target]) for target in scene.targets]
    poses = np.column_stack([scene.position[scene.targets, CURRENT], scene.heading[scene.targets, CURRENT]])
    return Sample(scene.id, views, ids, poses.tolist())


def collate(samples: Sequence[Sample]) -> dict[str, Any]:
    """Stack all views, with agents and lanes padded to the longest."""
    # Every rank must run the model, so a batch without targets gets one view with no known future.
    views = [view for sample in samples for view in sample.views] or _empty_views()
    batch: dict[str, Any] = {
        "scene_id": [sample.scene_id for sample in samples],
        "whole_split": all(sample.of_whole_split for sample in samples),
        "targets_per_scene": torch.tensor([len(sample.views) for sample in samples]),
    }
    if all(len(sample.poses) == len(sample.views) for sample in samples):
        batch["track_id"] = [track for sample in samples for track in sample.track_ids]
        batch["pose"] = [pose for sample in samples for pose in sample.poses]
    for key in views[0]:
        tensors = [torch.from_numpy(view[key]) for view in views]
        if tensors[0].ndim:
            batch[key] = pad_sequence(tensors, batch_first=True)
        else:
            batch[key] = torch.stack(tensors)
    return batch


def lane_pieces(lanes: Sequence[Lane]) -> np.ndarray:
    """Cut each lane into equal pieces of evenly spaced points: (pieces, PIECE_POINTS, x, y and the attributes)."""
    pieces = [np.empty((0, PIECE_POINTS, 2 + LANE_ATTRIBUTES))]
    for lane in lanes:
        travelled = np.concatenate([[0], np.hypot(*np.diff(lane.points, axis=0).T).cumsum()])
        count = max(math.ceil(travelled[-1] / PIECE_METRES), 1)
        stops = (np.arange(count)[:, None] + np.arange(PIECE_POINTS) / (PIECE_POINTS - 1)) * travelled[-1] / count
        piece = np.empty((count, *pieces[0].shape[1:]))
        for axis in range(2):
            piece[..., axis] = np.interp(stops, travelled, lane.points[:, axis])
        piece[..., 2:] = lane.for_bikes, lane.signal is Signal.STOP, lane.signal is Signal.GO
        pieces.append(piece)
    return np.concatenate(pieces)


def _view(scene: Scene, target: int, pieces: np.ndarray, max_agents: int, max_lanes: int) -> View:
    origin = scene.position[target, CURRENT]
    heading = scene.heading[target, CURRENT]
    rotation = np.array([[math.cos(heading), -math.sin(heading)], [math.sin(heading), math.cos(heading)]])
    past = slice(CURRENT + 1)
    future = slice(CURRENT + 1, None)

    position = (scene.position[:, CURRENT] - origin) @ rotation
    by_distance = np.argsort(np.hypot(*position.T), kind="stable")
    others = by_distance[scene.valid[by_distance, CURRENT] & (by_distance != target)]
    agents = np.concatenate([[target], others])[:max_agents]
    history = np.ones((len(agents), CURRENT + 1, HISTORY_VALUES))
    history[..., :2] = scene.velocity[agents, past] @ rotation * STEP_SECONDS
    history[..., 2] = scene.object_type[agents, None]

    ahead = origin + scene.velocity[target, CURRENT] * LOOK_AHEAD_SECONDS
    squared_distances = np.square(pieces[..., :2] - ahead).sum(axis=-1).min(axis=1)
    lanes = pieces[np.argsort(squared_distances, kind="stable")[:max_lanes]]
    lanes[..., :2] = (lanes[..., :2] - origin) @ rotation
    if not len(lanes):  # attention needs something to look at
        lanes = np.zeros((1, *pieces.shape[1:]))

    known = scene.valid[target, future]
    # World coordinates run to kilometres, so they leave float64 only now that they are centred.
    measures = {
        "history": history * scene.valid[agents, past, None],
        "position": position[agents],
        "lanes": lanes,
        "velocity": scene.velocity[target, CURRENT] @ rotation,
        "future": (scene.position[target, future] - origin) @ rotation * known[:, None],
        "future_velocity": scene.velocity[target, future] @ rotation,
        "future_heading": (scene.heading[target, future] - heading) * known,
    }
    return {key: values.astype(np.float32) for key, values in measures.items()} | {
        "agent_valid": np.ones(len(agents), bool),
        "lane_valid": np.ones(len(lanes), bool),
        "future_valid": known.copy(),
        "object_type": np.array(scene.object_type[target]),
    }


def _empty_views() -> list[View]:
    still = np.zeros((1, STEPS, 2))
    scene = Scene(
        id="",
        position=still,
        velocity=still,
        heading=still[..., 0],
        valid=np.zeros((1, STEPS), bool),
        object_type=np.zeros(1, np.int64),
        targets=[0],
        lanes=[],
    )
    return make_sample(scene, max_agents=1, max_lanes=1).views
