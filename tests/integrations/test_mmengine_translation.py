"""What a Runner's config becomes, and what is listed as not honoured."""

import json
import math
import pickle
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.integrations.conftest import MM
from tests.integrations.runner import parse
from zerotrain.cli import options
from zerotrain.config.build import build, locate
from zerotrain.errors import InputError
from zerotrain.integrations.mmengine.portable import pack, unpack
from zerotrain.training.job.building import build_seeded
from zerotrain.training.job.schedules import Schedule
from zerotrain.utils import departures


@pytest.fixture
def load(tmp_path, monkeypatch):
    """The config for some lines added to a base. Finding groups takes a child process, so they are left out."""
    monkeypatch.syspath_prepend(MM)

    def config(lines="", *words, base="by_iter"):
        (tmp_path / "their.py").write_text(f"_base_ = {str(MM / base) + '.py'!r}\n{lines}")
        return options.load_config(parse([tmp_path / "their.py", *words]))

    return config


def test_all_that_is_not_honoured_is_named_and_nothing_else(load, capsys):
    config = load("""
custom_hooks = [dict(type="MeanTeacherHook"), dict(type="EMAHook", begin_epoch=2), dict(type="EMAHook")]
custom_hooks += [dict(type="SyncNormHook", priority=48), dict(type="mmdet.DetVisualizationHook")]
default_hooks = dict(timer=dict(type="IterTimerHook"), checkpoint=dict(out_dir="elsewhere", _scope_="mmdet"))
train_dataloader = dict(sampler=dict(type="TrackImgSampler"), batch_sampler=dict(type="ByVideo"), pin_memory=True)
optim_wrapper = dict(clip_grad=dict(_delete_=True, max_norm=1, norm_type=1))
param_scheduler = [dict(type="LinearLR"), dict(type="ReduceOnPlateauLR")]
env_cfg = dict(cudnn_benchmark=True, dist_cfg=dict(backend="nccl"))
compile, resume, a_variable = True, False, 3
""")
    out, err = capsys.readouterr()
    assert out == ""
    with pytest.raises(InputError, match='add "mmengine_settings"') as refusal:
        build_seeded(config, config.hooks[0], "hooks[0]")
    assert listed(str(refusal.value)) == {
        "custom_hooks[0] (MeanTeacherHook)",
        "custom_hooks[1].begin_epoch=2",
        "custom_hooks[1].momentum",
        "custom_hooks[2] (EMAHook)",
        "train_dataloader.sampler.type=TrackImgSampler",
        "train_dataloader.batch_sampler.type=ByVideo",
        "optim_wrapper.clip_grad.norm_type=1",
        "param_scheduler[1].type=ReduceOnPlateauLR",
    }
    assert listed(err) == {
        "custom_hooks[4] (DetVisualizationHook)",
        "default_hooks.checkpoint.out_dir='elsewhere'",
        "compile",
        "test_dataloader",
        "test_evaluator",
    }


def listed(text):
    return {line.strip().partition(": ")[0] for line in text.splitlines() if line.startswith("  ")}


@pytest.mark.parametrize(
    ("lines", "words"),
    [("", ["train.accept=[mmengine_settings]"]), ("train = dict(accept=['mmengine_settings'])", ["train.seed=1"])],
)
def test_what_is_not_honoured_may_be_accepted(load, caplog, lines, words):
    departures.accept([])
    config = load(f"custom_hooks = [dict(type='MeanTeacherHook')]\n{lines}", "--cfg-options", *words)
    build_seeded(config, config.hooks[0], "hooks[0]")
    assert "MeanTeacherHook" in caplog.text


