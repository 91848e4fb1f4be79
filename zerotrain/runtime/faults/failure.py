"""Ends every rank when one fails, and shows the first error once."""

import contextlib
import functools
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch.distributed as dist

from zerotrain.config.references import hide
from zerotrain.errors import InputError, TrainingError
from zerotrain.runtime import console
from zerotrain.runtime.mesh import ranks
from zerotrain.torch_internals import default_store

_POLL_SECONDS = 0.5
_LINGER_SECONDS = 5.0
_LOST_PEER = re.compile(
    r"gloo/transport|Connection (closed|reset) by peer|caused pair closure|NCCL.*(timeout|remote)", re.IGNORECASE
)
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory", re.IGNORECASE)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def _is_lost_peer(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and bool(_LOST_PEER.search(str(error)))


@contextlib.contextmanager
def fail_together() -> Iterator[None]:
    """Run the body on a joined rank. If it raises on any rank, all exit with a non-zero status."""
    finished = threading.Event()
    watcher = threading.Thread(target=_leave_when_a_peer_fails, args=(lasting_store(), finished), daemon=True)
    if ranks.size() > 1:
        watcher.start()
    try:
        yield
        ranks.barrier()
    except BaseException as error:
        finished.set()
        fail(error)
    finished.set()
    if watcher.is_alive():
        watcher.join()
    console.finish_log()


def shared_store(prefix: str = "failure") -> Any:
    """A connection of its own, which stays free while the main thread waits on the store."""
    store: Any = default_store()
    if hasattr(store, "clone"):
        store = store.clone()
    return dist.PrefixStore(f"zerotrain/{prefix}", store)


# Opening a connection to a store that is gone takes minutes, so the one for warnings and errors is opened once.
lasting_store = functools.cache(shared_store)


def _leave_when_a_peer_fails(store: Any, finished: threading.Event) -> None:
    """A rank that waits in a collective cannot notice a peer's error, so this thread does."""
    while not finished.wait(_POLL_SECONDS):
        try:
            if store.check(["shown"]) and not finished.is_set():
                leave(1)
        except RuntimeError:
            return


def fail(error: BaseException) -> NoReturn:
    """End this rank from any thread. Of all ranks that do so, the first shows its error."""
    status = 2 if isinstance(error, InputError) else 1
    answered = threading.Event()
    if console.errors() is not sys.stderr:
        with contextlib.suppress(OSError):
            sys.stderr.write(hide("".join(traceback.format_exception(error))))

    def leave_alone() -> NoReturn:
        if not answered.is_set():
            console.announce(_describe(error))
        console.mask_secrets_in_log()
        os._exit(status)

    def leave_unless_answered() -> None:
        if not answered.is_set():
            leave_alone()

    # A call to a store on a host that has gone silent waits for as long as TCP does.
    threading.Timer(_LINGER_SECONDS, leave_unless_answered).start()
    threading.Timer(3 * _LINGER_SECONDS, leave_alone).start()
    if _is_lost_peer(error):
        # The peer's own error says more, so let it come first.
        time.sleep(2 * _POLL_SECONDS)
    with contextlib.suppress(RuntimeError):
        store = lasting_store()
        first = store.add("failures", 1) == 1
        answered.set()
        if first:
            console.announce(_describe(error))
            store.set("shown", "yes")
        _wait_until(lambda: store.check(["shown"]))
        leave(status)
    leave_alone()


def explain(error: BaseException) -> str:
    """What went wrong and on which rank. Only an error that zerotrain did not foresee needs a traceback."""
    where = f"rank {ranks.rank()}"
    text = "\n".join([str(error), *getattr(error, "__notes__", ())]).rstrip()
    if isinstance(error, TrainingError) or (isinstance(error, InputError) and ranks.size() == 1):
        return text
    if isinstance(error, InputError):
        return text if text.startswith("rank ") else f"{where}: {text}"
    if _is_lost_peer(error):
        return f"{where} lost contact with another rank, or waited past engine.timeout: {text}"
    text = f"{where} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"
    if is_out_of_memory(error):
        text += "\nOut of memory. `zerotrain plan CONFIG --memory SIZE` says what fits, and --memory SIZE applies it."
    return text


def _describe(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return " ".join(["Interrupted.", *getattr(error, "__notes__", ())])
    return f"error: {explain(error)}"


def leave(status: int) -> NoReturn:
    with contextlib.suppress(RuntimeError):
        if ranks.has_joined():
            lasting_store().add("left", 1)
            # Rank 0 may host the store, which the others need to learn that the job is ending.
            _wait_until(lambda: ranks.rank() > 0 or lasting_store().add("left", 0) >= ranks.size())
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    console.mask_secrets_in_log()
    # An ordinary exit would wait for collectives that can no longer finish.
    os._exit(status)


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _LINGER_SECONDS
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
