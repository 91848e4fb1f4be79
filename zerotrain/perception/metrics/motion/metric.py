"""minADE, minFDE, miss rate and mAP, by object type and horizon."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor

from zerotrain.perception.datasets.waymo import ObjectType
from zerotrain.perception.metrics.motion.drawing import draw_scenes
from zerotrain.perception.metrics.motion.forecast import forecasts_by_scene
from zerotrain.perception.metrics.motion.scoring import HORIZONS, OUTCOME, mean_average_precision, score

logger = logging.getLogger(__name__)


class MotionMetrics:
    """Keys look like `vehicle/8s/minFDE`. A plain `minFDE` is the mean over the types and horizons that occur."""

    def process(self, predictions: Mapping[str, Tensor], batch: Mapping[str, Any]) -> list[np.ndarray]:
        """Each scene's outcomes."""
        return [_join([score(forecast) for forecast in scene]) for scene in forecasts_by_scene(predictions, batch)]

    def compute(self, records: Sequence[np.ndarray]) -> dict[str, float]:
        outcomes = _join(records)
        table = {}
        by_measure = defaultdict(list)
        for object_type, seconds in product(ObjectType, HORIZONS):
            group = outcomes[(outcomes["object_type"] == object_type) & (outcomes["seconds"] == seconds)]
            for measure, value in _measures(group).items():
                table[f"{object_type.name.lower()}/{seconds}s/{measure}"] = value
                by_measure[measure].append(value)
        if not table:
            logger.warning(
                "Nothing to score: it takes a forecast of 3 s or more for a vehicle, pedestrian or cyclist whose "
                "future is known. Waymo's test split has no futures."
            )
        return {measure: fmean(values) for measure, values in by_measure.items()} | table

    def draw(self, predictions: Mapping[str, Tensor], batch: Mapping[str, Any], folder: Path) -> None:
        """Write SCENE_ID.png for each scene that has an agent to predict."""
        draw_scenes(forecasts_by_scene(predictions, batch), batch, folder)


def _join(outcomes: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, OUTCOME), *outcomes])


def _measures(outcomes: np.ndarray) -> dict[str, float]:
    measures = {}
    if len(outcomes):
        measures["minADE"] = fmean(outcomes["min_ade"])
    if len(final := outcomes[outcomes["valid_at_horizon"]]):
        measures["minFDE"] = fmean(final["min_fde"])
        measures["miss_rate"] = float(np.mean(~final["hits"].any(axis=1)))
        measures["mAP"] = mean_average_precision(final, soft=False)
        measures["soft_mAP"] = mean_average_precision(final, soft=True)
        measures["constant_velocity_FDE"] = fmean(final["constant_velocity_fde"])
    return measures
