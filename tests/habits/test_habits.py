"""Each habit on real ranks, against the loop that its author would write for one process."""

import copy
import functools
import itertools

import pytest
import torch
from torch import nn

from tests.habits.loops import LOOPS, MISTAKES
from tests.habits.models import BATCH, HABITS, SAMPLES, Samples
from tests.habits.refused import REFUSED
from tests.habits.runner import EVALUATED_AT, EVERY, SGD, STEPS
from tests.quick import quick_python
from tests.simulated_gpu.support import needs_simulator, simulated
from zerotrain.config.schema import EngineConfig
from zerotrain.engine.backends import support

# Each way of holding the weights, and each engine that gathers them.
_IN_CI = [("torch", 3), ("deepspeed", 2), ("deepspeed", 3), ("colossalai", 3)]
# For one rank, simulated GPUs and torch's default compiler.
_VARIANTS_IN_CI = ("deepspeed", 3)


@functools.cache
def plain_run(name, autocast=False):
    def loss_of(model, start, size):
        with torch.autocast("cpu", enabled=autocast):
            output = model(Samples().collate([Samples()[i % SAMPLES] for i in range(start, start + size)]))
        return output["loss"] if isinstance(output, dict) else output

    def built():
        torch.manual_seed(0)
        model = EVERY[name]()
        for norm in (module for module in model.modules() if isinstance(module, nn.SyncBatchNorm)):
            norm.__class__ = nn.BatchNorm1d
        getattr(model, "set_plain_modes", bool)()
        return model

    model, losses, scores = built(), [], []
    optimizer = torch.optim.SGD(model.parameters(), **SGD)
    with torch.compiler.set_stance("force_eager"):
        for step in range(STEPS):
            if step in EVALUATED_AT:
                # An evaluation should leave no trace, so another model makes it.
                with torch.random.fork_rng(), torch.no_grad():
                    judge = built() if step == 0 else _copy_of(model)
                    scores.append(loss_of(judge.eval(), 0, SAMPLES).item())
            optimizer.zero_grad()
            (loss := loss_of(model, step * BATCH, BATCH)).backward()
            for parameter in model.parameters():
                parameter.grad = None if parameter.grad is None else parameter.grad.to_dense()
            optimizer.step()
            getattr(model, "after_step", bool)(True)
            losses.append(loss.item())
    return losses, scores, {key.replace("_orig_mod.", ""): value for key, value in model.state_dict().items()}


def _copy_of(model):
    computed = [value for module in model.modules() for value in vars(module).values() if torch.is_tensor(value)]
    return copy.deepcopy(model, {id(value): value.detach() for value in computed})


def _marks(backend, zero, ranks, how):
    """What is left to `make test-slow` differs from the rest only in the engine or the stage."""
    marks = [pytest.mark.slow]
    is_variant = ranks != 2 or how == ":inductor"
    if (backend, zero) in ([_VARIANTS_IN_CI] if is_variant else _IN_CI):
        marks.append(pytest.mark.ci)
    if ranks == "simulated":
        marks.append(needs_simulator)
    return marks


def runs_of(names, ranks=2, how="", stages=support.STAGES):
    return pytest.mark.parametrize(
        ("backend", "ranks", "word"),
        [
            pytest.param(backend, ranks, f"{zero}:{name}{how}", marks=_marks(backend, zero, ranks, how))
            for backend, zero, name in itertools.product(support.BACKENDS, stages, names)
            if "half" not in f"{name.lower()}{how}" or not support.refusal(EngineConfig(backend, zero, "bf16", True))
        ],
    )


@pytest.fixture(scope="session")
def habit_run(request, tmp_path_factory):
    selected = [item.callspec.params for item in request.session.items if "habit_run" in item.fixturenames]

    @functools.cache
    def launch(backend, ranks):
        words = dict.fromkeys(case["word"] for case in selected if (case["backend"], case["ranks"]) == (backend, ranks))
        out = tmp_path_factory.mktemp("habits")
        try:
            python = functools.partial(simulated, 2) if ranks == "simulated" else quick_python
            python("-m", "tests.habits.runner", backend, 2 if ranks == "simulated" else ranks, out, *words)
        except Exception as error:
            return {word: dict(crash=str(error)[-3000:]) for word in words}
        return torch.load(out / "results.pt")

    def result(backend, ranks, word):
        if "crash" in (found := launch(backend, ranks)[word]):
            pytest.fail(found["crash"], pytrace=False)
        return found

    return result