@pytest.mark.parametrize(
    ("lines", "is_refused"),
    [
        ("model_wrapper_cfg = dict(type='MMDistributedDataParallel', find_unused_parameters=True)", False),
        ("model_wrapper_cfg = dict(type='MMSeparateDistributedDataParallel')", True),
        ("resume, work_dir = True, 'nowhere'", False),
        ("resume, work_dir, load_from = True, 'nowhere', 'epoch_3.pth'", True),
        ("randomness = dict(deterministic=True)\ntrain_dataloader = dict(prefetch_factor=4)", False),
        ("train_dataloader = dict(worker_init_fn=dict(type='Own'))", True),
        ("optim_wrapper = dict(type='AmpOptimWrapper', loss_scale=512.0)", False),
        ("train_cfg = dict(max_iters=15)", True),
    ],
)
def test_only_what_changes_the_training_is_refused(load, lines, is_refused):
    assert ("unhonoured" in load(lines).hooks[0]) == is_refused


@pytest.mark.parametrize(("lines", "expected"), [("", False), ("sync_bn = 'torch'", True)])
def test_batch_norm_is_synchronised_only_where_the_runner_would(load, lines, expected):
    assert load(lines).engine.sync_bn is expected


@pytest.mark.parametrize("moves_weights", [False, True])
def test_a_train_step_may_only_log_after_its_update(load, moves_weights):
    config = load()
    model = build_seeded(config, config.model, "model")
    dataset = build(config.data.train, "data.train")
    usual = type(model.original)

    class WithTeacher(usual):
        def train_step(self, data, optim_wrapper):
            logged = super().train_step(data, optim_wrapper)
            if moves_weights:
                self.temperature.data.lerp_(self.head.bias.data[:1], 0.1)
            return logged | {"norm": self.head.weight.norm()}

    model.original.__class__ = WithTeacher
    batch = dataset.collate([dataset[0], dataset[1], dataset[2]])
    assert model.loss_weight(batch) == 3
    if moves_weights:
        with pytest.raises(InputError, match="would see the old weights"):
            model(batch)
    else:
        assert "norm" in model(batch)


def test_a_metrics_own_evaluate_gives_the_scores(load):
    config = load()
    build(config.evaluation.metric, "metric")
    from mmengine.registry import METRICS

    @METRICS.register_module(force=True)
    class Doubled(METRICS.get("Errors")):
        def compute_metrics(self, results):
            return dict(total=sum(results))

        def evaluate(self, size):
            return {name: 2 * value / size for name, value in super().evaluate(size).items()}

    metric = build(config.evaluation.metric | {"config": dict(type="Doubled")}, "metric")
    assert metric.compute([[[1.0, 2.0]], None, [[6.0]]]) == {"toy/total": 6.0}


@pytest.mark.parametrize(("words", "epoch"), [([], 6), (["--epochs", 20], 16), (["--steps", 5], 6)])
def test_yolox_switches_before_the_end_of_its_epochs(load, words, epoch):
    lines = "train_cfg = dict(_delete_=True, max_epochs=10)\n"
    config = load(lines + 'custom_hooks = [dict(type="YOLOXModeSwitchHook", num_last_epochs=3)]', *words)
    assert config.data.augmentations_off.from_epoch == config.model["l1_from_epoch"] == epoch
    with pytest.raises(InputError, match="needs a MultiImageMixDataset, not a Blobs"):
        build(config.data.train, "data.train")


def test_a_variable_does_not_hide_a_section_of_zerotrain(load):
    lines = 'checkpoint, optimizer = "backbone.pth", dict(type="SGD", lr=0.1)'
    config = load(lines, "--cfg-options", "checkpoint.keep=7", "optimizer.lr=0.5")
    assert (config.checkpoint.keep, config.optimizer.lr) == (7, 0.5)


def test_a_zerotrain_hook_may_stand_among_the_custom_hooks(load):
    counters, own = load("custom_hooks = [dict(type='mine.hooks:Stop', limit=2)]").hooks
    assert counters["type"] == "mmengine_counters" and own == dict(type="mine.hooks:Stop", limit=2)


