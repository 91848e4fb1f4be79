"""How messages word counts and long lists."""

from collections.abc import Collection


def many(count: int, noun: str) -> str:
    ending = "" if count == 1 else "s"
    return f"{count:,} {noun}{ending}"


def some(names: Collection[str], most: int = 12) -> str:
    listed = ", ".join(list(names)[:most])
    return f"{listed}, ..." if len(names) > most else listed
