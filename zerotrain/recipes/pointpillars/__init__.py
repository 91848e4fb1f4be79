"""PointPillars (Lang et al., 2019): a 2D detector on an image of features learnt from columns of points."""

from zerotrain.recipes.pointpillars.model import PointPillars

__all__ = ["PointPillars"]
