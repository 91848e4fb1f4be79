from collections import Counter

import pytest

from tests.capped import capped
from tests.perception.datasets.fuzzing import READERS, outcome

CASES = {"coco": 60, "nuscenes": 60, "scenario": 60, "tf_example": 60}
# Seeds with which a long run has found a fault.
FINDINGS = {"pictures": [1417, 7991]}


@pytest.mark.parametrize("name", READERS)
def test_a_damaged_file_is_read_soundly_or_refused_by_name(tmp_path, name):
    def outcomes():
        case = READERS[name](tmp_path)
        seeds = [*range(CASES.get(name, 150)), *FINDINGS.get(name, ())]
        return Counter(outcome(name, case, seed, tmp_path) for seed in seeds)

    assert capped(outcomes, mib=1024, seconds=60).keys() == {"read", "refused"}
