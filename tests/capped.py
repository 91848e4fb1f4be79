"""Runs a function in a forked process that is killed if it takes too much memory or processor time."""

import gc
import multiprocessing
import resource
import signal
import traceback
from pathlib import Path

import torch

_WALL_SECONDS = 300


def cap(mib=512, seconds=20):
    """Caps this process's further growth, as `ulimit -v` and `ulimit -t` do. It suits `quick(..., prepare=cap)`."""
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + mib * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (size, size))
    # Processor time, so that a busy machine fails no test. The alarm ends a process that only waits.
    used = round(sum(resource.getrusage(resource.RUSAGE_SELF)[:2]))
    resource.setrlimit(resource.RLIMIT_CPU, (used + seconds, used + seconds))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_WALL_SECONDS)


def capped(function, *arguments, mib=512, seconds=20):
    """Returns what `function(*arguments)` returns, or raises what it raises. Either must pickle."""

    def work():
        # Each full collection would otherwise walk the objects of the whole test session.
        gc.freeze()
        # A pool of threads does not survive a fork.
        torch.set_num_threads(1)
        cap(mib, seconds)
        try:
            sender.send((function(*arguments), None, ""))
        except BaseException as error:
            # pytest's own failures do not pickle.
            sendable = error if isinstance(error, Exception) else AssertionError(repr(error))
            sender.send((None, sendable, traceback.format_exc(limit=-20)))

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=work)
    process.start()
    sender.close()
    try:
        value, error, trace = receiver.recv()
    except EOFError:
        process.join()
        raise AssertionError(f"it ended with status {process.exitcode} under {mib} MiB and {seconds} s") from None
    process.join()
    if error is None:
        return value
    # A reader that catches every error must not pass off the cap as its own refusal.
    assert not any(sign in trace for sign in ("MemoryError", "allocate memory", "bad_alloc")), trace
    print(trace)
    raise error