def assert_as_plain(ours, name):
    losses, scores, state = plain_run(name)
    assert "errors" not in ours, ours["errors"][0]
    assert ours["losses"] == pytest.approx(losses, rel=1e-4)
    # This teacher moves with each batch that it evaluates.
    assert name == "MomentumTeacher" or ours["scores"] == pytest.approx(scores, rel=1e-4)
    for of_rank in ours["states"]:
        assert of_rank.pop("_extra_state", None) == state.get("_extra_state")
        torch.testing.assert_close(of_rank, {k: v for k, v in state.items() if k != "_extra_state"}, atol=2e-5, rtol=0)


@runs_of(HABITS)
def test_a_habit_trains_as_in_plain_torch(habit_run, backend, ranks, word):
    ours, name = habit_run(backend, ranks, word), word.split(":")[1]
    assert_as_plain(ours, name)
    in_eval = getattr(HABITS[name], "in_eval", None)
    expected = f"Left in eval mode, as built: {in_eval}. Call train() on the model to change that."
    assert ours["notes"] == ([expected] if in_eval else [])


@runs_of(["OwnSyncNorm", "MomentumTeacher", "Rescaled", "Clamped"], ranks=1)
def test_one_rank_is_no_different(habit_run, backend, ranks, word):
    assert_as_plain(habit_run(backend, ranks, word), word.split(":")[1])


@runs_of(["WeightNorms", "Penalty", "GradientHooks", "KeptReferences", "CompiledBlocks"], how=":half")
def test_half_weights_stay_near_plain_autocast(habit_run, backend, ranks, word):
    ours, (losses, _, state) = habit_run(backend, ranks, word), plain_run(word.split(":")[1], autocast=True)
    assert ours["losses"] == pytest.approx(losses, rel=0.03, abs=0.01) and ours["graphs"] <= 2
    torch.testing.assert_close(ours["states"][0], dict(state), atol=0.03, rtol=0)


@runs_of(["CompiledBlocks", "CompiledAndRecomputed"])
def test_like_blocks_share_one_graph_for_training_and_one_for_evaluation(habit_run, backend, ranks, word):
    ours = habit_run(backend, ranks, word)
    assert (ours["graphs"], ours["breaks"]) == (2, 0)


@runs_of(["CompiledBlocks", "CompiledAndRecomputed"], how=":inductor", stages=(2, 3))
def test_torchs_default_compiler_gives_the_same(habit_run, backend, ranks, word):
    assert_as_plain(habit_run(backend, ranks, word), word.split(":")[1])


@runs_of(
    [name for name in HABITS if not name.startswith(("Compiled", "Sparse", "WrittenThroughNumpy"))],
    ranks="simulated",
    stages=(2, 3),
)
def test_simulated_gpus_give_the_same_with_no_hazard(habit_run, backend, ranks, word):
    """The simulated device has no sparse tensors, no compiler and no numpy."""
    assert_as_plain(habit_run(backend, ranks, word), word.split(":")[1])


@runs_of(REFUSED)
def test_what_cannot_be_right_is_refused_by_name_on_every_rank(habit_run, backend, ranks, word):
    ours, (zero, name) = habit_run(backend, ranks, word), word.split(":")
    if hasattr(REFUSED[name], "fine_if_whole") and not support.gathers_weights(EngineConfig(backend, int(zero))):
        assert_as_plain(ours, name)
    else:
        assert all(part in error for error in ours["errors"] for part in REFUSED[name].words), ours["errors"]


@runs_of(LOOPS, how=":loop")
def test_an_own_loop_does_what_it_does_in_plain_torch(habit_run, backend, ranks, word):
    ours, expected = habit_run(backend, ranks, word), LOOPS[word.split(":")[1]]().plain()
    assert "errors" not in ours, ours["errors"][0]
    for of_rank in ours["found"]:
        torch.testing.assert_close(of_rank, expected, atol=2e-5, rtol=0)


@runs_of(MISTAKES, how=":loop")
def test_a_mistake_in_an_own_loop_is_named_on_every_rank(habit_run, backend, ranks, word):
    errors, words = habit_run(backend, ranks, word)["errors"], MISTAKES[word.split(":")[1]].words
    assert all(part in error for error in errors for part in words), errors
