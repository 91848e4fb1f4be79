"""`verify` passes each habit, and flags it once its fix is taken out."""

import contextlib
import functools
import json

import pytest

from tests.habits.models import HABITS
from tests.habits.runner import values_of
from tests.quick import quick
from zerotrain.engine import build
from zerotrain.engine.gating import gathered, proxy
from zerotrain.engine.model import buffers, entries, losses
from zerotrain.engine.model.modes import Modes
from zerotrain.engine.sharding.gradients import GradientHooks
from zerotrain.engine.sharding.writes import Writes
from zerotrain.engine.state import state
from zerotrain.engine.transforms import recompute, sync_bn
from zerotrain.engine.weighting import shares
from zerotrain.training.job import building

_LOST_WRITES = Writes, "settle", lambda self: self.written.clear()
# By habit: what is replaced, and what `verify` then says. Without the last ones the engine's run stops.
FAULTS = {
    "EvalTeacher": (build, "Modes", lambda model: Modes(model.train()), "at step 1, the gradient of"),
    "MomentumTeacher": (*_LOST_WRITES, "at step 1, teacher.weight differs"),
    "TeacherByHook": (*_LOST_WRITES, "at step 1, teacher.weight differs"),
    "Clamped": (*_LOST_WRITES, "at step 1, scale differs"),
    "MaxNorm": (*_LOST_WRITES, "at step 1, table.weight differs"),
    "Rescaled": (Writes, "undone", lambda self, found: found.add("") or contextlib.nullcontext(), "at step 3"),
    "ChangingBuffers": (
        state,
        "read_entries",
        lambda model, world, first: (
            {n: e for n, e in entries.read_entries(model, world)[0].items() if n in first},
            {},
        ),
        "at step 1, late differs in kind",
    ),
    "CacheByRank": (buffers.Buffers, "_restore", lambda *_: None, "saved differs in kind"),
    "RecomputedState": (recompute, "_as_it_was", contextlib.nullcontext, "at step 1, the gradient of"),
    "GradientHooks": (GradientHooks, "apply", lambda self, name, gradient: gradient, "at step 1, the gradient norm"),
    "OtherWeights": (proxy.ParameterTable, "__setitem__", lambda *_: None, "at step 1, the gradient of"),
    "TotalAndParts": (losses, "_independent", lambda values, means: list(values), ""),
    "ChosenLoss": (building, "Objective", lambda patterns: losses.Objective(), "at step 1, the gradient of spread"),
    "ExtraState": (
        state,
        "read_entries",
        lambda model, world, first: ({n: e for n, e in first.items() if "extra" not in n}, {}),
        "_extra_state differs in kind",
    ),
    "OwnSyncNorm": (sync_bn._Synchronised, "__call__", lambda self, x: x, "at step 1, the gradient of"),
    "Penalty": (gathered.GatheredPasses, "_inner_copy", lambda *_: None, "it stopped"),
    "KeptReferences": (gathered.GatheredPasses, "_weights_of_proxy", lambda *_: None, ""),
    "Lazy": (building, "size_lazy_layers", lambda *_: None, ""),
    "OddAttributes": (shares, "has", hasattr, "it stopped"),
}
_QUICK = ("MomentumTeacher", "TotalAndParts")


def take_out(name):
    setattr(*FAULTS[name][:3])


def verify(folder, name, *flags, **settings):
    (folder / "habit.json").write_text(json.dumps(values_of(name)))
    return quick("verify", "habit.json", "--json", "--backend", "torch", "--zero", 3, *flags, cwd=folder, **settings)


def habits(names):
    return pytest.mark.parametrize(
        "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in _QUICK)) for n in names]
    )


@habits(HABITS)
def test_a_habit_raises_no_false_alarm(tmp_path, name):
    (row,) = json.loads(verify(tmp_path, name).stdout)["results"]
    assert (row["result"], row["remarks"]) == ("same", [])


@habits(FAULTS)
def test_a_habit_is_flagged_without_its_fix(tmp_path, name):
    done = verify(tmp_path, name, prepare=functools.partial(take_out, name), ok=False)
    if FAULTS[name][3]:
        (row,) = json.loads(done.stdout)["results"]
        assert FAULTS[name][3] in (row.get("first_departure") or row["reason"])
    else:
        refusals = {
            "KeptReferences": "a reference that it kept",
            "Lazy": "a lazy layer",
            "TotalAndParts": "no part of it",
        }
        assert refusals[name] in done.stderr
