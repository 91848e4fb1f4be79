"""Reads the stack of a rank's main thread, to say where it stands when the job has stalled."""

import sys
import sysconfig
import time
import traceback
from pathlib import Path
from types import FrameType

from zerotrain.runtime.faults.watch import Watch

WAITING = "waits for the others"
_CALLS_SHOWN = 4
_FILE_THAT_WAITS = "distributed_c10d.py"
_PACKAGE = Path(__file__).parents[2]
_LOOP = tuple(f"{_PACKAGE}/{part}/" for part in ("training", "data", "checkpoint"))
_ENGINES = ("/deepspeed/", "/colossalai/", f"{_PACKAGE}/engine/", f"{_PACKAGE}/runtime/")
_COLLECTIVES = (*_ENGINES, *(f"/torch/{part}/" for part in ("distributed", "autograd", "nn/parallel", "cuda")))


def describe(watch: Watch) -> str:
    """What the watched thread is doing, with the last calls that it made outside the trainer and its libraries."""
    if is_waiting(watch):
        return f"{WAITING} while {watch.doing}"
    stack = traceback.extract_stack(_frame(watch))
    outermost = next((i for i, frame in enumerate(stack) if frame.filename.startswith(_LOOP)), 0)
    own = [frame for frame in stack[outermost:] if _is_users(frame.filename)]
    calls = "".join(traceback.format_list(own[-_CALLS_SHOWN:])).rstrip()
    if not calls:
        return f"is stuck while {watch.doing}"
    return f"is stuck while {watch.doing}:\n{calls}"


def is_waiting(watch: Watch) -> bool:
    """Whether the watched thread is in an engine or a collective, and so may be waiting for other ranks."""
    return any(part in _frame(watch).f_code.co_filename for part in _COLLECTIVES)


def waiting_since(watch: Watch) -> float:
    """When the watched thread was first seen in the collective that it is in, and now if it is in none."""
    frame = _frame(watch)
    now = time.monotonic()
    if not frame.f_code.co_filename.endswith(_FILE_THAT_WAITS):
        return now
    # The time is noted in the call's own frame. Whoever kept the frame would keep the tensors of all its callers.
    return frame.f_locals.setdefault("seen at", now)


def _frame(watch: Watch) -> FrameType:
    return sys._current_frames()[watch.thread.ident or 0]


def _is_users(file: str) -> bool:
    standard = file.startswith((sysconfig.get_path("stdlib"), "<frozen")) and "site-packages" not in file
    return not standard and not any(part in file for part in (*_LOOP, *_ENGINES, "/torch/"))
