"""E2EC: instance segmentation by deforming a learned contour (Zhang, Wei and Ji, CVPR 2022)."""

from zerotrain.recipes.e2ec.data import CocoContours
from zerotrain.recipes.e2ec.model import E2EC
from zerotrain.recipes.e2ec.synthetic import SyntheticContours

__all__ = ["E2EC", "CocoContours", "SyntheticContours"]
