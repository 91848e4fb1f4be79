"""Puts whole texts together into rows of a limited length."""

import bisect
from collections import defaultdict
from collections.abc import Sequence


def pack(lengths: Sequence[int], room: int) -> list[list[int]]:
    """The indices of each row's texts. From the longest down, each goes into the fullest row that it fits."""
    rows: list[list[int]] = []
    rows_by_space: dict[int, list[list[int]]] = defaultdict(list)
    # The keys above that have a row, in order. There are at most `room`, however many texts there are.
    spaces: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        at = bisect.bisect_left(spaces, lengths[index])
        if at == len(spaces):
            space = room
            row: list[int] = []
            rows.append(row)
        else:
            space = spaces[at]
            row = rows_by_space[space].pop()
            if not rows_by_space[space]:
                del spaces[at]
        row.append(index)
        space -= lengths[index]
        if not rows_by_space[space]:
            bisect.insort(spaces, space)
        rows_by_space[space].append(row)
    # Without shuffling, the longest texts would otherwise all come first.
    return sorted(map(sorted, rows))
