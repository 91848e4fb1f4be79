"""Follows docs/learn/tutorial.md as a reader would."""

import re

import pytest

from tests.launch import REPO, run
from tests.manual.diffs import applied


@pytest.mark.slow
@pytest.mark.ci
def test_its_commands_give_what_it_says(tmp_path):
    said = ""
    for kind, text in re.findall(
        r"^```(\w+)\n(.*?)^```", (REPO / "docs/learn/tutorial.md").read_text(), re.MULTILINE | re.DOTALL
    ):
        if kind == "python":
            (tmp_path / text.split()[1]).write_text(text)
        elif kind == "diff":
            if text.startswith("--- "):
                _, old, _, new, *_ = text.split()
                (tmp_path / new).write_text(applied(text, (tmp_path / old).read_text()))
        else:
            said += run("sh", "-ec", text, cwd=tmp_path).stdout
    assert re.search(r"torch +3 .* same", said) and "resumed from step 96" in said
    assert [float(found) < 1e-4 for found in re.findall(r"from plain.py is (\S+)\.", said)] == [True, True]
    assert "The spirals are [0, 1, 2]" in said
