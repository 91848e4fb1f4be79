"""Scans with boxes in the lidar's frame, and no camera: the layout of OpenPCDet's custom data sets."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from zerotrain.errors import InputError
from zerotrain.perception.datasets.clouds import CloudReader, files_by_name
from zerotrain.perception.datasets.held_out import split_in_time
from zerotrain.perception.datasets.kitti.files import ScanFiles, scans_at, split_of, unlabelled
from zerotrain.perception.datasets.kitti.labels import Objects
from zerotrain.perception.datasets.kitti.paste import ObjectBank
from zerotrain.perception.datasets.kitti.plain_labels import read_boxes
from zerotrain.perception.datasets.kitti.scene import Frame
from zerotrain.perception.datasets.kitti.splits import alternate, scans_of_split
from zerotrain.utils.cache import stamps
from zerotrain.utils.signatures import with_defaults

log = logging.getLogger(__name__)


class LidarFolder(ScanFiles):
    """The frames of `split`, or those named in `frames`, from points/ and labels/. Its samples are as `Kitti`'s.

    With no lists in ImageSets/, the last frames are for validation, or every second one with `independent_frames`.
    """

    def __init__(
        self,
        root: str,
        split: str = "train",
        frames: Sequence[str | int] | None = None,
        classes: Sequence[str] = ("Car",),
        point_range: Sequence[float] = (-40.96, -40.96, -3, 40.96, 40.96, 3),
        num_points: int | None = None,
        augmentations: Mapping[str, Any] | None = None,
        crop_first: bool = False,
        redraw_empty: bool = False,
        columns: int = 4,
        max_intensity: float = 1.0,
        independent_frames: bool = False,
    ) -> None:
        scans = _scans_of(Path(root).expanduser(), split, frames, independent_frames)
        self.split = split if frames is None else None
        self._labels = [_label_file(path) for path in scans]
        labelled = split != "test" or any(path.exists() for path in self._labels)
        found = []
        for path in self._labels:
            objects = read_boxes(path) if labelled else Objects.of([], [])
            found.append(Frame(path.stem, None, objects))
        reader = CloudReader(columns, max_intensity)
        super().__init__(
            scans, found, reader, classes, point_range, num_points, augmentations, crop_first, redraw_empty
        )

    @classmethod
    def for_inputs(cls, inputs: Path | None, **settings: Any) -> ScanFiles:
        """A split, a scan or a folder of scans."""
        settings = with_defaults(LidarFolder, settings)
        if inputs is None:
            scans = _scans_of(*split_of(settings))
        elif (inputs / "points").is_dir():
            scans = _scans_of(inputs, "test", None)
        else:
            scans = scans_at(inputs)
        return unlabelled(scans, [None] * len(scans), settings)

    def object_bank(self) -> ObjectBank:
        return self.cached_bank(stamps(self.scans + self._labels))


def _label_file(scan: Path) -> Path:
    return scan.parents[1] / "labels" / f"{scan.stem}.txt"


def _scans_of(root: Path, split: str, frames: Sequence[str | int] | None, independent: bool = False) -> list[Path]:
    """Where no list says otherwise, the scans that have no label file are the test split."""
    folder = root / "points"
    if not folder.is_dir():
        raise InputError(
            f"There is no folder {folder}. Expected points/ with the scans, and labels/ with a text file for each. "
            "Point --data-root at the folder that holds them."
        )
    scans = files_by_name(folder)
    divide = alternate if independent else split_in_time
    without_labels = [name for name, path in scans.items() if not _label_file(path).exists()]
    listings = "ImageSets/test.txt" if split == "test" else "ImageSets/*.txt"
    listed = frames is not None or any(root.glob(listings))
    if listed or not scans:
        return scans_of_split(root, folder, split, frames, divide)
    if split == "test":
        if not without_labels:
            raise InputError(
                f"{root} has no test split, since there is no ImageSets/test.txt and every scan has a label file. "
                f"To predict on all of them, give {folder}."
            )
        return scans_of_split(root, folder, split, None, divide, without_labels)
    if len(without_labels) == len(scans):
        raise InputError(
            f"No scan of {folder} has a label file. Expected {_label_file(scans[without_labels[0]])}, and so on."
        )
    if without_labels:
        log.warning(
            "%d of %d scans have no label file, such as %s, and are left out. An empty scene needs an empty file.",
            len(without_labels),
            len(scans),
            _label_file(scans[without_labels[0]]),
        )
    return scans_of_split(root, folder, split, None, divide, sorted(scans.keys() - set(without_labels)))
