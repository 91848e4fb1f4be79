"""mmengine configs give the weights and scores that the Runner gives."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.integrations.conftest import ENGINES, MM, QUIET, at_stage_3
from tests.integrations.runner import train_all
from tests.launch import records
from tests.quick import quick_python

OPTIMIZERS = ["rmsprop", "own_optimizer"]
HOOKED = ["averaged", "endless", "dropping"]


@pytest.fixture(scope="module")
def by_runner(tmp_path_factory):
    """A folder of the runs of mmengine's own Runner."""
    folder = tmp_path_factory.mktemp("runner")
    loaded = {"load_from": str(folder / "by_epoch" / "epoch_2.pth"), "randomness.seed": 3}
    runs = [(name, name, {}) for name in ("by_epoch", "by_iter", *HOOKED, *OPTIMIZERS)]
    runs.append(("by_epoch", "loaded", loaded))
    lines = [[str(MM / f"{config}.py"), str(folder / name), overrides] for config, name, overrides in runs]
    quick_python("-m", "tests.integrations.oracle", json.dumps(lines))
    return folder


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory, by_runner):
    folder = tmp_path_factory.mktemp("one_rank")
    common = ["--backend", "torch", "--zero", "0", *QUIET]
    jobs = {name: [MM / f"{name}.py", *common] for name in ("by_epoch", "by_iter", "old_style", *HOOKED)}
    jobs["loaded"] = [*jobs["by_epoch"], f"load_from={by_runner / 'by_epoch' / 'epoch_2.pth'}", "randomness.seed=3"]
    jobs["endless_resumed"] = [*jobs["endless"], "--resume", folder / "endless/checkpoints/step_00000008"]
    (folder / "terminal.txt").write_text(train_all(folder, 1, jobs).stdout)
    return folder


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, one_rank):
    folder = tmp_path_factory.mktemp("two_ranks")
    jobs = {}
    for backend, zero in ENGINES:
        engine = ["--backend", backend, "--zero", zero, *QUIET]
        jobs[f"mm_{backend}_{zero}"] = [MM / "by_epoch.py", "--batch-size", 8, *engine, "checkpoint.every_epochs=None"]
        if zero == 3:
            jobs[f"old_{backend}"] = [MM / "old_style.py", "--batch-size", 4, *engine]
    for name in OPTIMIZERS:
        jobs[name] = [MM / f"{name}.py", "--batch-size", 8, *at_stage_3("torch")]
    resumed = ["--resume", one_rank / "averaged/checkpoints/step_00000009", *at_stage_3("deepspeed")]
    jobs["averaged"] = [MM / "averaged.py", "--batch-size", 8, *resumed, "engine.sync_bn=True"]
    jobs["again"] = [one_rank / "by_epoch" / "config.json"]
    jobs["again"] += ["--batch-size", 8, "--cfg-options", "schedule.custom.batch_size=8"]
    train_all(folder, 2, jobs)
    return folder


def assert_same_run(ours, theirs):
    weights = load_file(ours / "model.safetensors")
    torch.testing.assert_close(weights, load_file(theirs / "model.safetensors"), rtol=0, atol=1e-5)
    expected = json.loads((theirs / "scores.json").read_text())
    assert set(expected) == {"toy/margin", "toy/by_place", "toy/classes"}
    assert {key: records(ours, "val")[-1][key] for key in expected} == pytest.approx(expected, rel=1e-4)


def assert_same_weights(ours, theirs, tolerance):
    """Their average's whole numbers, such as BatchNorm's count, stay as they were when it began."""
    names = sorted(path.name for path in theirs.glob("model*.safetensors"))
    assert names == sorted(path.name for path in ours.glob("model*.safetensors"))
    for name in names:
        found, expected = load_file(ours / name), load_file(theirs / name)
        expected |= {key: t for key, t in found.items() if "ema" in name and not t.is_floating_point()}
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def assert_same_evaluations(ours, theirs, tolerance, counts=1, after=0):
    """They come at the same iterations, with the same scores and the same best one. Theirs are the average's."""
    notes, prefix = (
        json.loads((theirs / "notes.json").read_text()),
        "ema/" * (theirs / "model_ema.safetensors").exists(),
    )
    expected = {iteration: scores for iteration, scores in notes["evaluations"] if iteration > after}
    found = {record["step"] * counts: record for record in records(ours, "val")}
    assert list(found) == list(expected)
    for iteration, scores in expected.items():
        assert {key: found[iteration][prefix + key] for key in scores} == pytest.approx(scores, rel=tolerance)
    if notes["best"] is not None:
        best = next(iteration for iteration, scores in notes["evaluations"] if notes["best"] in scores.values())
        assert json.loads((ours / "run.json").read_text())["best_step"] * counts == best


