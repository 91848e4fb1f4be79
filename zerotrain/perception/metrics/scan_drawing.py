"""Pictures of a scan's labels, seen from above."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from zerotrain.outputs.figures import add_legend, saved_figure


def draw_labels(
    path: Path,
    points: np.ndarray,
    names: Sequence[str],
    panels: Mapping[str, np.ndarray],
    wrong: np.ndarray | None = None,
) -> None:
    """A panel for each title and its labels, which `names` names from 0. The last one shows `wrong` points in black."""
    # Matplotlib is slow to import, and most runs draw nothing.
    from matplotlib import colormaps
    from matplotlib.patches import Patch

    shades = np.array(colormaps["tab20"](np.r_[0:20:2, 1:20:2]))[:, :3]
    palette = np.vstack([[0.9, 0.9, 0.9], np.resize(shades, (len(names) - 1, 3))])
    upwards = np.argsort(points[:, 2])
    x, y = points[upwards, :2].T
    colours = [palette[labels[upwards]] for labels in panels.values()]
    if wrong is not None:
        colours[-1] = 0.6 + 0.4 * colours[-1]
    dots: dict[str, Any] = dict(s=float(np.clip(1e5 / max(len(x), 1), 1, 8)), linewidths=0)

    with saved_figure(path, dpi=110, figsize=(max(6 * len(panels), 8), 7), layout="constrained") as figure:
        (axes,) = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)
        for axis, title, colour in zip(axes, panels, colours, strict=True):
            axis.scatter(x, y, c=colour, **dots)
            axis.set(xlabel="x (m)", aspect="equal")
            axis.set_title(title)
        axes[0].set_ylabel("y (m)")
        if wrong is not None:
            axes[-1].scatter(*points[wrong, :2].T, c="black", **dots)
        shown = np.unique(np.concatenate(list(panels.values())))
        patches = [Patch(color=palette[label]) for label in shown]
        captions = [names[label] for label in shown]
        add_legend(figure, patches, captions, loc="outside lower center", ncols=3 * len(panels) + 1)
