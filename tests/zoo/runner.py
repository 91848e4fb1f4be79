"""Trains architectures on two real ranks at stages 2 and 3, and compares each with the plain loop.

A test's id is BACKEND-LIBRARY-FAMILY-NAME-zeroSTAGE, and only the selected tests' architectures are launched:

    pytest tests/zoo -m slow -k "deepspeed and speech"

This prints a line for each outcome, of all architectures if none is named. The folder OUT keeps the tracebacks and
the differences, in BACKEND/NAME-STAGE.txt:

    python -m tests.zoo.runner deepspeed,torch OUT mixtral detr
"""

import argparse
import contextlib
import faulthandler
import functools
import os
import sys
import traceback
from pathlib import Path

from tests.zoo import compare, libraries, outcomes, plain, wrapped
from tests.zoo.catalogue import CATALOGUE
from tests.zoo.outcomes import STAGES, Outcome
from tests.zoo.planted import PLANTED
from zerotrain.config.schema import Config, DataConfig, EngineConfig, TrainConfig
from zerotrain.engine.backends.support import BACKENDS
from zerotrain.runtime.launch import children
from zerotrain.runtime.mesh import ranks
from zerotrain.session import run_on_new_ranks

_KNOWN = CATALOGUE | PLANTED
_RANKS, _LEAST_MOVED = 2, 0.5


def _stacks(out, name, zero):
    """A file for each rank. It exists once the trial has begun, and is empty unless the rank hung or died."""
    return [out / f"{name}-{zero}.rank{rank}.stack" for rank in range(_RANKS)]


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


def _text_of(stacks):
    return "\n".join(stack.read_text() for stack in stacks if stack.exists())


def _hang(stacks):
    """A rank that is ended for hanging leaves the other with a lost connection, which is no crash."""
    text = _text_of(stacks)
    return Outcome("hung", "it did not end within --patience", text) if "Timeout (" in text else None


def _judge(found, expected):
    lines = [f"rank {ranks.rank()}: {line}" for line in compare.differences(found, expected)]
    if (moved := compare.share_moved(expected)) < _LEAST_MOVED:
        lines.append(f"the comparison says little: gradients moved only {moved:.0%} of the parameters")
    lines = [line for of_rank in ranks.all_gather_object(lines) for line in of_rank]
    return Outcome("wrong", f"{lines[0]} (1 of {len(lines)})", "\n".join(lines)) if lines else Outcome("same")


def _run_trials(backend, out, trials, patience, _config):
    oracle = functools.lru_cache(maxsize=1)(lambda name: plain.train(_KNOWN[name]))
    for name, zero in trials:
        stacks = _stacks(out, name, zero)
        try:
            with _watched(stacks[ranks.rank()], patience):
                expected = oracle(name)
                outcome = _judge(wrapped.train(_KNOWN[name], backend, zero), expected)
        except Exception as error:
            kind = "refused" if outcomes.is_refusal(error, _KNOWN[name].build()) else "crashed"
            summary = " ".join(f"{type(error).__name__}: {error}".split())
            outcomes.write(out, name, zero, _hang(stacks) or Outcome(kind, summary, traceback.format_exc()))
            # The other rank may be waiting, and the engine is in no known state.
            raise
        if ranks.rank() == 0:
            outcomes.write(out, name, zero, outcome)
        ranks.barrier()


def _run_backend(backend, out, names, patience):
    """Launch until every trial has an outcome."""
    trials = [(name, zero) for name in names for zero in STAGES]
    out.mkdir(parents=True, exist_ok=True)
    for trial in trials:
        for earlier in (outcomes.path(out, *trial), *_stacks(out, *trial)):
            earlier.unlink(missing_ok=True)
    # Only the engine's section is read.
    config = Config({"type": ""}, DataConfig({}, batch_size=2), TrainConfig(1), engine=EngineConfig(backend))
    while trials:
        status = run_on_new_ranks(functools.partial(_run_trials, backend, out, trials, patience), config, _RANKS)
        begun = [trial for trial in trials if any(stack.exists() for stack in _stacks(out, *trial))]
        if not begun:
            raise RuntimeError(f"{backend}'s ranks ended with status {status} before their first trial.")
        stacks = _stacks(out, *begun[-1])
        death = Outcome("crashed", f"the ranks ended with status {status}", _text_of(stacks))
        # This stands only if the ranks could write no outcome themselves.
        outcomes.write(out, *begun[-1], _hang(stacks) or death)
        trials = trials[len(begun) :]


def run(backends, out, names, patience):
    """Every launch is a fork of this process, so the libraries are imported once. No backend sees another's imports."""
    # The oracle computes on the CPU.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    libraries.make_importable()
    for name in names:
        _KNOWN[name].load()
    for backend in backends:
        children.call(functools.partial(_run_backend, backend, out / backend, names, patience))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("backends", type=lambda word: word.split(","), metavar="BACKEND[,BACKEND...]")
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--patience", type=float, default=90, help="seconds after which a trial has hung (90)")
    given = parser.parse_args()
    if unknown := {*given.backends}.difference(BACKENDS) | {*given.names}.difference(_KNOWN):
        parser.error(f"not known: {', '.join(sorted(unknown))}")
    if libraries.ABSENT:
        sys.exit(libraries.ABSENT)
    run(given.backends, given.out, list(dict.fromkeys(given.names or CATALOGUE)), given.patience)
