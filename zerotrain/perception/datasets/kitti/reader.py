"""KITTI's folders as downloaded, and those of other rigs that keep to its layout."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from zerotrain.errors import InputError
from zerotrain.perception.datasets.clouds import CloudReader
from zerotrain.perception.datasets.kitti.camera import USUAL_IMAGE_SIZE, Camera, read_camera, read_road
from zerotrain.perception.datasets.kitti.files import ScanFiles, scans_at, split_of, unlabelled
from zerotrain.perception.datasets.kitti.labels import Objects, read_objects
from zerotrain.perception.datasets.kitti.paste import ObjectBank
from zerotrain.perception.datasets.kitti.scene import Frame
from zerotrain.perception.datasets.kitti.splits import alternate, hold_none_out, scans_of_split
from zerotrain.perception.datasets.picture_files import open_picture
from zerotrain.utils.cache import stamps
from zerotrain.utils.phrases import many, some
from zerotrain.utils.signatures import with_defaults

log = logging.getLogger(__name__)

# KITTI's optical centres lie within 4% of its pictures' size from their middle.
_OFF_CENTRE = 0.1


class Kitti(ScanFiles):
    """The frames of `split`, or those named in `frames`.

    With `camera_view`, scans are cut to the camera's view, which is where KITTI's labels are. With `turn_scans`, those
    of a lidar with other axes are turned to KITTI's. Every frame's files are checked when it is built, so that a bad
    one stops a run before it trains.

    KITTI numbers its frames in a shuffled order, so only the lists in ImageSets/ can keep a drive out of validation.
    With `independent_frames` and no lists, train and val each take every second frame.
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
        crop_first: bool = False,
        redraw_empty: bool = False,
        camera_view: bool = True,
        turn_scans: bool = True,
        image_size: Sequence[int] | None = None,
        columns: int = 4,
        max_intensity: float = 1.0,
        independent_frames: bool = False,
    ) -> None:
        self.labelled = split != "test"
        scans = _scans_of(Path(root).expanduser(), split, frames, independent_frames)
        self.split = split if frames is None else None
        self.folder = scans[0].parents[1]
        cameras = _read_cameras(self.folder, [path.stem for path in scans], image_size, camera_view, turn_scans)
        found = []
        roads = []
        for path, camera in zip(scans, cameras, strict=True):
            objects = read_objects(self._text_file("label_2", path)) if self.labelled else Objects.of([], [])
            found.append(Frame(path.stem, camera, objects))
            plane = self._text_file("planes", path)
            roads.append(read_road(plane, camera) if plane.exists() else None)
        self._views = [(camera.image_size, camera_view, turn_scans) for camera in cameras]
        reader = CloudReader(columns, max_intensity)
        super().__init__(
            scans, found, reader, classes, point_range, num_points, augmentations, crop_first, redraw_empty, roads=roads
        )

    @classmethod
    def for_inputs(cls, inputs: Path | None, **settings: Any) -> ScanFiles:
        """A split, a scan or a folder of scans. Scans have a camera if there is a calib/ beside their folder."""
        settings = with_defaults(Kitti, settings)
        if inputs is None:
            scans = _scans_of(*split_of(settings))
        elif (inputs / "testing").is_dir() or (inputs / "training").is_dir():
            scans = _scans_of(inputs, "test", None)
        elif (inputs / "velodyne").is_dir():
            scans = scans_at(inputs / "velodyne")
        else:
            scans = scans_at(inputs)
        scan_folder = Path(os.path.normpath(scans[0].absolute().parent))
        folder = scan_folder.parent
        # In KITTI's layout, a missing calibration is a download that was forgotten.
        if (folder / "calib").is_dir() or (scan_folder.name == "velodyne" and folder.name in ("training", "testing")):
            names = [path.stem for path in scans]
            cameras = _read_cameras(
                folder, names, settings["image_size"], settings["camera_view"], settings["turn_scans"]
            )
            return unlabelled(scans, cameras, settings)
        log.info("There is no %s, so the results are boxes in the lidar's frame.", folder / "calib")
        return unlabelled(scans, [None] * len(scans), settings)

    def object_bank(self) -> ObjectBank:
        texts = [self._text_file(kind, path) for path in self.scans for kind in ("calib", "label_2")]
        return self.cached_bank((stamps(self.scans + texts), self._views))

    def _text_file(self, kind: str, scan: Path) -> Path:
        return self.folder / kind / f"{scan.stem}.txt"


