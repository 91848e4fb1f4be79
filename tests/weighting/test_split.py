"""However a step is split over ranks and micro-batches, it is plain torch's step on the joined batch, or is refused."""

import functools
import json

import pytest
import torch
from torch.utils.data import default_collate

from tests.project import one_message
from tests.quick import quick_python
from tests.weighting import recipes
from tests.weighting.models import BATCH, EXACT, MODELS, REFUSED, STEPS, Samples
from tests.weighting.runner import SGD, values_of
from zerotrain import InputError, global_mean
from zerotrain.data.fetcher import Draw, Fetcher
from zerotrain.training.job.building import build_dataset, build_seeded

IN_CI = pytest.mark.slow, pytest.mark.ci
ENGINES = [f"{backend}:{zero}" for backend in ("torch", "deepspeed", "colossalai") for zero in range(4)]


def case(ranks, word):
    is_quick = ranks == 2 and word.startswith(("torch:0", "torch:2")) and word.split(":")[3] in MODELS
    return pytest.param(ranks, word, id=f"{ranks}:{word}", marks=() if is_quick else IN_CI)


def each(cases):
    return pytest.mark.parametrize(("ranks", "word"), list(cases))


def exact_cases():
    for model in EXACT:
        accumulate = 1 if hasattr(model, "needs_one_micro_batch") else 2
        yield case(2, f"torch:0:1:{model.__name__}")
        yield case(2, f"torch:3:{accumulate}:{model.__name__}")
    for word in ("3:SeveralCounts", "3:CrossEntropy", "3:MeanOfSamples", "3:RecomputedLoss", "1:Norms"):
        yield case(3, f"deepspeed:3:{word}")
    for engine in ENGINES:
        yield case(2, f"{engine}:3:LearntFactors")
    for name in ("OneTotal", "CrossEntropy", "FocalWithLossWeight", "MeanWithLossWeight"):
        yield case(2, f"torch:2:2:{name}:own")


@pytest.fixture(scope="module")
def result_of(request, tmp_path_factory):
    selected = [
        item.callspec.params
        for item in request.session.items
        if item.module is request.module and hasattr(item, "callspec")
    ]

    @functools.cache
    def launch(ranks):
        out = tmp_path_factory.mktemp("split")
        words = dict.fromkeys(params["word"] for params in selected if params.get("ranks") == ranks)
        try:
            quick_python("-m", "tests.weighting.runner", ranks, out, *words)
        except AssertionError as error:
            return error
        return torch.load(out / "results.pt")

    def result(ranks, word):
        if isinstance(results := launch(ranks), Exception):
            raise results
        return results[word]

    return result


def entries_of(output):
    if isinstance(output, torch.Tensor):
        return dict(loss=output)
    return {"loss": sum(value for name, value in output.items() if "loss" in name), **output}


@functools.cache
def plain_run(name):
    torch.manual_seed(0)
    model, samples, records = MODELS[name](), Samples(), []
    model._compiled_call_impl = None
    optimizer = torch.optim.SGD(model.parameters(), lr=SGD["lr"])
    for step in range(STEPS):
        entries = entries_of(model(default_collate(samples[step * BATCH : (step + 1) * BATCH])))
        optimizer.zero_grad()
        entries["loss"].backward()
        optimizer.step()
        records.append({key: value.item() for key, value in entries.items()})
    weights = {key: value.clone() for key, value in model.state_dict().items()}
    scores = {key: value.item() for key, value in entries_of(model.eval()(default_collate(samples))).items()}
    return weights, records, scores


@each(exact_cases())
def test_the_weights_and_the_log_are_those_of_the_joined_batch(result_of, ranks, word):
    _, _, accumulate, name, *how = word.split(":")
    found = result_of(ranks, word)
    assert "errors" not in found, found["errors"]
    weights, records, scores = plain_run(name)
    torch.testing.assert_close(found["weights"], weights, atol=2e-6, rtol=1e-5)
    for logged, record in zip(found["records"], records, strict=True):
        keys = ["loss"] if how else record
        assert {key: logged[key] for key in keys} == pytest.approx({key: record[key] for key in keys}, 1e-4, 1e-6)
    # An evaluation has no graph, so of torch's own means it counts only the cross-entropies.
    if name not in ("MaskedMeans", "ChunkedLogits") and not how:
        assert {key: found["scores"][key] for key in scores} == pytest.approx(scores, 1e-4, 1e-6)
    if name == "Stateful":
        assert found["calls"] == STEPS * int(accumulate)


@each(case(2, f"torch:{engine}:{model.__name__}") for model in REFUSED for engine in ("0:1", "3:2"))
def test_what_cannot_add_up_is_refused_on_all_ranks_before_it_changes_anything(result_of, ranks, word):
    found = result_of(ranks, word)
    (error,) = set(found["errors"])
    assert all(words in error for words in MODELS[word.split(":")[3]].says), error
    assert found["unchanged"]


@functools.cache
def plain_gradient(name):
    config = recipes.config_of(name)
    draws = [Draw(0, i) for i in range(recipes.BATCH)]
    batch = Fetcher(build_dataset(config, "train"), config.train.seed).fetch(draws).batch
    model = build_seeded(config, config.model, "model").train()
    loss = entries_of(model(batch))["loss"]
    loss.backward()
    return loss.item(), {key: p.grad for key, p in model.named_parameters() if p.grad is not None}


@each(case(ranks, f"deepspeed:2:1:{name}") for name in recipes.TOLERANCES for ranks in (2, 3))
def test_a_recipes_gradient_is_that_of_one_process(result_of, ranks, word):
    found = result_of(ranks, word)
    loss, gradients = plain_gradient(word.split(":")[3])
    expected = torch.cat([gradient.flatten() for gradient in gradients.values()])
    error = (torch.cat([found["gradients"][key].flatten() for key in gradients]) - expected).norm() / expected.norm()
    print(f"{word} on {ranks} ranks: {error:.2g}")
    assert found["loss"] == pytest.approx(loss, rel=1e-5)
    assert error < recipes.TOLERANCES[word.split(":")[3]]


@pytest.mark.slow
@pytest.mark.ci
def test_a_refusal_in_mid_run_saves_the_run_and_accepting_it_goes_on(project):
    values = values_of("OwnDivisor", backend="torch", zero=3)
    values["data"] |= dict(train=dict(type="tests.weighting.models:Samples", first=2 * BATCH), val=None)
    (project.folder / "toy.json").write_text(json.dumps(values))
    one_message(project.train("--nproc", 2, ok=False), "depends on how the batch is split", "train.accept")
    assert project.checkpoint(1).is_dir()
    done = project.train("--nproc", 2, "--resume", "--cfg-options", "train.accept=[split_loss]")
    assert done.stdout.count('train.accept has "split_loss"') == 1
    assert [record["step"] for record in project.records()] == [1, 2, 3]


def test_with_no_engine_a_global_mean_is_the_total_over_at_least_one():
    assert [float(global_mean(torch.tensor(6.0), count)) for count in (0, 0.5, 4, torch.tensor(3))] == [6, 6, 1.5, 2]
    compiled = torch.compile(lambda x: global_mean(x.sum(), (x > 0).sum()), fullgraph=True, backend="eager")
    assert float(compiled(torch.tensor([4.0, -1.0, 3.0]))) == 3
    with pytest.raises(InputError, match="Sum them first"):
        global_mean(torch.ones(2), 2)
