"""Writes a small COCO folder that holds every oddity of real annotation files."""

import json

import numpy as np
from PIL import Image
from pycocotools import mask as masks

from zerotrain.perception.datasets.coco import open_instances

HEIGHT = 48
WIDTH = 64
GREY = 128


def read_instances(file, folder, image_ids=None):
    """The categories and the images, without the summary."""
    categories, images, _ = open_instances(file, folder, image_ids)
    return categories, images


def box(left, top, right, bottom):
    return [left, top, right, top, right, bottom, left, bottom]


def compressed(*boxes):
    rle = masks.merge(masks.frPyObjects(list(boxes), HEIGHT, WIDTH))
    return {"size": [HEIGHT, WIDTH], "counts": rle["counts"].decode()}


def uncompressed(*boxes):
    pixels = masks.decode(compressed(*boxes)).ravel(order="F")
    edges = np.flatnonzero(np.diff(pixels, prepend=0, append=1 - pixels[-1]))
    return {"size": [HEIGHT, WIDTH], "counts": np.diff(edges, prepend=0).tolist()}


def odd_instances():
    annotations = [
        (10, 3, 0, [box(4, 4, 24, 24), box(34, 20, 60, 44)]),
        (10, 90, 1, uncompressed(box(30, 2, 60, 16))),
        (20, 90, 1, compressed(box(2, 30, 20, 46))),
        (20, 17, 0, compressed(box(4, 4, 24, 24), box(34, 20, 60, 44))),
        (30, 90, 0, uncompressed(box(10, 8, 50, 40))),
        (30, 3, 0, [[1, 2, 3, 4]]),
        (30, 3, 0, []),
        (30, 3, 0, [[]]),
        (40, 17, 0, [[1, 2, 3, 4], box(10, 8, 50, 40), [52, 2, 62, 2, 62, 20]]),
        (40, 17, 0, [[1, 1, 2, 2, 3, 3, 4, 4]]),
        (999, 3, 0, [box(4, 4, 24, 24)]),
    ]
    names = {10: "rgb.jpg", 20: "grey.jpg", 30: "cmyk.jpg", 40: "deep.png", 50: "palette.png"}
    return {
        "images": [{"id": key, "file_name": name, "height": HEIGHT, "width": WIDTH} for key, name in names.items()],
        "categories": [{"id": 90, "name": "toothbrush"}, {"id": 3, "name": "car"}, {"id": 17, "name": "cat"}],
        "annotations": [
            {"id": number, "image_id": image, "category_id": category, "iscrowd": crowd, "segmentation": segmentation}
            for number, (image, category, crowd, segmentation) in enumerate(annotations)
        ],
    }


def write_coco(root, instances=None):
    """Gives the annotation file and the image folder. Every picture is mid-grey, each in another colour mode."""
    file = root / "annotations" / "instances_train2017.json"
    folder = root / "train2017"
    for path in (file.parent, folder):
        path.mkdir(exist_ok=True)
    file.write_text(json.dumps(odd_instances() if instances is None else instances))
    grey = Image.new("L", (WIDTH, HEIGHT), GREY)
    for name, mode in {"rgb.jpg": "RGB", "grey.jpg": "L", "cmyk.jpg": "CMYK", "palette.png": "P"}.items():
        grey.convert(mode).save(folder / name)
    Image.fromarray(np.full((HEIGHT, WIDTH), GREY * 257, dtype=np.uint16)).save(folder / "deep.png")
    return file, folder
