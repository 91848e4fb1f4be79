"""Follows docs/learn/tutorial.md as a reader would."""

import re

import pytest

from tests.launch import REPO, run


@pytest.mark.slow
@pytest.mark.ci
def test_its_commands_give_what_it_says(tmp_path):
    said = ""
    for kind, text in re.findall(
        r"^```(\w+)\n(.*?)^```", (REPO / "docs/learn/tutorial.md").read_text(), re.MULTILINE | re.DOTALL
    ):
        if kind == "python":
            (tmp_path / text.split()[1]).write_text(text)
        else:
            said += run("sh", "-ec", text, cwd=tmp_path).stdout
    assert re.search(r"torch +3 .* same", said) and "resumed from step 96" in said
    assert float(re.search(r"from plain.py is (\S+)\.", said)[1]) < 1e-4
    assert "The spirals are [0, 1, 2]" in said
