"""Run lengths against pycocotools and OpenCV on the whole picture."""

import cv2
import numpy as np
import pytest
from pycocotools import mask as masks

from zerotrain.perception.datasets.coco.rle import read_counts, trace, union


def random_mask(rng, height, width):
    """Blocks of random sizes, so that there are single pixels as well as long stretches of equal rows."""
    rows, columns = (np.cumsum(rng.random(side) < rng.choice([0.1, 0.4, 1])) for side in (height, width))
    return (rng.random((height + 1, width + 1)) < rng.choice([0, 0.1, 0.5, 0.9, 1]))[rows][:, columns].astype(np.uint8)


def encoded(pixels):
    rle = masks.encode(np.asfortranarray(pixels))
    return rle | {"counts": rle["counts"].decode()}


def test_masks_are_read_joined_and_traced_as_their_pixels_are():
    rng = np.random.default_rng(0)
    for _ in range(400):
        height, width = rng.integers(1, 70, 2).tolist()
        parts = [random_mask(rng, height, width) for _ in range(rng.integers(1, 4))]
        whole = np.maximum.reduce(parts)
        counts = union([read_counts(encoded(part), height, width) for part in parts], height * width)
        rle = masks.frPyObjects({"size": [height, width], "counts": counts}, height, width)
        assert rle["counts"].decode() == encoded(whole)["counts"]
        borders, _ = cv2.findContours(np.ascontiguousarray(whole), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        assert [part.tolist() for part in trace(counts, height, width)] == [(b[:, 0] + 0.5).tolist() for b in borders]


def test_runs_of_no_length_are_closed_up():
    assert union([np.array([0, 0, 2, 3, 0, 1, 4, 0])], 10).tolist() == [2, 4, 4]


@pytest.mark.parametrize(
    "counts",
    [
        *("", "5o", "5\x005", "5é", "o" * 40 + "0", "N<", "55 "),
        *([], [11, -1], [2**32, 10], [2**63, 2**63, 10], [10**400], [4.5, 5.5], [float("nan")], [[5, 5]], ["10"], None),
    ],
    ids=lambda counts: ascii(counts)[:20],
)
def test_counts_that_pycocotools_would_trust_are_refused(counts):
    with pytest.raises(ValueError, match="do not cover"):
        read_counts({"size": [2, 5], "counts": counts}, 2, 5)
