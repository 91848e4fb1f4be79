"""How many of each package's own configs translate with nothing that changes the training left out."""

import json

import pytest

from tests import launch
from tests.sampling import in_ci

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("package", "least_trainable"), [in_ci("mmdet3d", 115), ("mmdet", 700), ("mmseg", 650)])
def test_nine_in_ten_translate_whole(python, package, least_trainable):
    found = json.loads(launch.run(python, "-m", "tests.openmmlab.census", package, timeout=850).stdout.splitlines()[-1])
    assert found["trainable"] >= least_trainable, found
    assert found["whole"] >= 0.9 * found["trainable"], found