@pytest.mark.parametrize("name", HOOKED)
def test_samplers_averages_counters_and_intervals_match_the_runner(one_rank, by_runner, name):
    assert_same_weights(one_rank / name, by_runner / name, 1e-5)
    assert_same_evaluations(one_rank / name, by_runner / name, 1e-4, counts=2 if name == "endless" else 1)


def test_an_endless_sampler_resumes_exactly(one_rank):
    assert_same_weights(one_rank / "endless_resumed", one_rank / "endless", 0)


def test_a_sampled_and_averaged_run_resumes_on_two_ranks(two_ranks, by_runner):
    assert_same_weights(two_ranks / "averaged", by_runner / "averaged", 1e-5)
    assert_same_evaluations(two_ranks / "averaged", by_runner / "averaged", 1e-4, after=9)


@pytest.mark.parametrize("name", ["by_epoch", "by_iter", "loaded"])
def test_one_process_matches_the_runner(one_rank, by_runner, name):
    assert_same_run(one_rank / name, by_runner / name)


@pytest.mark.parametrize(("backend", "zero"), ENGINES)
def test_two_ranks_match_the_runner(two_ranks, by_runner, backend, zero):
    assert_same_run(two_ranks / f"mm_{backend}_{zero}", by_runner / "by_epoch")


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_of_the_registry_matches_the_runner(two_ranks, by_runner, name):
    assert_same_run(two_ranks / name, by_runner / name)


def test_the_saved_config_trains_again(two_ranks, by_runner):
    assert_same_run(two_ranks / "again", by_runner / "by_epoch")


def test_intervals_and_logged_entries(one_rank):
    assert [record["step"] for record in records(one_rank / "by_epoch", "val")] == [6, 12]
    assert [record["step"] for record in records(one_rank / "by_iter", "val")] == [4, 8]
    assert len(list((one_rank / "by_epoch" / "checkpoints").glob("step_*"))) == 4
    first = records(one_rank / "by_epoch")[0]
    assert first["loss"] == pytest.approx(first["loss_cls"] + first["loss_size"]) and "accuracy" in first


def test_mmengine_talks_to_the_log_and_not_the_terminal(one_rank):
    assert "mmengine - INFO" not in (one_rank / "terminal.txt").read_text()
    assert any("mmengine - INFO" in log.read_text() for log in one_rank.glob("*/logs/rank0.log"))


@pytest.fixture
def by_old_loop(monkeypatch):
    """What mmcv 1's runner and hooks do with old_style.py, written out."""
    from mmengine import ConfigDict

    monkeypatch.syspath_prepend(MM)
    from toy_mm import OldDetector, Scans

    torch.manual_seed(0)
    model, scans, losses = OldDetector(ConfigDict(size_weight=0.25)), Scans(8), []
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.01)
    for i in range(6):
        optimizer.param_groups[0]["lr"] = 0.02 * (0.1 if i // 2 >= 2 else 1) * (1 - (1 - min(i / 3, 1)) * 0.75)
        samples = [scans.raw(i % 2 * 4 + j) for j in range(4)]
        loss, _ = model._parse_losses(model(**{key: [sample[key] for sample in samples] for key in samples[0]}))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        losses.append(loss.item())
    return model.state_dict(), losses, model.centres([scans.raw(i)["points"] for i in range(3)]).sum().item()


def test_the_older_protocol_matches_its_own_loop(one_rank, two_ranks, by_old_loop):
    weights, losses, score = by_old_loop
    for run in [one_rank / "old_style", *(two_ranks / f"old_{backend}" for backend in dict(ENGINES))]:
        torch.testing.assert_close(load_file(run / "model.safetensors"), dict(weights), rtol=0, atol=1e-5)
        assert [record["loss"] for record in records(run)] == pytest.approx(losses, rel=1e-5)
        assert records(run, "val")[-1]["total"] == pytest.approx(score, abs=1e-4)
