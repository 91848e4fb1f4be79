import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.image import imread

from zerotrain.errors import InputError
from zerotrain.perception.metrics.segmentation import SegmentationIoU

METRIC = SegmentationIoU(["a", "b", "c"])


def scans(*pairs):
    """Predictions and a batch, from a (truth, prediction) pair of lists per scan."""
    labels = torch.tensor([label for truth, _ in pairs for label in truth], dtype=torch.long)
    points = torch.rand(len(labels), 4, generator=torch.Generator().manual_seed(0))
    sizes = [len(truth) for truth, _ in pairs]
    ids = [f"scan{index}" for index in range(len(pairs))]
    predictions = [torch.tensor(predicted, dtype=torch.long) for _, predicted in pairs]
    return predictions, dict(points=points, labels=labels, sizes=sizes, ids=ids)


def score(*pairs):
    return METRIC.compute(METRIC.process(*scans(*pairs)))


def test_a_worked_example_pools_the_scans_and_skips_label_0_and_absent_classes():
    scores = score(([1, 1, 1, 2, 0], [1, 1, 2, 2, 3]), ([], []), ([1], [1]))
    assert scores == pytest.approx({"IoU/a": 75, "IoU/b": 50, "mIoU": 62.5, "accuracy": 80})


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3))), st.integers(0, 10))
def test_any_split_matches_counting_sets(points, cut):
    truth, predicted = map(list, zip((1, 2), *points, strict=True))
    scores = score((truth[:cut], predicted[:cut]), (truth[cut:], predicted[cut:]))
    for label, name in enumerate("abc", 1):
        real, found = ({i for i, x in enumerate(side) if x == label and truth[i]} for side in (truth, predicted))
        expected = pytest.approx(100 * len(real & found) / len(real | found)) if real | found else None
        assert scores.get(f"IoU/{name}") == expected


def test_pictures_show_wrong_points_in_black(tmp_path):
    METRIC.draw(*scans(([1] * 999, [1] * 999), ([1] * 999, [2] * 999), ([], [])), tmp_path / "pictures")
    right, wrong, _ = (imread(tmp_path / "pictures" / f"scan{index}.png")[..., :3] for index in range(3))
    assert np.sum(wrong.max(-1) < 0.1) > np.sum(right.max(-1) < 0.1) + 3000


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        (([4], [1]), "outside 0 to 3"),
        (([1], [4]), "outside 0 to 3"),
        (([1], [1, 1]), "shape"),
        (([0], [1]), "No point"),
    ],
)
def test_what_cannot_be_scored_is_refused(pair, message):
    with pytest.raises(InputError, match=message):
        score(pair)


def test_classes_come_by_name_or_as_a_list():
    assert [len(SegmentationIoU(name).classes) for name in ("nuscenes", "semantickitti")] == [16, 19]
    for classes in ("kitti", [], ["a", "a"]):
        with pytest.raises(InputError, match="distinct names"):
            SegmentationIoU(classes)
