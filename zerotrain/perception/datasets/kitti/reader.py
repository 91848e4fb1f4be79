"""KITTI's folders, read as downloaded. Nothing is written to them."""

import logging
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from zerotrain.cache import locked_entry, stamps, write_whole
from zerotrain.errors import InputError
from zerotrain.perception.datasets.kitti.camera import USUAL_IMAGE_SIZE, read_camera, read_road
from zerotrain.perception.datasets.kitti.dataset import DetectionDataset
from zerotrain.perception.datasets.kitti.labels import DONT_CARE, Objects, read_objects
from zerotrain.perception.datasets.kitti.paste import ObjectBank
from zerotrain.perception.datasets.kitti.scene import Frame, Scene
from zerotrain.perception.datasets.kitti.text import read_lines
from zerotrain.perception.datasets.scans import check_scan, finite_rows, read_scan

logger = logging.getLogger(__name__)

_SUFFIXES = {"velodyne": ".bin", "calib": ".txt", "label_2": ".txt", "image_2": ".png", "planes": ".txt"}
_FIXED_SPLITS = {"train": slice(0, None, 2), "val": slice(1, None, 2), "trainval": slice(None), "test": slice(None)}
_BANK_VERSION = 1


class Kitti(DetectionDataset):
    """The frames of `split`, or those named in `frames`, cut to the camera's view, where the labels are.

    Every frame's files are checked when it is built, so that a bad one stops a run before it trains.
    """

    def __init__(
        self,
        root: str,
        split: str = "train",
        frames: Sequence[str | int] | None = None,
        classes: Sequence[str] = ("Car",),
        point_range: Sequence[float] = (0, -40, -5, 70, 40, 3),
        num_points: int | None = None,
        augmentations: Mapping[str, Any] | None = None,
    ) -> None:
        self.labelled = split != "test"
        self.folder = Path(root).expanduser() / ("training" if self.labelled else "testing")
        if not (self.folder / "velodyne").is_dir():
            raise InputError(
                f"There is no folder {self.folder / 'velodyne'}. Expected KITTI's object data as downloaded: "
                f"{self.folder.name}/ with velodyne/, calib/ and, for training, label_2/. "
                f"Point --data-root at the folder that holds {self.folder.name}/."
            )
        ids = self._split_ids(split) if frames is None else frames
        if not ids:
            raise InputError(f"The split {split!r} of {root} has no frames. Check velodyne/, ImageSets/ and `frames`.")
        self.frames = [self._read_frame(str(name).zfill(6)) for name in ids]
        self.roads = [
            read_road(path, frame.camera) if (path := self._path("planes", frame.id)).exists() else None
            for frame in self.frames
        ]
        if unseen := sum(not self._path("image_2", frame.id).exists() for frame in self.frames):
            logger.info("%d frames have no image in image_2/; its size is taken as %d x %d", unseen, *USUAL_IMAGE_SIZE)
        super().__init__(classes, point_range, num_points, augmentations)

    def __len__(self) -> int:
        return len(self.frames)

    def load(self, index: int) -> tuple[Frame, Scene]:
        frame = self.frames[index]
        path = self._path("velodyne", frame.id)
        points = read_scan(path, columns=4)
        points = points.compress(finite_rows(points, path), axis=0)
        objects = frame.objects[frame.objects.names != DONT_CARE]
        boxes = frame.camera.lidar_boxes(objects)
        return frame, Scene(points[frame.camera.sees(points)], boxes, objects.names, self.roads[index])

    def object_bank(self) -> ObjectBank:
        """Built by the first rank that gets here, and again whenever one of the split's files changes."""
        identity = _BANK_VERSION, stamps(self._path(kind, frame.id) for frame in self.frames for kind in _SUFFIXES)
        with locked_entry("kitti", identity, ".npz") as path:
            try:
                return ObjectBank.load(path)
            except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):
                logger.info("Cutting the objects to paste from %d frames, once, into %s", len(self), path.parent)
            bank = super().object_bank()
            write_whole(path, bank.save)
            return bank

    def _path(self, kind: str, frame_id: str) -> Path:
        return self.folder / kind / (frame_id + _SUFFIXES[kind])

    def _split_ids(self, split: str) -> list[str]:
        listing = self.folder.parent / "ImageSets" / f"{split}.txt"
        # Beside a user's own lists, a made-up train or val split could share frames with them.
        if split not in _FIXED_SPLITS or listing.exists() or (self.labelled and any(listing.parent.glob("*.txt"))):
            lines = read_lines(listing, "one frame number per line, such as 000007")
            for line in lines:
                if len(line.fields) > 1:
                    raise line.error(f"it has {len(line.fields)} fields")
            return [line.fields[0] for line in lines]
        every = sorted(path.stem for path in (self.folder / "velodyne").glob("[!.]*.bin"))
        ids = every[_FIXED_SPLITS[split]]
        if len(ids) < len(every):
            logger.warning(
                "There is no %s, so a fixed split is used: %r is every second frame, %d of %d. Frames of one drive "
                "fall on both sides, so scores are higher than on the usual split.",
                listing,
                split,
                len(ids),
                len(every),
            )
        return ids

    def _read_frame(self, frame_id: str) -> Frame:
        check_scan(self._path("velodyne", frame_id), columns=4)
        camera = read_camera(self._path("calib", frame_id), _image_size(self._path("image_2", frame_id)))
        objects = read_objects(self._path("label_2", frame_id)) if self.labelled else Objects.of([], [])
        return Frame(frame_id, camera, objects)


def _image_size(path: Path) -> tuple[int, int]:
    try:
        with Image.open(path) as image:
            return image.size
    except FileNotFoundError:
        return USUAL_IMAGE_SIZE
    except OSError:
        raise InputError(f"Cannot read the size of {path}. Expected a PNG image: download it again.") from None
