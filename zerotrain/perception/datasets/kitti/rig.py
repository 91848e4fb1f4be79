"""Each frame's camera, from the folders calib/ and image_2/."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from zerotrain.errors import InputError
from zerotrain.perception.datasets.kitti.camera import USUAL_IMAGE_SIZE, Camera, read_camera
from zerotrain.perception.datasets.picture_files import open_picture

log = logging.getLogger(__name__)

# KITTI's optical centres lie within 4% of its pictures' size from their middle.
_OFF_CENTRE = 0.1


def read_cameras(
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
    if image_size is None and (unseen := sum(name not in pictures for name in names)):
        log.info("%d frames have no image in image_2/; its size is taken as %d x %d", unseen, width, height)
    return cameras


def _size_of(path: Path) -> tuple[int, int]:
    with open_picture(path) as image:
        return image.size


def _check_size(camera: Camera, calibration: Path, picture: Path | None, assumed: bool) -> None:
    """Scans and detections are cut to the picture, so with a wrong size they would lose the labelled objects."""
    centre = camera.projection[:2, 2]
    if np.abs(centre / camera.image_size - 0.5).max() < (_OFF_CENTRE if assumed else 0.5):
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
