"""Frames whose scans are files. Nothing is written beside them."""

import contextlib
import logging
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from zerotrain.errors import InputError
from zerotrain.perception.datasets.clouds import SUFFIXES, CloudReader, files_by_name
from zerotrain.perception.datasets.held_out import refuse_shared
from zerotrain.perception.datasets.kitti.camera import Camera
from zerotrain.perception.datasets.kitti.dataset import DetectionDataset
from zerotrain.perception.datasets.kitti.labels import DONT_CARE, Objects, places_in
from zerotrain.perception.datasets.kitti.paste import ObjectBank
from zerotrain.perception.datasets.kitti.plain_labels import write_frame
from zerotrain.perception.datasets.kitti.scene import Frame, Scene
from zerotrain.perception.datasets.kitti.survey import Survey
from zerotrain.perception.ops.boxes import Detections
from zerotrain.utils.cache import locked_entry, write_whole

log = logging.getLogger(__name__)

_BANK_VERSION = 2
_SCANS_MEASURED = 8
# The scales that lidars count intensity in, each after the most that is still taken for it.
_FULL_SCALES = ((0, 0), (2, 1), (1000, 255), (np.inf, 65535))


class ScanFiles(DetectionDataset):
    """One frame for each of `scans`, which are checked at once, so that a bad one stops a run before it starts.

    `options` are those of `DetectionDataset`.
    """

    # It is None where the frames were named one by one.
    split: str | None = None

    def __init__(
        self,
        scans: Sequence[Path],
        frames: Sequence[Frame],
        reader: CloudReader,
        *options: Any,
        roads: Sequence[np.ndarray | None] | None = None,
    ) -> None:
        for path in scans:
            reader.check(path)
        self.scans = list(scans)
        self.frames = list(frames)
        self.reader = reader
        self.roads = list(roads or [None] * len(scans))
        super().__init__(*options)

    def __len__(self) -> int:
        return len(self.frames)

    def load(self, index: int) -> tuple[Frame, Scene]:
        frame = self.frames[index]
        points = self.reader.read(self.scans[index])
        objects, boxes, covered = self.annotations(index)
        points = points if frame.camera is None else frame.camera.prepare(points)
        objects = objects[covered]
        return frame, Scene(points, boxes[covered], objects.names, self.roads[index], objects.beyond_hard)

    def annotations(self, index: int) -> tuple[Objects, np.ndarray, np.ndarray]:
        """The frame's objects, their boxes in the lidar's frame, and a mask of those that the scan is not cut from."""
        frame = self.frames[index]
        objects = frame.objects[frame.objects.names != DONT_CARE]
        boxes = frame.lidar_boxes(objects)
        return objects, boxes, np.ones(len(boxes), dtype=bool) if frame.camera is None else frame.camera.covers(boxes)

    def named_inputs(self) -> list[tuple[str, Path]]:
        """A list may name a scan twice, and it still has one result."""
        return list(dict.fromkeys((frame.id, scan) for frame, scan in zip(self.frames, self.scans, strict=True)))

    def sample_classes(self, index: int) -> set[str]:
        objects, boxes, covered = self.annotations(index)
        places = places_in(objects.names[covered & self.in_range(boxes[:, :2])], self.classes)
        return {self.classes[place] for place in places if place >= 0}

    def target_boxes(self) -> np.ndarray:
        found = []
        for objects, boxes, covered in map(self.annotations, range(len(self))):
            found.append(boxes[covered & (places_in(objects.names, self.classes) >= 0)])
        return np.concatenate(found)

    def geometry_settings(self) -> dict[str, Any]:
        settings = super().geometry_settings()
        if cameras := [frame.camera for frame in self.frames if frame.camera is not None]:
            # Scans that need no turn are the same with either setting.
            settings["turn_scans"] = all(camera.has_usual_axes for camera in cameras)
        return settings

    def brightest(self) -> float:
        """It is measured, since one `max_intensity` means different things for different lidars."""
        usual = 0.0
        for path in self.scans[:: -(-len(self) // _SCANS_MEASURED)]:
            # With data.on_error="skip", a run gets past a bad scan.
            with contextlib.suppress(InputError):
                intensities = self.reader.read(path)[:, 3] * self.reader.max_intensity
                if intensities.any():
                    # Some lidars give a reflector many times their usual most.
                    usual = max(usual, np.quantile(intensities[intensities != 0], 0.99))
        return next(scale for most, scale in _FULL_SCALES if usual <= most) / self.reader.max_intensity

    def check_held_out(self, training: Any) -> None:
        if isinstance(training, ScanFiles):
            refuse_shared(self.scans, training.scans, may_repeat=self.split in ("train", "trainval", training.split))

    def survey(self, training: bool) -> str:
        return Survey(self, training).text()

    def write_results(self, predictions: Sequence[Detections], batch: Mapping[str, Any], folder: Path) -> None:
        """One text file per frame."""
        for found, frame in zip(predictions, batch["frame"], strict=True):
            write_frame(frame.describe(found, self.classes), folder, frame.id, frame.camera is not None)

    def cached_bank(self, identity: object) -> ObjectBank:
        """Built by the first rank that gets here, and again whenever `identity` changes."""
        with locked_entry("kitti", (_BANK_VERSION, self.reader, identity), ".npz") as path:
            try:
                return ObjectBank.load(path)
            except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):
                log.info("Cutting the objects to paste from %d frames, once, into %s", len(self), path.parent)
            bank = super().object_bank()
            write_whole(path, bank.save)
            return bank


def scans_at(inputs: Path) -> list[Path]:
    """The file itself, or the scans in the folder."""
    scans = list(files_by_name(inputs).values()) if inputs.is_dir() else [inputs]
    if not scans:
        raise InputError(
            f"{inputs} holds no file that ends in {', '.join(SUFFIXES)}. Give a scan, or the folder of the scans."
        )
    return scans


def unlabelled(scans: Sequence[Path], cameras: Sequence[Camera | None], settings: Mapping[str, Any]) -> ScanFiles:
    """The scans as a data set with these settings would give them, with no labels and no augmentation."""
    frames = [Frame(path.stem, camera, Objects.of([], [])) for path, camera in zip(scans, cameras, strict=True)]
    reader = CloudReader(settings["columns"], settings["max_intensity"])
    data = ScanFiles(scans, frames, reader, settings["classes"], settings["point_range"], settings["num_points"], None)
    for remark in Survey(data, training=False).of_scans(range(len(data))):
        log.warning(remark)
    return data


def split_of(settings: Mapping[str, Any]) -> tuple[Path, str, Sequence[str | int] | None, bool]:
    """The root, the split, the frames and `independent_frames`. The config's frames are never the test split's."""
    split = settings["split"]
    frames = None if split == "test" else settings["frames"]
    return Path(settings["root"]).expanduser(), split, frames, settings["independent_frames"]
