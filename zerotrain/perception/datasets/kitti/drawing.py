"""A scan and its boxes, seen from above."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from zerotrain.outputs.figures import saved_figure
from zerotrain.perception.ops.boxes import box_corners

_TRUTH_COLOUR = "#56b4e9"
_PREDICTED_COLOUR = "#d55e00"
_WIDTH_INCHES = 11


def draw_from_above(
    path: Path,
    frame_id: str,
    points: Tensor,
    truth: Tensor,
    predicted: Tensor,
    captions: Sequence[str],
    true_captions: Sequence[str] = (),
) -> None:
    """Ahead is to the right. A line from each box's centre shows its heading. `captions` are the predictions'."""
    # Imported here, so that ranks that only train do not pay for it.
    from matplotlib.collections import LineCollection

    with saved_figure(path, dpi=120, layout="constrained") as figure:
        figure.suptitle(f"Frame {frame_id}")
        axes = figure.subplots()
        ahead, left = points[:, :2].cpu().numpy().T
        axes.scatter(ahead, left, s=1.5, color="0.45", linewidths=0)
        for label, boxes, texts, colour, width in (
            ("truth", truth, true_captions, _TRUTH_COLOUR, 2.5),
            ("predicted", predicted, captions, _PREDICTED_COLOUR, 1),
        ):
            outlines = _outlines(boxes)
            if outlines:
                axes.add_collection(LineCollection(outlines, colors=colour, linewidths=width, label=label))
            for outline, text in zip(outlines, texts, strict=False):
                axes.text(outline[0, 0], outline[:, 1].max(), text, color=colour, size=7, ha="center", va="bottom")
        axes.autoscale_view()
        axes.set(xlabel="ahead (m)", ylabel="left (m)")
        figure.set_size_inches(_WIDTH_INCHES, 1.2 + _WIDTH_INCHES * np.clip(axes.get_data_ratio(), 0.3, 1))
        axes.set_aspect("equal", adjustable="datalim")
        if len(truth) or len(predicted):
            figure.legend(loc="outside lower center", ncols=2, frameon=False)


def _outlines(boxes: Tensor) -> list[np.ndarray]:
    outlines = []
    for corners in box_corners(boxes)[:, :4, :2].cpu().numpy():
        nose = (corners[0] + corners[3]) / 2
        outlines.append(np.vstack([corners.mean(axis=0), nose, corners, nose]))
    return outlines
