"""3DSSD (Yang et al., 2020): a single-stage detector that works on the points themselves."""

from zerotrain.recipes.ssd3d.model import SSD3D

__all__ = ["SSD3D"]
