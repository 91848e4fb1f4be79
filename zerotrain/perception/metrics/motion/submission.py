"""The file that Waymo's motion prediction challenge takes."""

import logging
import tarfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from zerotrain.errors import InputError, require
from zerotrain.perception.datasets.waymo import FUTURE_STEPS
from zerotrain.perception.datasets.waymo.messages import message_classes
from zerotrain.perception.metrics.motion.scoring import Forecast

log = logging.getLogger(__name__)

FILE = "submission.binproto"
ARCHIVE = "submission.tar.gz"
FORECASTS = "forecasts.binproto"
# Every half second, from 0.5 s on.
_STEPS = slice(4, None, 5)
_MOTION_PREDICTION = 1
_USUAL = {"uses_lidar_data": False, "uses_camera_data": False, "uses_public_model_pretraining": False}
_REQUIRED = ("account_name", "unique_method_name", "num_model_parameters")


class Track(NamedTuple):
    """`paths` are (modes, steps, 2) in world coordinates."""

    id: int
    paths: np.ndarray
    scores: np.ndarray


def to_world(forecast: Forecast, track_id: int, pose: Sequence[float]) -> Track:
    """`pose` is the agent's x, y and heading at the current step."""
    x, y, heading = pose
    rotation = np.array([[np.cos(heading), np.sin(heading)], [-np.sin(heading), np.cos(heading)]])
    paths = forecast.trajectories[:, _STEPS] @ rotation + [x, y]
    return Track(track_id, paths.astype(np.float32), forecast.scores)


def header(details: Mapping[str, Any]) -> Any:
    """A submission with no predictions yet."""
    json_format = require("google.protobuf.json_format", "waymo")
    try:
        return json_format.ParseDict(
            {**_USUAL, **details, "submission_type": _MOTION_PREDICTION}, message_classes()["Submission"]()
        )
    except json_format.ParseError as error:
        raise InputError(f"evaluation.metric.submission: {' '.join(str(error).split())}") from None


def write_forecasts(scenes: Iterable[tuple[str, Sequence[Track]]], details: Mapping[str, Any], file: Path) -> None:
    submission = header(details)
    for name, tracks in scenes:
        predictions = submission.scenario_predictions.add(scenario_id=name).single_predictions
        predictions.SetInParent()
        for track in tracks:
            if track.paths.shape[1] != FUTURE_STEPS // 5:
                raise InputError(
                    f"Waymo's challenge takes forecasts of 8 s. Train with model.future_steps={FUTURE_STEPS}."
                )
            prediction = predictions.predictions.add(object_id=track.id)
            for path, score in zip(track.paths, track.scores.tolist(), strict=True):
                trajectory = {"center_x": path[:, 0].tolist(), "center_y": path[:, 1].tolist()}
                prediction.trajectories.add(trajectory=trajectory, confidence=score)
    file.write_bytes(submission.SerializeToString())


def write_submission(scenes: Iterable[tuple[str, Sequence[Track]]], details: Mapping[str, Any], folder: Path) -> None:
    write_forecasts(scenes, details, folder / FILE)
    with tarfile.open(folder / ARCHIVE, "w:gz", compresslevel=1) as archive:
        archive.add(folder / FILE, FILE)
    if missing := [key for key in _REQUIRED if not details.get(key)]:
        log.warning("Waymo's server also asks for %s. Set them in evaluation.metric.submission.", ", ".join(missing))
