"""Finds the fenced blocks of the manual."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]
PAGES = [*sorted(REPO.glob("*.md")), *sorted((REPO / "docs").rglob("*.md"))]
CHECKED_LANGUAGES = ("python", "yaml")

_FENCED = re.compile(r"^ *```(.*)\n((?s:.*?))^ *```$", re.MULTILINE)
_FILE_NAME = re.compile(r"# (\w+\.py)\n")


@dataclass(frozen=True)
class Block:
    """`line` is that of the opening fence."""

    page: Path
    line: int
    language: str
    text: str

    def __str__(self) -> str:
        return f"{self.page.name}:{self.line}"

    @property
    def place(self) -> str:
        return f"{self.page}:{self.line}"

    @property
    def file_name(self) -> str | None:
        """The name in its first line, under which the reader is to save it."""
        match = _FILE_NAME.match(self.text)
        return match[1] if match else None


def blocks_of(page: Path) -> list[Block]:
    text = page.read_text()
    found = []
    for match in _FENCED.finditer(text):
        line = text.count("\n", 0, match.start()) + 1
        found.append(Block(page, line, language=match[1], text=textwrap.dedent(match[2])))
    return found


def checked_blocks_of(page: Path) -> list[Block]:
    return [block for block in blocks_of(page) if block.language in CHECKED_LANGUAGES]
