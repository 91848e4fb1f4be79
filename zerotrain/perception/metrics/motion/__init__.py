"""The metrics of Waymo's motion prediction challenge, and pictures of forecasts."""

from zerotrain.perception.metrics.motion.metric import MotionMetrics

__all__ = ["MotionMetrics"]
