"""KITTI's 3D object benchmark as downloaded, and generated scenes in the same format."""

from zerotrain.perception.datasets.kitti.reader import Kitti
from zerotrain.perception.datasets.kitti.synthetic import SyntheticKitti

__all__ = ["Kitti", "SyntheticKitti"]