def test_a_short_batch_is_filled_so_that_the_next_epoch_keeps_its_groups(load, caplog):
    lines = 'train_dataloader = dict(dataset=dict(count=11), batch_sampler=dict(type="ByParity"))'
    data = load(lines, "--cfg-options", "train_dataloader.sampler.type=DefaultSampler").data
    sampler, dataset = build(data.sampler | {"batch_size": 8}, "data.sampler"), build(data.train, "data.train")
    assert sampler(dataset, 0, 0) == [0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 9, 0]
    assert "a batch of 3" in caplog.text


def test_no_score_at_all_is_no_best_score(load):
    metric = build(load('default_hooks = dict(checkpoint=dict(save_best="auto"))').evaluation.metric, "metric")
    metric.evaluator.metrics[0].compute_metrics = lambda _results: {}
    assert math.isnan(metric.compute([])["save_best"])


def test_flags_and_options_reach_the_keys_of_both(load):
    words = ["optim_wrapper.optimizer.lr=0.5", "model.widths=(4,2)", "engine.sync_bn=True", "train.seed=9"]
    config = load("engine = dict(zero=1)", "--epochs", 3, "--cfg-options", *words)
    assert (config.optimizer.lr, config.train.epochs, config.train.steps, config.train.seed) == (0.5, 3, None, 9)
    assert (config.engine.zero, config.engine.sync_bn, config.engine.accumulate) == (1, True, 2)
    assert unpack(config.model["config"]).widths == (4, 2)


@pytest.mark.parametrize(
    ("base", "lines", "expected"),
    [
        ("by_iter", "env_cfg = dict(cudnn_benchmark=True)", True),
        ("by_iter", "env_cfg = dict(cudnn_benchmark=False)", False),
        ("by_iter", "env_cfg = dict(cudnn_benchmark=True)\nrandomness = dict(deterministic=True)", False),
        ("by_iter", "env_cfg = dict(cudnn_benchmark=True)\nengine = dict(cudnn_benchmark=False)", False),
        ("old_style", "cudnn_benchmark = True", True),
        ("old_style", "", False),
    ],
)
def test_cudnn_benchmark_is_honoured_in_both_layouts(load, base, lines, expected):
    assert bool(load(lines, base=base).engine.cudnn_benchmark) == expected


def test_only_a_setting_that_the_short_type_lacks_leads_to_the_class(load):
    assert load("optim_wrapper = dict(optimizer=dict(dampening=0, foreach=True))").optimizer.type == "sgd"
    optimizer = load("optim_wrapper = dict(optimizer=dict(dampening=0.5, nesterov=False))").optimizer
    assert locate(optimizer.type, "optimizer") is torch.optim.SGD
    assert optimizer.arguments == dict(lr=0.1, momentum=0.9, nesterov=False, weight_decay=0.01, dampening=0.5)


def test_mixed_precision_and_the_best_checkpoint(load):
    config = load("""
optim_wrapper = dict(type="AmpOptimWrapper", dtype="bfloat16")
default_hooks = dict(checkpoint=dict(save_best="toy/margin", rule="less", max_keep_ckpts=2))
""")
    assert (config.engine.precision, config.checkpoint.keep, config.checkpoint.every_steps) == ("bf16", 2, 4)
    assert (config.checkpoint.best.key, config.checkpoint.best.mode) == ("toy/margin", "min")


def test_a_config_in_the_newer_python_style(tmp_path):
    (tmp_path / "base_of_it.py").write_text((MM / "old_style.py").read_text())
    lines = ["from mmengine.config import read_base", "from torch.optim import SGD", "with read_base():"]
    lines += ["    from .base_of_it import *", "optimizer = dict(type=SGD, lr=0.25)"]
    (tmp_path / "new.py").write_text("\n".join(lines))
    config = options.load_config(parse([tmp_path / "new.py"]))
    assert (config.optimizer.type, config.optimizer.lr, config.train.epochs) == ("sgd", 0.25, 3)


