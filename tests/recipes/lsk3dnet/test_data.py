import pickle

import numpy as np
import pytest

from zerotrain.errors import InputError
from zerotrain.recipes.lsk3dnet import SemanticKitti, SyntheticLidarseg
from zerotrain.recipes.lsk3dnet.data import AUGMENTATIONS

PLAIN = SyntheticLidarseg()[0]


def augmented(names, seed, off=()):
    scans = pickle.loads(pickle.dumps(SyntheticLidarseg(augmentations=names)))
    scans.augmentations_off = frozenset(off)
    np.random.seed(seed)
    return scans[0]


def test_generated_scenes_depend_on_seed_and_index_alone():
    np.testing.assert_equal(SyntheticLidarseg(size=3)[0], PLAIN)
    assert set(PLAIN["labels"]) == set(range(7))
    for other in (SyntheticLidarseg(seed=1)[0], SyntheticLidarseg()[1]):
        assert not np.array_equal(other["points"], PLAIN["points"])


def test_augmentation_follows_the_global_seed_and_can_be_switched_off():
    names = list(AUGMENTATIONS)
    np.testing.assert_equal(augmented(names, 1), augmented(names, 1))
    assert not np.array_equal(augmented(names, 1)["points"], augmented(names, 2)["points"])
    np.testing.assert_equal(augmented(names, 1, off=names), PLAIN)


@pytest.mark.parametrize("seed", range(4))
def test_moves_are_a_similarity_in_the_plane_and_normals_turn_along(seed):
    moved = augmented(["rotate", "flip", "scale", "shift"], seed)
    before = np.column_stack([PLAIN["points"][:, :2], np.ones(len(PLAIN["points"]))])
    fit = np.linalg.lstsq(before, moved["points"][:, :2], rcond=None)[0]
    np.testing.assert_allclose(before @ fit, moved["points"][:, :2], atol=1e-4)
    larger, smaller = np.linalg.svd(fit[:2])[1]
    assert 0.95 <= larger <= 1.05
    assert smaller == pytest.approx(larger)
    assert 0 < np.abs(fit[2]).max() < 0.5
    np.testing.assert_array_equal(moved["labels"], PLAIN["labels"])
    walls = PLAIN["labels"] == 3
    assert np.median((PLAIN["normals"][walls, :2] @ fit[:2] / larger * moved["normals"][walls, :2]).sum(1)) > 0.95


@pytest.mark.parametrize("seed", range(3))
def test_dropout_replaces_up_to_a_fifth_by_the_first_point_and_its_label(seed):
    sample = augmented(["dropout"], seed)
    changed = (sample["points"] != PLAIN["points"]).any(1)
    assert 0 < changed.mean() < 0.22
    assert (sample["points"][changed] == PLAIN["points"][0]).all()
    np.testing.assert_array_equal(sample["labels"], np.where(changed, PLAIN["labels"][0], PLAIN["labels"]))


def test_a_real_scan_is_cropped_with_its_labels(samples):
    root = str(samples("semantickitti"))
    whole = SemanticKitti(root, "val")[0]
    ahead = SemanticKitti(root, "val", [0, -999, -999, 999, 999, 999])[0]
    for key in ("points", "labels"):
        np.testing.assert_array_equal(ahead[key], whole[key][whole["points"][:, 0] > 0])


@pytest.mark.parametrize(
    "wrong", [dict(augmentations=["mix"]), dict(augmentations="flip"), dict(point_range=[0, 1] * 3), dict(size=0)]
)
def test_a_wrong_setting_is_named(wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        SyntheticLidarseg(**wrong)
