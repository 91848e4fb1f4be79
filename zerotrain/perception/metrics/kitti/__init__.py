"""KITTI's official average precision, for evaluation during training and for folders of result files."""

from zerotrain.perception.metrics.kitti.folders import score_folders
from zerotrain.perception.metrics.kitti.metric import KittiAP

__all__ = ["KittiAP", "score_folders"]
