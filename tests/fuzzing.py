"""Damages valid files at random, and runs a reader on many of them."""

import json
import logging
import os
import re
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import numpy as np

NUMBERS = [0, -1, 1, 2, 3, 255, 60_000, 99_999, 2**31 - 1, 2**31, 2**32, 2**63, 10**30, 10**400, 0.5, 1e-30, 1e-320]
NUMBERS += [1e7, 1e19, 3e38, -1e39, 1e300, float("inf"), float("nan")]
WORDS = [*map(str, NUMBERS), "", "9" * 5000, "1_0", "0x10", "٣", "²", "\0", "#", "F", "U", "I", "V", "4,4", "(2,)f"]
NAMES = ["", ".", "..", "../a", "/a", "a/b", "a\0", "\ud800", "x" * 300, "a/" * 3000, "$_$", "a\nb", "%00", "P" * 9]
VALUES = [*NUMBERS, *NAMES, None, True, [], {}, [[]], [{}], [None], [1, 2], {"size": 1}]
_SECONDS_FOR_A_CASE = 10


def damaged_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        start = rng.randrange(len(content) + 1)
        stop = start + rng.choice([1, 2, 4, 8, 40])
        number = rng.choice([number for number in NUMBERS if isinstance(number, float)])
        with np.errstate(over="ignore"):
            patterns = [rng.randbytes(stop - start), np.float32(number).tobytes(), np.float64(number).tobytes()]
        pattern = rng.choice([*patterns, b"\xff\xff\xff\x7f", bytes(4), bytes([rng.randrange(256)])])
        match rng.randrange(8):
            case 0:
                del content[start:stop]
            case 1:
                content[start:start] = content[start:stop] * rng.choice([1, 2, 100])
            case 2:
                del content[start:]
            case _:
                content[start : start + len(pattern)] = pattern[: len(content) - start]
    return bytes(content)


def damaged_text(content, rng, head=None):
    """It mostly replaces words, among the first `head` bytes if that is given."""
    if rng.random() < 0.25:
        return damaged_bytes(content, rng)
    for _ in range(rng.choice([1, 1, 2, 4])):
        start, stop = rng.choice([word.span() for word in re.finditer(rb"[^\s(),']+", content[:head])])
        content = content[:start] + rng.choice(WORDS).encode() + content[stop:]
    return content


def places(holder):
    """Each list or dict within it, with each of its keys. Of a long list, only the first few count."""
    for key in list(holder) if isinstance(holder, dict) else range(min(len(holder), 11)):
        yield holder, key
        if isinstance(holder[key], list | dict):
            yield from places(holder[key])


def damaged_json(content, rng):
    if rng.random() < 0.1:
        return damaged_text(content, rng)
    return json.dumps(damaged_value(json.loads(content), rng)).encode()


def damaged_value(value, rng):
    top = [value]
    for _ in range(rng.choice([1, 1, 2, 3])):
        holder, key = rng.choice(list(places(top)))
        if isinstance(holder[key], str) and rng.random() < 0.4:
            holder[key] = damaged_bytes(holder[key].encode(errors="replace"), rng).decode("latin-1")
        elif isinstance(holder[key], int) and rng.random() < 0.5:
            holder[key] = rng.choice([0, 1, rng.randint(-99, 99), rng.randint(-99_999, 99_999)])
        elif holder is not top and rng.random() < 0.1:
            del holder[key]
        else:
            holder[key] = json.loads(json.dumps(rng.choice(VALUES)))
    return top[0]


def fuzz(readers, outcome):
    """The command `python -m MODULE SECONDS [READER ...]`. It prints the first seed of each fault that it finds."""
    seconds = float(sys.argv[1])
    logging.disable()
    resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
    signal.signal(signal.SIGVTALRM, _out_of_time)
    for name in sys.argv[2:] or readers:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch).resolve()
            os.environ["ZEROTRAIN_CACHE"] = str(folder / "cache")
            case = readers[name](folder)
            counts = Counter()
            start = time.process_time()
            while time.process_time() < start + seconds:
                seed = counts.total()
                signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS_FOR_A_CASE)
                try:
                    found = outcome(name, case, seed, folder)
                except Exception as error:
                    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "site-" not in frame[0]]
                    found = f"{type(error).__name__} at {Path(frames[-1].filename).name}:{frames[-1].lineno}"
                    if found not in counts:
                        print(f"{name}, seed {seed}: {found}: {str(error)[:150]!a}", flush=True)
                counts[found] += 1
            print(f"{name}: {counts.total():,} cases in {seconds:g} s: {dict(counts)}", flush=True)


def _out_of_time(*_):
    raise TimeoutError
