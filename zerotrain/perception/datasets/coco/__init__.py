"""COCO instance annotations and their pictures."""

from zerotrain.perception.datasets.coco.instances import CocoImage, read_instances
from zerotrain.perception.datasets.coco.objects import MAX_COORDINATE, CocoObject, signed_area
from zerotrain.perception.datasets.coco.pictures import read_picture

__all__ = ["MAX_COORDINATE", "CocoImage", "CocoObject", "read_instances", "read_picture", "signed_area"]
