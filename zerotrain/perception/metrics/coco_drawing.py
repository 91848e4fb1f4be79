"""Pictures of true outlines and detections over an image."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from torch import Tensor

from zerotrain.outputs.figures import saved_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FIGURE_INCHES = 6.4


class Shape(NamedTuple):
    """An object to draw. `region` is a contour (vertices, 2) or, with `is_mask`, a mask (H, W)."""

    label: int
    caption: str
    region: Tensor
    is_mask: bool = False


def draw_shapes(
    path: Path,
    image: Tensor,
    extent: tuple[float, float, float, float],
    size: tuple[int, int],
    shapes: Iterable[Shape],
    dotted: Iterable[Sequence[float]] = (),
) -> None:
    """Show the area from (0, 0) to `size`. The RGB `image` spans `extent`: left, right, bottom and top."""
    width, height = size
    across = max(FIGURE_INCHES * width / max(size), 0.1)
    down = max(FIGURE_INCHES * height / max(size), 0.1)
    with saved_figure(path, dpi=100, figsize=(across, down)) as figure:
        axes = figure.add_axes((0, 0, 1, 1))
        axes.imshow(image.permute(1, 2, 0).clamp(0, 1).cpu().numpy(), extent=extent)
        for polygon in dotted:
            axes.fill(polygon[::2], polygon[1::2], fill=False, edgecolor="white", linestyle=":")
        for shape in shapes:
            _draw_shape(axes, shape)
        axes.set(xlim=(0, width), ylim=(height, 0))
        axes.set_axis_off()


def _draw_shape(axes: "Axes", shape: Shape) -> None:
    from matplotlib import colormaps

    colour = colormaps["tab10"](shape.label % 10)
    region = shape.region.cpu().numpy()
    if shape.is_mask:
        axes.contour(region, levels=[0.5], colors=[colour], linewidths=2, origin="lower")
        y, x = np.nonzero(region)
    else:
        x, y = region.T
        axes.fill(x, y, fill=False, edgecolor=colour, linewidth=2)
    if len(x):
        box = {"facecolor": colour, "linewidth": 0, "pad": 1}
        axes.text(x.mean(), y.mean(), shape.caption, color="white", size=9, ha="center", bbox=box)
