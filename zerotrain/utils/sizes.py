"""Byte counts as people write them."""

import re

from zerotrain.errors import InputError

_UNITS = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _UNITS |= {f"{_prefix}ib": 1024**_power, _prefix: 1024**_power, f"{_prefix}b": 1000**_power}


def parse_size(size: int | str, key: str) -> int:
    """Bytes in `size`, which is a number of bytes or text such as "12MiB" or "1.5 GB"."""
    match = re.fullmatch(r"\s*(\d[\d_]{0,99}(?:\.\d*)?(?:e[-+]?\d{1,2})?)\s*([a-z]*)\s*", str(size).lower())
    count = int(float(match[1].replace("_", "")) * _UNITS.get(match[2], 0)) if match else 0
    if count <= 0:
        raise InputError(f'{key} must be a size such as "12MiB" or "20GiB", not {size!r}.')
    return count


def format_size(count: float) -> str:
    """`count` bytes in MiB, or in GiB from 10 GiB up."""
    if count >= 10 * 2**30:
        return f"{count / 2**30:,.1f} GiB"
    return f"{count / 2**20:,.{1 if count < 100 * 2**20 else 0}f} MiB"
