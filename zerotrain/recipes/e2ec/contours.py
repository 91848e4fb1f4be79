"""Turns polygons, (points, 2) arrays of x and y in input pixels, into E2EC's training targets."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from zerotrain.errors import require
from zerotrain.perception.datasets.coco import clip, signed_area

STRIDE = 4
VERTICES = 128
DENSE_POINTS = 10 * VERTICES
MIN_AREA = 5 * STRIDE**2
KEY_TOLERANCE = 3 * STRIDE
GAUSSIAN_OVERLAP = 0.7
DIRECTIONS = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])


def box_centre(polygon: np.ndarray) -> np.ndarray:
    return (polygon.min(axis=0) + polygon.max(axis=0)) / 2


def align(polygon: np.ndarray) -> np.ndarray:
    """Multi-direction alignment: four arcs of 32 vertices, which start at +y, +x, -y and -x of the box centre.

    A winding outline can meet the directions out of turn. As published, the contour still visits them in turn, and so
    goes round more than once.
    """
    if signed_area(polygon) > 0:
        polygon = polygon[::-1]
    ring = np.concatenate([polygon, polygon[:1]])
    travelled = np.concatenate([[0], np.linalg.norm(np.diff(ring, axis=0), axis=1).cumsum()])

    def points_at(laps: np.ndarray) -> np.ndarray:
        return np.stack([np.interp(laps % 1 * travelled[-1], travelled, values) for values in ring.T], axis=1)

    rays = points_at(np.arange(DENSE_POINTS) / DENSE_POINTS) - box_centre(polygon)
    cosines = rays @ DIRECTIONS.T / np.linalg.norm(rays, axis=1, keepdims=True).clip(min=1e-9)
    anchors = cosines.argmax(axis=0) / DENSE_POINTS
    corners = anchors[0] + np.append(0, ((np.roll(anchors, -1) - anchors) % 1).cumsum())
    return points_at(np.linspace(corners[:-1], corners[1:], VERTICES // 4, endpoint=False, axis=1).ravel())


def key_vertices(contour: np.ndarray) -> np.ndarray:
    """Marks the vertices that Douglas-Peucker keeps. It starts from vertex 0, which is always one."""
    kept = require("cv2", "coco").approxPolyDP(contour.astype(np.float32), KEY_TOLERANCE, closed=False)
    marks = np.zeros(len(contour), dtype=bool)
    marks[0] = True
    # An open line keeps both its ends, and here they are neighbours.
    marks[np.abs(kept[:-1] - contour).sum(axis=2).argmin(axis=1)] = True
    return marks


def gaussian_radius(width: float, height: float) -> int:
    """CenterNet's radius for a box measured in cells. Of its three candidates this one is always the least."""
    width = math.ceil(width)
    height = math.ceil(height)
    half_slope = GAUSSIAN_OVERLAP * (width + height)
    return int(math.sqrt(half_slope**2 + 4 * GAUSSIAN_OVERLAP * (1 - GAUSSIAN_OVERLAP) * width * height) - half_slope)


def make_targets(parts: Iterable[tuple[int, np.ndarray]], width: int, height: int) -> dict[str, Tensor]:
    """The targets of one canvas, from (label, polygon) pairs: a row for each polygon with enough area on it."""
    clipped = ((label, clip(polygon, width, height)) for label, polygon in parts)
    kept = [(label, polygon) for label, polygon in clipped if abs(signed_area(polygon)) > MIN_AREA]
    polygons = [polygon for _, polygon in kept]
    contours = [align(polygon) for polygon in polygons]
    keys = [key_vertices(contour) for contour in contours]
    cells = np.array([box_centre(polygon) / STRIDE for polygon in polygons]).reshape(-1, 2)
    radii = [gaussian_radius(*np.ptp(polygon, axis=0) / STRIDE) for polygon in polygons]
    last_cell = [width // STRIDE - 1, height // STRIDE - 1]
    return {
        "labels": torch.tensor([label for label, _ in kept], dtype=torch.long),
        "cells": torch.tensor(cells.round().clip(0, last_cell), dtype=torch.long),
        "radii": torch.tensor(radii, dtype=torch.long),
        "contours": torch.tensor(np.array(contours), dtype=torch.float32).reshape(-1, VERTICES, 2),
        "keys": torch.tensor(np.array(keys), dtype=torch.bool).reshape(-1, VERTICES),
    }
