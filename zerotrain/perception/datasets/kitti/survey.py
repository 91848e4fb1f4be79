"""What a data set of scans holds, what it leaves out, and whether it can teach or be scored."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from zerotrain.errors import InputError
from zerotrain.perception.datasets.kitti.labels import places_in
from zerotrain.perception.datasets.kitti.paste import Paste

if TYPE_CHECKING:
    from zerotrain.perception.datasets.kitti.files import ScanFiles

_SCANS_READ = 8
_FRAMES_HELP = "Check that the labels and the scans have the same axes and origin, and are in metres."


class Survey:
    """It reads all labels, and a few evenly spread scans."""

    def __init__(self, data: "ScanFiles", training: bool) -> None:
        self.data = data
        self.folder = data.scans[0].parent
        self.verdict = "so there is nothing to learn" if training else "so there is nothing to score"
        self.fate = "are left out" if training else "count as missed"

    def text(self) -> str:
        data = self.data
        objects, frame_boxes, frame_covered = zip(*map(data.annotations, range(len(data))), strict=True)
        names = np.concatenate([each.names for each in objects])
        boxes = np.concatenate(frame_boxes)
        covered = np.concatenate(frame_covered)
        places = places_in(names, data.classes)
        inside = data.in_range(boxes[:, :2])
        wanted = places >= 0
        kept = wanted & covered & inside
        if not kept.any():
            raise InputError(self._why_nothing(names, boxes[wanted & covered], wanted))

        owners = np.repeat(np.arange(len(data)), [len(each) for each in objects])
        taught = np.unique(owners[kept]).tolist()
        lines = [f"{len(data):,} frames, of which {len(taught):,} hold an object of the classes."]
        lines += [_describe(name, boxes[kept & (places == place)]) for place, name in enumerate(data.classes)]
        for mask, reason in (
            (~wanted, "of other types than the classes are left out"),
            (wanted & ~covered, f"outside the camera's view {self.fate}, unless you set camera_view=False"),
            (wanted & covered & ~inside, f"outside point_range {self.fate}"),
        ):
            if mask.any():
                lines.append(f"Objects {reason}: {_listed(Counter(names[mask].tolist()))}.")
        if isinstance(paste := data.augmentations.get("paste"), Paste):
            lines.append(f"Objects that can be pasted: {_listed(paste.in_stock())}.")
        if turned := sum(frame.camera is not None and frame.camera.turn is not None for frame in data.frames):
            lines.append(f"{turned:,} scans are turned by their calibration, so that x is ahead, y left and z up.")
        return "\n".join(lines + self.of_scans(taught))

    def of_scans(self, indices: Sequence[int]) -> list[str]:
        """Remarks on some of these frames' scans. It raises if they have no point in range, or none in any box."""
        scenes = [self.data.load(index)[1] for index in indices[:: -(-len(indices) // _SCANS_READ)]]
        recorded = np.concatenate([scene.points for scene in scenes])
        held: list[bool] = []
        for scene in scenes:
            scene.points = scene.points[self.data.in_range(scene.points[:, :3])]
            wanted = (places_in(scene.names, self.data.classes) >= 0) & self.data.in_range(scene.boxes[:, :2])
            held += [bool(inside.any()) for inside in scene.points_in(scene.boxes[wanted]).T]
        some = f"the {len(scenes)} scans of {self.folder} that were read"
        if not any(len(scene.points) for scene in scenes):
            if len(recorded) == 0:
                raise InputError(f"No point of {some} is finite and in the camera's view. Check the calibration.")
            raise InputError(f"No point of {some} lies in {self._range()}. They span {_span(recorded[:, :3])}.")
        if held and not any(held):
            raise InputError(f"No box holds a point inside {self._range()} in {some}, {self.verdict}. {_FRAMES_HELP}")
        remarks = []
        if not all(held):
            remarks.append(f"In {some}, {held.count(False)} of {len(held)} objects hold no point inside point_range.")
        if (brightest := recorded[:, 3].max()) > 1:
            remarks.append(
                f"Intensities reach {brightest:g}. Weights from KITTI expect 0 to 1, so set max_intensity for those."
            )
        return remarks

    def _why_nothing(self, names: np.ndarray, covered_boxes: np.ndarray, wanted: np.ndarray) -> str:
        start = f"The {len(self.data):,} frames of {self.folder} have no object of {', '.join(self.data.classes)}"
        if len(names) == 0:
            return f"{start}, {self.verdict}. They have no labels at all. Choose a split that has some."
        if not wanted.any():
            return f"{start}, {self.verdict}. Set classes to some of their types: {_listed(Counter(names.tolist()))}."
        if len(covered_boxes) == 0:
            return f"{start} in the camera's view, {self.verdict}. Set camera_view=False to keep the whole scan."
        return f"{start} inside {self._range()}, {self.verdict}. Their centres span {_span(covered_boxes[:, :3])}."

    def _range(self) -> str:
        return f"point_range={self.data.point_range}"


def _describe(name: str, boxes: np.ndarray) -> str:
    """The medians are written as PointPillars takes them for an anchor."""
    if len(boxes) == 0:
        return f"  {name}: 0"
    size = ", ".join(f"{value:.2f}" for value in np.median(boxes[:, 3:6], axis=0))
    bottom = np.median(boxes[:, 2] - boxes[:, 5] / 2)
    return f"  {name}: {len(boxes):,}, with a median size=[{size}], bottom={bottom:.2f}"


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items(), key=lambda item: -item[1]))


def _span(xyz: np.ndarray) -> str:
    return ", ".join(f"{axis} from {row.min():.1f} to {row.max():.1f}" for axis, row in zip("xyz", xyz.T, strict=True))
