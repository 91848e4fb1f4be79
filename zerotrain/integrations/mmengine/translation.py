"""Turns a Runner's config into zerotrain's, and lists what has no counterpart."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zerotrain.config.hints import keys_of
from zerotrain.config.read.resolving import override
from zerotrain.config.schema import Config
from zerotrain.errors import InputError
from zerotrain.integrations.mmengine import legacy, loaders
from zerotrain.integrations.mmengine.hooks import translate_hooks
from zerotrain.integrations.mmengine.optimization import translate_optimization
from zerotrain.integrations.mmengine.portable import pack
from zerotrain.integrations.mmengine.section import Harmless, Section, Values, period, type_name
from zerotrain.runtime import console
from zerotrain.utils.spelling import suggestion

# What the Runner reads. Like the Runner, zerotrain takes any other name for one of the file's own variables.
_TRANSLATED = (
    *("model", "data_preprocessor", "load_from", "default_scope", "custom_imports", "randomness", "work_dir"),
    *("train_dataloader", "train_cfg", "optim_wrapper", "param_scheduler", "auto_scale_lr", "sync_bn"),
    *("val_dataloader", "val_cfg", "val_evaluator", "default_hooks", "custom_hooks", "activation_checkpointing"),
    *("env_cfg", "launcher", "find_unused_parameters"),
)
_LOGS = "the run folder has zerotrain's own logs"
_BESIDE_THE_TRAINING = {
    "test_dataloader": "zerotrain eval uses val_dataloader",
    "test_evaluator": "zerotrain eval uses val_evaluator",
    "compile": "the model is not compiled",
    "efficient_conv_bn_eval": "the layers run as they are",
    **dict.fromkeys(["visualizer", "log_processor", "log_level", "experiment_name"], _LOGS),
}
_NO_COUNTERPART = {
    "resume": "pass --resume, which continues zerotrain's own checkpoints",
    "model_wrapper_cfg": "engine.backend and engine.zero choose the wrapper",
    "strategy": "engine.backend and engine.zero choose the strategy",
    "runner_type": "zerotrain runs its own loop",
    **_BESIDE_THE_TRAINING,
}
# These only say how the work is shared, which leaves the result as it is.
_ONLY_SHARE = {
    *("Runner", "FlexibleRunner", "SingleDeviceStrategy", "DDPStrategy", "FSDPStrategy"),
    *("DistributedDataParallel", "MMDistributedDataParallel", "MMFullyShardedDataParallel"),
}


def translate(file: Values, options: Mapping[str, Any], flags: Mapping[str, Any]) -> Values:
    """zerotrain's values for a Runner's config. `options` may set the keys of either, and `flags` set zerotrain's."""
    theirs = {key: value for key, value in options.items() if _is_theirs(key, file)}
    ours = {key: value for key, value in options.items() if key not in theirs}
    runner = override(file, theirs)
    dropped = list[str]()
    if "train_dataloader" not in runner and "data" in runner:
        runner = legacy.upgrade(runner, dropped)
    translated = _translate(Section(runner, "", dropped), flags.get("train.epochs", ours.get("train.epochs")))
    if unhonoured := [line for line in dropped if not isinstance(line, Harmless)]:
        # Only training builds that hook, so the config still serves to evaluate and to predict.
        translated["hooks"][0]["unhonoured"] = unhonoured
    values = override(override(translated, ours), flags)
    if (schedule := values["schedule"].get("custom", {})).get("base_batch_size"):
        # It scales the rate by the batch as the command line left it.
        schedule |= {key: values["data"].get(key) for key in ("batch_size", "batch_size_per_rank")}
    harmless = [line for line in dropped if isinstance(line, Harmless)]
    if harmless and os.environ.get("RANK", "0") == "0":
        heading = "These parts of the config are not used, and have no bearing on the training:"
        console.announce("\n  ".join([heading, *harmless]))
    return values


def _is_theirs(key: str, file: Values) -> bool:
    head = key.partition(".")[0]
    own = [item.name for item in keys_of(Config)]
    known = [*file, *_TRANSLATED, *_NO_COUNTERPART]
    if head not in (*known, *own):
        raise InputError(f"--cfg-options: unknown key {head}. {suggestion(head, [*known, *own])}")
    # A variable such as `checkpoint = "https://..."` must not hide zerotrain's section of that name.
    is_variable = "train_dataloader" in file and head not in (*_TRANSLATED, "engine")
    return head in known and not (is_variable and head in own and head != key)


