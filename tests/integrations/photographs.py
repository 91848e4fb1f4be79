"""A few real COCO photographs, labelled by whether a person is annotated in them."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


class People:
    def __init__(self, root, count=8, size=64):
        coco = json.loads(Path(root, "annotations", "instances_train2017.json").read_text())
        self.with_people = {item["image_id"] for item in coco["annotations"] if item["category_id"] == 1}
        people = [image for image in coco["images"] if image["id"] in self.with_people]
        others = [image for image in coco["images"] if image["id"] not in self.with_people]
        self.images, self.folder, self.size = people[: count // 2] + others[: count // 2], Path(root, "train2017"), size

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index]
        picture = Image.open(self.folder / image["file_name"]).convert("RGB").resize((self.size, self.size))
        pixels = torch.from_numpy((np.asarray(picture) / 255 - MEAN) / STD).float().permute(2, 0, 1)
        return dict(pixel_values=pixels, labels=int(image["id"] in self.with_people))
