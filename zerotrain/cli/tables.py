"""Printing results."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(len(row[i]) for row in cells) for i in range(len(header))]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def format_json(value: Any) -> str:
    """Strict JSON, in which a number that is not finite is null."""

    def finite(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {key: finite(part) for key, part in item.items()}
        if isinstance(item, list | tuple):
            return [finite(part) for part in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=2)


def format_scores(scores: Mapping[str, float], as_json: bool) -> str:
    if as_json:
        return format_json(scores)
    return format_table(["score", "value"], [[name, f"{value:.6g}"] for name, value in scores.items()])
