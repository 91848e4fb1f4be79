"""Shows the zoo's libraries to one process. They have a folder of their own, as transformers uses them if it can."""

import sys

import torch

from tests.launch import REPO

FOLDER = REPO / ".zoo"
ABSENT = None if (FOLDER / ".installed").exists() else f"timm and torchvision are not in {FOLDER}. Run: make setup-zoo"


def make_importable():
    """Call it before anything imports transformers, which looks for these libraries only once."""
    sys.path.insert(0, str(FOLDER))
    try:
        torch.ops.load_library(next(FOLDER.glob("torchvision/_C.*")))
    except OSError:
        # PyPI's torchvision is a CUDA build. Beside a CPU build of torch its compiled operators do not load, and its
        # import fails with "operator torchvision::nms does not exist". Declaring the two that it looks for gets it
        # through. They still cannot be called, so the zoo has no model that needs one, such as Faster R-CNN.
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
