"""LSK3DNet (Feng et al., 2024): lidar segmentation with large sparse kernels."""

from zerotrain.recipes.lsk3dnet.data import NuScenesLidarseg, SemanticKitti
from zerotrain.recipes.lsk3dnet.model import LSK3DNet
from zerotrain.recipes.lsk3dnet.synthetic import SyntheticLidarseg

__all__ = ["LSK3DNet", "NuScenesLidarseg", "SemanticKitti", "SyntheticLidarseg"]
