"""COCO instance annotations and their pictures."""

from zerotrain.perception.datasets.coco.instances import open_instances
from zerotrain.perception.datasets.coco.objects import CocoImage, CocoObject, clip, signed_area
from zerotrain.perception.datasets.coco.pictures import read_picture

__all__ = ["CocoImage", "CocoObject", "clip", "open_instances", "read_picture", "signed_area"]
