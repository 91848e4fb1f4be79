"""The Waymo Open Motion Dataset, read from its shards without TensorFlow."""

from zerotrain.perception.datasets.waymo.scene import (
    CURRENT,
    FUTURE_STEPS,
    STEP_SECONDS,
    STEPS,
    Lane,
    ObjectType,
    Scene,
    Signal,
)
from zerotrain.perception.datasets.waymo.shards import WaymoScenes

__all__ = ["CURRENT", "FUTURE_STEPS", "STEPS", "STEP_SECONDS", "Lane", "ObjectType", "Scene", "Signal", "WaymoScenes"]
