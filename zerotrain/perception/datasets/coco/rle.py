"""Masks as run lengths: in turn outside and inside the mask, down each column of the picture.

pycocotools trusts such counts, and takes memory for the whole picture. Here the cost follows the number of runs.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from zerotrain.errors import require

# A number is up to six characters of five bits, the lowest first. All but the last have a sixth bit set.
_COMPRESSED = re.compile(r"(?:[P-o]{0,5}[0-O])++")
_MORE = 32
_NEGATIVE = 16


def read_counts(rle: dict[str, Any], height: int, width: int) -> np.ndarray:
    """The run lengths of an RLE in either form. It raises ValueError unless they cover the picture exactly."""
    size = rle["size"]
    if size != [height, width]:
        raise ValueError(f"its RLE has size {size}, but the image's [height, width] is {[height, width]}")
    counts = _decompressed(rle["counts"]) if isinstance(rle["counts"], str) else np.array(rle["counts"])
    if counts.ndim == 1 and counts.dtype.kind in "if" and ((counts >= 0) & (counts <= height * width)).all():
        whole = counts.astype(np.int64)
        if (whole == counts).all() and whole.sum() == height * width:
            return whole
    raise ValueError(f"its RLE counts do not cover the image's {height} x {width} pixels")


def union(masks: Sequence[np.ndarray], pixels: int) -> np.ndarray:
    """The counts of all the masks together, of which only the first can be 0. An empty mask has one count."""
    spans = [counts.cumsum()[: len(counts) // 2 * 2].reshape(-1, 2) for counts in masks]
    edges = np.concatenate([np.empty((0, 2), np.int64), *spans])
    starts, stops = np.sort(edges[edges[:, 0] < edges[:, 1]], axis=0).T
    gaps = np.flatnonzero(starts[1:] > stops[:-1])
    joined = np.sort(np.concatenate([starts[:1], starts[gaps + 1], stops[gaps], stops[-1:]]))
    return np.diff(joined[joined < pixels], prepend=0, append=pixels)


def trace(counts: np.ndarray, height: int, width: int) -> list[np.ndarray]:
    """The outer border of each part of a mask, through the centres of its pixels."""
    # Of a stretch of equal rows or columns, only the first and the last can hold a corner, so the rest are not drawn.
    x, y = np.divmod(counts.cumsum()[:-1], height)
    rows = np.unique(np.concatenate([y - 1, y, [0, height - 1]]).clip(0, height - 1))
    columns = np.unique(np.concatenate([x - 1, x, x + 1, [0, width - 1]]).clip(0, width - 1))
    ends = np.searchsorted(columns, x) * len(rows) + np.searchsorted(rows, y)
    lengths = np.diff(ends, prepend=0, append=len(rows) * len(columns))
    values = (np.arange(len(counts)) % 2).astype(np.uint8)
    pixels = np.ascontiguousarray(values.repeat(lengths).reshape(len(columns), len(rows)).T)

    cv2 = require("cv2", "coco")
    borders, _ = cv2.findContours(pixels, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return [np.column_stack([columns[border[:, 0, 0]], rows[border[:, 0, 1]]]) + 0.5 for border in borders]


def _decompressed(text: str) -> np.ndarray:
    """There are no counts if the text is malformed."""
    if not _COMPRESSED.fullmatch(text):
        return np.zeros(0, np.int64)
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - ord("0")
    lasts = np.flatnonzero(codes < _MORE)
    lengths = np.diff(lasts, prepend=-1)
    firsts = lasts + 1 - lengths
    digits = codes % _MORE
    digits[lasts] -= np.where(digits[lasts] >= _NEGATIVE, _MORE, 0)
    counts = np.add.reduceat(digits * _MORE ** (np.arange(len(codes)) - firsts.repeat(lengths)), firsts)
    # From the fourth on, a number is the difference from the last run of the same kind.
    counts[1::2] = counts[1::2].cumsum()
    counts[2::2] = counts[2::2].cumsum()
    return counts
