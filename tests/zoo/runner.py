"""Trains architectures on two real ranks at stages 2 and 3, and compares each with the plain loop.

A test's id is BACKEND-LIBRARY-FAMILY-NAME-zeroSTAGE, and only the selected tests' architectures are launched:

    pytest tests/zoo -m slow -k "deepspeed and speech"

This prints a line for each outcome, of all architectures if none is named. The folder OUT keeps the tracebacks and
the differences, in NAME-STAGE.txt:

    python -m tests.zoo.runner deepspeed OUT mixtral detr
"""

import argparse
import contextlib
import faulthandler
import functools
import sys
import traceback
from pathlib import Path

from tests.zoo import compare, libraries, outcomes, plain, wrapped
from tests.zoo.catalogue import CATALOGUE
from tests.zoo.outcomes import STAGES, Outcome
from tests.zoo.planted import PLANTED
from zerotrain.config.schema import Config, DataConfig, EngineConfig, TrainConfig
from zerotrain.engines.support import BACKENDS
from zerotrain.runtime import ranks
from zerotrain.session import run_on_new_ranks

_KNOWN = CATALOGUE | PLANTED
_LEAST_MOVED = 0.5


def _stacks(out, name, zero):
    """A file for each rank. It exists once the trial has begun, and is empty unless the rank hung or died."""
    return [out / f"{name}-{zero}.rank{rank}.stack" for rank in range(2)]


@contextlib.contextmanager
def _watched(stack, patience):
    """faulthandler's thread ends the rank even if native code holds Python's lock."""
    with stack.open("w") as file:
        faulthandler.enable(file)
        faulthandler.dump_traceback_later(patience, file=file, exit=True)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
            faulthandler.disable()


def _judge(found, expected):
    lines = [f"rank {ranks.rank()}: {line}" for line in compare.differences(found, expected)]
    if (moved := compare.share_moved(expected)) < _LEAST_MOVED:
        lines.append(f"the comparison says little: gradients moved only {moved:.0%} of the parameters")
    lines = [line for of_rank in ranks.all_gather_object(lines) for line in of_rank]
    return Outcome("wrong", f"{lines[0]} (1 of {len(lines)})", "\n".join(lines)) if lines else Outcome("same")


def _run_trials(given, trials, _config):
    oracle = functools.lru_cache(maxsize=1)(lambda name: plain.train(_KNOWN[name]))
    for name, zero in trials:
        try:
            with _watched(_stacks(given.out, name, zero)[ranks.rank()], given.patience):
                expected = oracle(name)
                outcome = _judge(wrapped.train(_KNOWN[name], given.backend, zero), expected)
        except Exception as error:
            kind = "refused" if outcomes.is_refusal(error, _KNOWN[name].build()) else "crashed"
            summary = " ".join(f"{type(error).__name__}: {error}".split())
            outcomes.write(given.out, name, zero, Outcome(kind, summary, traceback.format_exc()))
            # The other rank may be waiting, and the engine is in no known state.
            raise
        if ranks.rank() == 0:
            outcomes.write(given.out, name, zero, outcome)
        ranks.barrier()


def _note_silent_end(out, name, zero, status):
    stacks = "\n".join(stack.read_text() for stack in _stacks(out, name, zero) if stack.exists())
    kind, summary = ("hung", "no end in time") if "Timeout (" in stacks else ("crashed", f"exit status {status}")
    outcomes.write(out, name, zero, Outcome(kind, summary, stacks))


def run(given):
    """Launch until every trial has an outcome. The ranks are forked, so a new launch imports nothing again."""
    libraries.make_importable()
    trials = [(name, zero) for name in given.names or CATALOGUE for zero in STAGES]
    for name, zero in trials:
        _KNOWN[name].load()
        for earlier in (outcomes.path(given.out, name, zero), *_stacks(given.out, name, zero)):
            earlier.unlink(missing_ok=True)
    # Only the engine's section is read.
    config = Config({"type": ""}, DataConfig({}, batch_size=2), TrainConfig(1), engine=EngineConfig(given.backend))
    while trials:
        status = run_on_new_ranks(functools.partial(_run_trials, given, trials), config, 2)
        begun = [trial for trial in trials if any(stack.exists() for stack in _stacks(given.out, *trial))]
        if not begun:
            sys.exit(f"The ranks ended with status {status} before their first trial.")
        _note_silent_end(given.out, *begun[-1], status)
        trials = trials[len(begun) :]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("backend", choices=BACKENDS)
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--patience", type=float, default=90, help="seconds after which a trial has hung (90)")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in _KNOWN]:
        parser.error(f"the catalogue has no {', '.join(unknown)}")
    if libraries.ABSENT:
        sys.exit(libraries.ABSENT)
    arguments.out.mkdir(parents=True, exist_ok=True)
    run(arguments)
