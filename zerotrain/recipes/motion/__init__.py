"""Motion forecasting with an mmTransformer-style model, on Waymo Open Motion or on generated junctions."""

from zerotrain.recipes.motion.datasets import SyntheticMotion, WaymoMotion
from zerotrain.recipes.motion.model import MotionTransformer

__all__ = ["MotionTransformer", "SyntheticMotion", "WaymoMotion"]
