"""Every Python block of the manual runs or is checked as a config. One process follows all the pages."""

import json
import sys

import pytest

from tests.launch import run
from tests.manual.blocks import CHECKED_LANGUAGES, PAGES, blocks_of, checked_blocks_of

BLOCKS = [block for page in PAGES for block in checked_blocks_of(page)]
PAGES_WITH_BLOCKS = sorted({block.page for block in BLOCKS})
# Blocks that must not pass, with a part of each error.
MISTAKES = {
    "zerotrain.wrap(torch.nn.Identity(), zero=3)": "unexpected keyword argument 'zero'",
    "def shuffled(count):\n    return numpy.arange(count)": "Nothing defines ['numpy']",
    "def colate(self, samples): ...": "No protocol has the method colate",
    "def loss_weight(self, batch, rank): ...": "No protocol has the method loss_weight",
    "# whole.py\ntorch.ones(1)": "name 'torch' is not defined",
    "engine = dict(stage=3)": "engine.stage",
    'scheduler = dict(type="cosine")': "scheduler",
    'model = dict(type="pointpillars", pilar_size=0.2)': "pilar_size",
    'optimizer = dict(type="torch.optim:NAdam", decay=0.1)': "'decay'",
    "engine = dict(options=dict(torch=dict(static_graph=True)))": "static_graph",
}


@pytest.fixture(scope="module")
def wrong_page(tmp_path_factory):
    page = tmp_path_factory.mktemp("wrong") / "wrong.md"
    page.write_text("\n".join(f"```python\n{text}\n```\n" for text in MISTAKES))
    return page


@pytest.fixture(scope="module")
def errors(tmp_path_factory, wrong_page):
    folder = tmp_path_factory.mktemp("manual")
    offline = {"HF_HOME": str(folder / "hub"), "HF_HUB_OFFLINE": "1"}
    run(sys.executable, "-m", "tests.manual.follow", *PAGES_WITH_BLOCKS, wrong_page, cwd=folder, env=offline)
    return json.loads((folder / "errors.json").read_text())


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_a_block_runs_or_is_a_sound_config(errors, block):
    error = errors.get(block.place, f"The page's set-up failed:\n{errors[str(block.page)]}")
    assert error is None, error


@pytest.mark.parametrize("page", PAGES_WITH_BLOCKS, ids=lambda page: page.name)
def test_what_a_pages_blocks_define_works(errors, page):
    assert errors[str(page)] is None, errors[str(page)]


def test_wrong_blocks_are_found(errors, wrong_page):
    for block, expected in zip(checked_blocks_of(wrong_page), MISTAKES.values(), strict=True):
        assert expected in (errors[block.place] or ""), block.text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_block_escapes_by_its_fence(page):
    blocks = blocks_of(page)
    assert 2 * len(blocks) == page.read_text().count("```")
    assert {block.language for block in blocks} <= {*CHECKED_LANGUAGES, "sh", "text", "diff"}
