"""COCO instance annotations and their pictures."""

from zerotrain.perception.datasets.coco.instances import map_instances, read_instances
from zerotrain.perception.datasets.coco.objects import MAX_COORDINATE, CocoImage, CocoObject, signed_area
from zerotrain.perception.datasets.coco.pictures import read_picture

__all__ = [
    "MAX_COORDINATE",
    "CocoImage",
    "CocoObject",
    "map_instances",
    "read_instances",
    "read_picture",
    "signed_area",
]