def _translate(runner: Section, epochs: Any) -> Values:
    """`epochs` is the run's length if the command line gives one."""
    library = {"scope": runner.take("default_scope", "mmengine"), "imports": pack(runner.take("custom_imports"))}
    model = runner.need("model")
    if not isinstance(model, dict) or "type" not in model:
        raise InputError(f"model must be a dict with a type, not {model!r}.")
    if preprocessor := runner.take("data_preprocessor"):
        model = {"data_preprocessor": preprocessor, **model}
    values: Values = {name: {} for name in ("data", "train", "schedule", "engine", "evaluation", "checkpoint")}
    values["model"] = {"type": "mmengine", "config": pack(model), "load_from": runner.take("load_from"), **library}
    values["work_dir"] = runner.take("work_dir")
    loop = runner.section("train_cfg")
    by_epoch = values["model"]["by_epoch"] = _counts_epochs(loop)
    counts = translate_optimization(runner, values, library, by_epoch)
    loaders.translate_training(runner.section("train_dataloader"), values, library, counts)
    _train_loop(loop, values, by_epoch, counts, validates=loaders.translate_validation(runner, values, library))
    max_epochs = (epochs if isinstance(epochs, int) else values["train"]["epochs"]) if by_epoch else 1
    translate_hooks(runner, values, library, counts, max_epochs)
    _environment(runner, values)
    values["engine"] |= runner.section("engine").left
    own = runner.left.get("train")
    if isinstance(own, Mapping) and "accept" in own:
        values["train"]["accept"] = own["accept"]
    for key, instead in _NO_COUNTERPART.items():
        value = runner.take(key)
        if value not in (None, False, "INFO"):
            runner.drop(key, instead, _bears_on_training(key, value, values))
    return values


def _bears_on_training(key: str, value: Any, values: Values) -> bool:
    if key == "resume":
        # With nothing to resume, the Runner starts anew too.
        folder = values["work_dir"]
        return bool(values["model"]["load_from"]) or folder is None or Path(folder, "last_checkpoint").exists()
    if key in _BESIDE_THE_TRAINING:
        return False
    kind = value.get("type", "MMDistributedDataParallel") if isinstance(value, Mapping) else value
    return type_name(kind) not in _ONLY_SHARE


def _counts_epochs(loop: Section) -> bool:
    by_epoch = loop.take("by_epoch", "max_epochs" in loop.left)
    kind = loop.kind()
    if kind not in ("", "EpochBasedTrainLoop", "IterBasedTrainLoop"):
        loop.drop(f"type={kind}", "zerotrain runs its own loop")
    return bool(by_epoch)


def _train_loop(loop: Section, values: Values, by_epoch: bool, counts: int, validates: bool) -> None:
    length = loop.count("max_epochs" if by_epoch else "max_iters")
    values["train"] |= {"epochs": length} if by_epoch else {"steps": -(-length // counts)}
    if not by_epoch and length % counts:
        loop.drop(f"max_iters={length}", f"rounded up to a multiple of accumulative_counts={counts}")
    interval = loop.count("val_interval", 1 if by_epoch else 1000)
    begin = loop.take("val_begin", 1)
    later = loop.take("dynamic_intervals", [])
    unit = 1 if by_epoch else counts
    if not isinstance(begin, int):
        raise InputError(f"train_cfg.val_begin must be a whole number, not {begin!r}.")
    if not isinstance(later, list | tuple) or not all(map(_is_interval, later)):
        raise InputError(f"train_cfg.dynamic_intervals must be a list of (milestone, interval), not {later!r}.")
    if validates:
        values["evaluation"] |= period(interval, by_epoch, counts)
        values["evaluation"] |= {"begin": -(-begin // unit)} if begin > 1 else {}
        # The Runner takes up an interval one epoch or iteration before its milestone.
        intervals = [(max(0, -(-(milestone - 1) // unit)), -(-every // unit)) for milestone, every in later]
        values["evaluation"] |= {"intervals": intervals} if later else {}
    loop.close()


def _is_interval(pair: Any) -> bool:
    return isinstance(pair, list | tuple) and len(pair) == 2 and all(isinstance(number, int) for number in pair)


def _environment(runner: Section, values: Values) -> None:
    randomness = runner.section("randomness")
    values["train"]["seed"] = randomness.take("seed", 0)
    environment = runner.section("env_cfg")
    # The Runner turns it off again for a deterministic run.
    if environment.take("cudnn_benchmark") and not randomness.left.get("deterministic"):
        values["engine"]["cudnn_benchmark"] = True
    # Each sample, and each rank's forward pass, has a seed of its own anyway.
    randomness.close(trains=False, deterministic=False, diff_rank_seed=...)
    environment.close(trains=False, dist_cfg=..., mp_cfg=...)
    # Unless it is asked to, the Runner leaves each rank's BatchNorm its own statistics.
    values["engine"]["sync_bn"] = bool(runner.take("sync_bn"))
    if modules := runner.take("activation_checkpointing"):
        values["engine"]["recompute"] = [modules] if isinstance(modules, str) else list(modules)
