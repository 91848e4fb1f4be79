import json

import pytest

from tests.engine.misuses import MISUSES, kept_reference
from tests.quick import quick_python


@pytest.fixture(scope="module")
def told(tmp_path_factory):
    out = tmp_path_factory.mktemp("misuses")
    quick_python("-m", "tests.engine.misuses", out)
    return [json.loads((out / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("zero", [1, 3])
@pytest.mark.parametrize("misuse", MISUSES)
def test_every_rank_is_told_the_name_and_the_way_out(told, misuse, zero):
    for message in (of_rank[f"{misuse.__name__} {zero}"] for of_rank in told):
        if (misuse, zero) == (kept_reference, 1):
            assert message is None, "a reference is as good as any while the weights are whole"
        else:
            assert message and all(word in message for word in MISUSES[misuse]), message
