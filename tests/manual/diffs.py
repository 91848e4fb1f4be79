"""The manual's `diff` blocks, whose hunks have no line numbers."""

from tests.manual.blocks import blocks_of


def diffs_of(page):
    return [block.text for block in blocks_of(page) if block.language == "diff"]


def applied(diff, text, old="-", new="+"):
    for hunk in diff.split("@@\n"):
        lines = [line for line in hunk.splitlines(keepends=True) if not line.startswith(("--- ", "+++ "))]
        before, after = ("".join(line[1:] for line in lines if line[0] in (" ", sign)) for sign in (old, new))
        assert text.count(before) == 1, before
        text = text.replace(before, after)
    return text


def undone(diff, text):
    return applied(diff, text, old="+", new="-")
