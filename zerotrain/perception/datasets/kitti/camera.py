"""The left colour camera: calibration, and boxes between its frame and the lidar's."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from zerotrain.errors import InputError
from zerotrain.perception.datasets.kitti.labels import Objects
from zerotrain.perception.datasets.kitti.text import read_lines
from zerotrain.perception.limits import CALIBRATION, MAX_NUMBER
from zerotrain.perception.ops.boxes import box_corners

USUAL_IMAGE_SIZE = (1242, 375)
_MATRICES = {"P2": (3, 4), "R0_rect": (3, 3), "Tr_velo_to_cam": (3, 4)}
_LAYOUT = "KITTI's calibration: the lines 'P2:' and 'Tr_velo_to_cam:' with 12 numbers each, and 'R0_rect:' with 9"
_IN_TRACKING_SET = {"R_rect": "R0_rect", "Tr_velo_cam": "Tr_velo_to_cam"}
# A matrix may turn millimetres into metres. One that shrinks much more has lost a direction.
_LEAST_SCALE = 1e-4
_NEAREST_DEPTH = 0.1
_USUAL_AXES = np.array([[0.0, -1, 0], [0, 0, -1], [1, 0, 0]])
# About 2 degrees. KITTI's own lidar is about 1 degree off these axes, which the published recipes disregard.
_NEARLY_USUAL = 0.035


@dataclass
class Camera:
    from_lidar: np.ndarray
    """(4, 4): lidar coordinates to rectified camera coordinates."""
    projection: np.ndarray
    """(3, 4): rectified camera coordinates to pixels."""
    image_size: tuple[int, int]
    turn: np.ndarray | None = None
    """(3, 3): from a scan's own axes to ahead, left and up, where they differ. `from_lidar` starts after it."""
    bounds_labels: bool = True
    """Whether only what the camera sees is labelled, so that other points and boxes are left out."""

    @property
    def has_usual_axes(self) -> bool:
        """Whether the points that `prepare` gives have x ahead of the camera, y to its left and z up."""
        return bool(np.abs(_USUAL_AXES.T @ self.from_lidar[:3, :3] - np.eye(3)).max() < _NEARLY_USUAL)

    def prepare(self, points: np.ndarray) -> np.ndarray:
        """A scan's points (N, 4) on the usual axes, less those where nothing is labelled."""
        if self.turn is not None:
            points = np.column_stack([points[:, :3] @ self.turn.T, points[:, 3:]]).astype(np.float32)
        return points[self.sees(points)] if self.bounds_labels else points

    def covers(self, boxes: np.ndarray) -> np.ndarray:
        """A mask of the boxes of which some part is where `prepare` leaves points."""
        if not self.bounds_labels:
            return np.ones(len(boxes), dtype=bool)
        _, shown = self._image_boxes(boxes)
        return image_areas(shown) > 0

    def sees(self, points: np.ndarray) -> np.ndarray:
        """A mask of the lidar points that fall in the image."""
        u, v, depth = _transform(points[:, :3], self.projection @ self.from_lidar).T
        width, height = self.image_size
        return (depth > 0) & (u >= 0) & (u < width * depth) & (v >= 0) & (v < height * depth)

    def lidar_boxes(self, objects: Objects) -> np.ndarray:
        """The objects as boxes (N, 7) in the lidar's frame."""
        centres = _transform(objects.bottoms, np.linalg.inv(self.from_lidar))
        centres[:, 2] += objects.sizes[:, 2] / 2
        return np.column_stack([centres, objects.sizes, _wrap(objects.yaws)]).astype(np.float32)

    def objects(self, boxes: np.ndarray, names: np.ndarray, scores: np.ndarray) -> Objects:
        """The inverse of `lidar_boxes`. With `bounds_labels`, boxes that are wholly out of the image are left out."""
        boxes = boxes.astype(np.float64)
        bottoms = _transform(boxes[:, :3] - np.outer(boxes[:, 5] / 2, [0, 0, 1]), self.from_lidar)
        rotations = _wrap(-boxes[:, 6] - np.pi / 2)
        alphas = _wrap(rotations - np.arctan2(bottoms[:, 0], bottoms[:, 2]))

        whole, shown = self._image_boxes(boxes)
        truncation = 1 - image_areas(shown) / np.maximum(image_areas(whole), 1e-9)

        occlusion = np.zeros(len(boxes))
        height_width_length = boxes[:, 5:2:-1]
        columns = [truncation, occlusion, alphas, shown, height_width_length, bottoms, rotations, scores]
        objects = Objects.of(names, np.column_stack(columns))
        if not self.bounds_labels:
            return objects
        return objects[(image_areas(shown) > 0) & (bottoms[:, 2] > 0)]

    def _image_boxes(self, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rectangles around the boxes' corners, and the parts of those that are in the image."""
        corners = _transform(box_corners(torch.from_numpy(boxes)).numpy(), self.projection @ self.from_lidar)
        pixels = corners[..., :2] / np.maximum(corners[..., 2:], _NEAREST_DEPTH)
        whole = np.concatenate([pixels.min(axis=1), pixels.max(axis=1)], axis=1)
        in_front = (corners[..., 2] > 0).any(axis=1, keepdims=True)
        return whole, whole.clip(0, np.tile(self.image_size, 2) - 1) * in_front


def image_areas(image_boxes: np.ndarray) -> np.ndarray:
    """The areas of rows of (left, top, right, bottom)."""
    return (image_boxes[:, 2:] - image_boxes[:, :2]).prod(axis=1)


def read_camera(path: Path, image_size: tuple[int, int], bounds_labels: bool = True, may_turn: bool = True) -> Camera:
    """Read a calibration file."""
    matrices = {}
    for line in read_lines(path, _LAYOUT, CALIBRATION):
        name = line.fields[0].removesuffix(":")
        name = _IN_TRACKING_SET.get(name, name)
        if name in _MATRICES:
            rows, columns = _MATRICES[name]
            matrices[name] = np.eye(4)
            matrices[name][:rows, :columns] = np.reshape(line.numbers(1, [rows * columns]), (rows, columns))
    for name in _MATRICES:
        if name not in matrices:
            raise InputError(f"{path} has no line for {name}. Expected {_LAYOUT}.")
        if np.linalg.norm(matrices[name][:3, :3], -2) < _LEAST_SCALE:
            raise InputError(f"{path}: {name} cannot be inverted. Expected {_LAYOUT}.")
    from_lidar = matrices["R0_rect"] @ matrices["Tr_velo_to_cam"]
    if np.abs(from_lidar).max() > MAX_NUMBER or np.linalg.norm(from_lidar[:3, :3], -2) < _LEAST_SCALE:
        raise InputError(f"{path}: R0_rect and Tr_velo_to_cam do not place a camera. Expected {_LAYOUT}.")
    turn = _USUAL_AXES.T @ from_lidar[:3, :3]
    if not may_turn or np.abs(turn - np.eye(3)).max() < _NEARLY_USUAL:
        return Camera(from_lidar, matrices["P2"][:3], image_size, None, bounds_labels)
    from_lidar[:3, :3] = _USUAL_AXES
    return Camera(from_lidar, matrices["P2"][:3], image_size, turn, bounds_labels)


def read_road(path: Path, camera: Camera) -> np.ndarray:
    """Read a file of planes/, as (a, b, c) such that the road is at z = a x + b y + c in the lidar's frame."""
    layout = "a header, then a last line with the 4 coefficients of the road's plane"
    lines = list(read_lines(path, layout, CALIBRATION))
    plane = np.zeros(4)
    if lines:
        plane = np.array(lines[-1].numbers(0, [4])) @ camera.from_lidar
    if np.abs(plane).max() >= MAX_NUMBER * abs(plane[2]):
        raise InputError(f"{path} holds no road plane. Expected {layout}. Mend the file or remove it.")
    return -plane[[0, 1, 3]] / plane[2]


def _transform(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return points @ matrix[:3, :3].T + matrix[:3, 3]


def _wrap(angles: np.ndarray) -> np.ndarray:
    return np.arctan2(np.sin(angles), np.cos(angles))
