"""How messages word counts and long lists."""

from collections.abc import Collection


def many(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def some(names: Collection[str], most: int = 12) -> str:
    return ", ".join(list(names)[:most]) + ", ..." * (len(names) > most)