def _scans_of(root: Path, split: str, frames: Sequence[str | int] | None, independent: bool = False) -> list[Path]:
    folder = root / ("testing" if split == "test" else "training")
    if not (folder / "velodyne").is_dir():
        raise InputError(
            f"There is no folder {folder / 'velodyne'}. Expected KITTI's object data as downloaded: "
            f"{folder.name}/ with velodyne/, calib/ and, for training, label_2/. "
            f"Point --data-root at the folder that holds {folder.name}/."
        )
    divide = alternate if independent else hold_none_out
    scans = scans_of_split(root, folder / "velodyne", split, frames, divide)
    if split == "test" and frames is None and not (root / "ImageSets" / "test.txt").exists():
        _refuse_partial(folder, scans)
    return scans


def _refuse_partial(folder: Path, scans: Sequence[Path]) -> None:
    """The calibrations are a small download of their own, so they show which frames there should be."""
    present = {path.stem for path in scans}
    if absent := sorted(path.stem for path in folder.glob("calib/[!.]*.txt") if path.stem not in present):
        raise InputError(
            f"{folder} has a calibration but no scan for {many(len(absent), 'frame')}: {some(absent, 5)}. A submission "
            f"needs the whole test split. Unpack the scans again, or give {folder / 'velodyne'} to predict on these."
        )


def _read_cameras(
    folder: Path, names: Sequence[str], image_size: Sequence[int] | None, camera_view: bool, turn_scans: bool
) -> list[Camera]:
    """`image_size` serves the frames that have no picture."""
    if image_size is not None and (len(image_size) != 2 or min(image_size) < 1):
        raise InputError(f"image_size={image_size!r} must be a width and a height in pixels, such as [1920, 1200].")
    width, height = image_size or USUAL_IMAGE_SIZE
    suffixes = Image.registered_extensions()
    pictures = {path.stem: path for path in sorted(folder.glob("image_2/*")) if path.suffix.lower() in suffixes}
    cameras = []
    for name in names:
        calibration = folder / "calib" / f"{name}.txt"
        picture = pictures.get(name)
        size = _size_of(picture) if picture else (width, height)
        cameras.append(read_camera(calibration, size, camera_view, turn_scans))
        _check_size(cameras[-1], calibration, picture, assumed=picture is None and image_size is None)
    unseen = sum(name not in pictures for name in names)
    if image_size is None and unseen:
        log.info("%d frames have no image in image_2/; its size is taken as %d x %d", unseen, width, height)
    return cameras


def _size_of(path: Path) -> tuple[int, int]:
    with open_picture(path) as image:
        return image.size


def _check_size(camera: Camera, calibration: Path, picture: Path | None, assumed: bool) -> None:
    """Scans and detections are cut to the picture, so with a wrong size they would lose the labelled objects."""
    centre = camera.projection[:2, 2]
    tolerance = _OFF_CENTRE if assumed else 0.5
    if np.abs(centre / camera.image_size - 0.5).max() < tolerance:
        return
    found = f"{calibration} puts the optical centre at ({centre[0]:.0f}, {centre[1]:.0f})"
    size = "{} x {}".format(*camera.image_size)
    if assumed:
        raise InputError(
            f"{found}, so its camera is not KITTI's of {size} pixels, and image_2/ has no picture that gives the size. "
            "Add the pictures, or set image_size=[WIDTH, HEIGHT]."
        )
    raise InputError(
        f"{found}, which is outside the {size} pixels of {picture or 'image_size'}. "
        "Use the size for which the camera was calibrated."
    )