def test_data_root_moves_every_path_under_the_written_one(load, tmp_path):
    (tmp_path / "count.txt").write_text("5")
    lines = 'train_dataloader = dict(dataset=dict(data_root="data/blobs/", ann_file="data/blobs/count.txt"))'
    config = load(lines, "--data-root", tmp_path)
    assert len(build(config.data.train, "data.train")) == 5
    with pytest.raises(InputError, match="this one has none"):
        build(config.data.val, "data.val")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("optim_wrapper.optimizer.type=RMSProp", "RMSProp is no optimizer class .* Did you mean RMSprop"),
        ("optim_wrapper.optimizer=None", "one optimizer"),
        ("train_dataloder.batch_size=2", "Did you mean train_dataloader"),
        ("train_dataloader.batch_size=two", "batch_size must be a whole number"),
        ("train_cfg.max_iters=None", "needs train_cfg.max_iters"),
        ("train_cfg.dynamic_intervals=[8,1]", "dynamic_intervals must be a list of"),
        ("train_cfg.val_begin=late", "val_begin must be a whole number"),
        ("model.type=Clasifier", "Clasifier is not in .* custom_imports"),
        ("custom_imports.imports=[toy_nn]", "No module named 'toy_nn'"),
        ("load_from=missing.pth", "missing.pth does not exist"),
    ],
)
def test_errors_name_the_key(load, option, message):
    with pytest.raises(InputError, match=message):
        build(load("", "--cfg-options", option).model, "model")


class _Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("zipped", [True, False])
def test_load_from_reports_what_differs_and_runs_nothing_in_the_file(load, tmp_path, caplog, zipped):
    saved = {"module.head.bias": torch.arange(3.0), "neck.bias": torch.ones(99), "extra": torch.ones(1)}
    content = {"state_dict": saved, "meta": _Touches(tmp_path / "ran")}
    torch.save(content, tmp_path / "w.pth", _use_new_zipfile_serialization=zipped)
    spec = load(f"load_from = {str(tmp_path / 'w.pth')!r}").model
    assert build(spec, "model").state_dict()["head.bias"].tolist() == [0, 1, 2]
    assert "neck.bias (saved [99]" in caplog.text and "only saved: extra" in caplog.text
    (tmp_path / "w.pth").write_bytes(pickle.dumps(content["meta"], 2))
    with pytest.raises(InputError, match="not a whole torch file"):
        build(spec, "model")
    assert not (tmp_path / "ran").exists()


def test_an_uneven_epoch_is_reported_and_the_rate_still_follows_the_epochs(load, caplog):
    config = load('lr_config = dict(_delete_=True, policy="step", step=1, gamma=0.5)', base="old_style")
    schedule = Schedule(config.schedule, 1.0, 8, Fraction(10, 4))
    assert [schedule.lr(update) for update in range(8)] == [0.5 ** (4 * update // 10) for update in range(8)]
    assert "An epoch is 2.50 steps" in caplog.text


def test_the_older_cyclic_policy_follows_its_two_cosines(load):
    lines = 'lr_config = dict(_delete_=True, policy="cyclic", target_ratio=(10, 1e-4), cyclic_times=1)\n'
    config = load(lines + 'momentum_config = dict(policy="cyclic", target_ratio=(0.5, 1))', base="old_style")
    schedule = Schedule(config.schedule, 1.0, 3000, Fraction(1000))

    def wave(first, last, fraction):
        return pytest.approx(last + (first - last) * (1 + math.cos(math.pi * fraction)) / 2, abs=1e-3)

    assert [schedule.lr(300), schedule.lr(2550)] == [wave(1, 10, 0.25), wave(10, 1e-4, 0.75)]
    assert [schedule.momentum(300), schedule.momentum(2550)] == [wave(0.9, 0.45, 0.25), wave(0.45, 0.9, 0.75)]


def nested(parts):
    keys = st.sampled_from(["a", "type"]) | st.integers(0, 3)
    return st.lists(parts, max_size=3) | st.tuples(parts, parts) | st.dictionaries(keys, parts, max_size=3)


@given(st.recursive(st.sampled_from([None, 1, 0.5, "text", math.inf, Fraction]), nested))
def test_values_survive_json(value):
    assert unpack(json.loads(json.dumps(pack(value)))) == value
