"""Every drawing shows a name as it is, and keeps its file in the folder."""

from dataclasses import replace

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib.backends.backend_agg import RendererAgg

from zerotrain.perception.datasets.kitti.labels import Objects
from zerotrain.perception.datasets.kitti.scene import Frame
from zerotrain.perception.metrics.coco_drawing import Shape, draw_shapes
from zerotrain.perception.metrics.kitti import KittiAP
from zerotrain.perception.metrics.motion import MotionMetrics
from zerotrain.perception.metrics.segmentation import SegmentationIoU
from zerotrain.perception.ops.boxes import Detections
from zerotrain.recipes.motion import MotionTransformer, SyntheticMotion
from zerotrain.recipes.motion.views import collate

FRAME = "../$_$ \udcff"
SHOWN = "../$_$ \\udcff"
CLASS = "_$\\input{a}$"


def boxes(folder):
    box = torch.tensor([[9.0, 0, 0, 4, 2, 1, 0]])
    frame = Frame(FRAME, None, Objects.of([], []))
    batch = {"frame": [frame], "classes": [[CLASS]], "points": [box[:, :4]], "boxes": [box]}
    KittiAP().draw([Detections(box, torch.ones(1), torch.tensor([0]))], batch, folder)
    return {f"Frame {SHOWN}", f"{CLASS} 1.00"}


def points(folder):
    batch = {"ids": [FRAME], "points": torch.eye(4), "sizes": [4]}
    SegmentationIoU([CLASS]).draw([torch.ones(4)], batch, folder)
    return {f"{SHOWN}: prediction", CLASS}


def contours(folder):
    draw_shapes(folder / "a.png", torch.zeros(3, 8, 8), (0, 8, 8, 0), (8, 8), [Shape(0, CLASS, torch.eye(2) + 2)])
    return {CLASS}


def forecasts(folder):
    batch = collate([replace(SyntheticMotion()[0], scene_id=FRAME)])
    with torch.no_grad():
        MotionMetrics().draw(MotionTransformer(width=16, depth=1).predict(batch), batch, folder)
    return {f"{SHOWN}, in metres"}


@pytest.mark.parametrize("draw", [boxes, points, contours, forecasts])
def test_a_name_is_no_markup_whatever_the_users_settings(tmp_path, monkeypatch, draw):
    drawn = {}

    def note(renderer, context, x, y, text, font, angle, ismath=False, mtext=None):
        drawn[text] = ismath

    monkeypatch.setattr(RendererAgg, "draw_text", note)
    with matplotlib.rc_context({"text.usetex": True, "axes.formatter.use_mathtext": True}):
        names = draw(tmp_path / "pictures")
    assert names <= drawn.keys()
    assert not np.any(list(drawn.values()))
    assert not any("mathdefault" in text for text in drawn)
    (picture,) = tmp_path.rglob("*.png")
    assert picture.is_relative_to(tmp_path / "pictures")
