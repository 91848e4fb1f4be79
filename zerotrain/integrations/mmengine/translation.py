"""Turns a Runner's config into zerotrain's, and lists what has no counterpart."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zerotrain.config.hints import keys_of
from zerotrain.config.read.resolving import override
from zerotrain.config.schema import Config
from zerotrain.errors import InputError
from zerotrain.integrations.mmengine import legacy
from zerotrain.integrations.mmengine.hooks import translate_hooks
from zerotrain.integrations.mmengine.optimization import translate_optimization
from zerotrain.integrations.mmengine.portable import pack
from zerotrain.integrations.mmengine.section import Harmless, Section, Values, period, steps_for, type_name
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
    epochs = flags.get("train.epochs", ours.get("train.epochs"))
    translated = _translate(Section(runner, "", dropped), epochs)
    unhonoured = [line for line in dropped if not isinstance(line, Harmless)]
    if unhonoured:
        # Only training builds that hook, so the config still serves to evaluate and to predict.
        translated["hooks"][0]["unhonoured"] = unhonoured
    values = override(override(translated, ours), flags)
    schedule = values["schedule"].get("custom", {})
    if schedule.get("base_batch_size"):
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
    preprocessor = runner.take("data_preprocessor")
    if preprocessor:
        model = {"data_preprocessor": preprocessor, **model}
    values: Values = {name: {} for name in ("data", "train", "schedule", "engine", "evaluation", "checkpoint")}
    values["model"] = {"type": "mmengine", "config": pack(model), "load_from": runner.take("load_from"), **library}
    values["work_dir"] = runner.take("work_dir")
    loop = runner.section("train_cfg")
    by_epoch = _counts_epochs(loop)
    values["model"]["by_epoch"] = by_epoch
    counts = translate_optimization(runner, values, library, by_epoch)
    _train_loader(runner.section("train_dataloader"), values, library, counts)
    validates = _validation(runner, values, library)
    _train_loop(loop, values, by_epoch, counts, validates)
    max_epochs = 1
    if by_epoch:
        max_epochs = epochs if isinstance(epochs, int) else values["train"]["epochs"]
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
    if by_epoch:
        values["train"]["epochs"] = loop.count("max_epochs")
    else:
        iterations = loop.count("max_iters")
        values["train"]["steps"] = steps_for(iterations, counts)
        if iterations % counts:
            loop.drop(f"max_iters={iterations}", f"rounded up to a multiple of accumulative_counts={counts}")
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
        if begin > 1:
            values["evaluation"]["begin"] = steps_for(begin, unit)
        if later:
            # The Runner takes up an interval one epoch or iteration before its milestone.
            values["evaluation"]["intervals"] = [
                (max(0, steps_for(milestone - 1, unit)), steps_for(every, unit)) for milestone, every in later
            ]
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
    modules = runner.take("activation_checkpointing")
    if modules:
        values["engine"]["recompute"] = [modules] if isinstance(modules, str) else list(modules)


def _train_loader(loader: Section, values: Values, library: Values, counts: int) -> None:
    sampler = {"type": "DefaultSampler"} | loader.section("sampler").left
    batches = loader.section("batch_sampler").left
    drop_last = bool(loader.take("drop_last"))
    kind = type_name(sampler["type"])
    shuffle = sampler.get("shuffle", True)
    values["data"] |= {"train": _dataset(loader, library), "workers": loader.take("num_workers", 0)}
    values["data"]["batch_size_per_rank"] = loader.count("batch_size", 1) * counts
    is_plain = kind == "DefaultSampler" or (kind == "InfiniteSampler" and not shuffle)
    if kind == "TrackImgSampler":
        loader.drop(f"sampler.type={kind}", "it names frames of videos, and whole samples come in a plain shuffle")
        if batches:
            loader.drop(f"batch_sampler.type={type_name(batches.get('type'))}", "it needs that sampler")
    elif is_plain and not batches and not drop_last and sampler.keys() <= {"type", "shuffle", "round_up", "_scope_"}:
        values["data"]["shuffle"] = shuffle
    else:
        spec = {"type": "mmengine_sampler", "sampler": pack(sampler), "batch_sampler": pack(batches or None)}
        values["data"]["sampler"] = spec | {"drop_last": drop_last, "counts": counts} | library
    loader.pass_over("prefetch_factor", "timeout", "multiprocessing_context", "pin_memory_device")
    loader.close(persistent_workers=..., pin_memory=...)


def _validation(runner: Section, values: Values, library: Values) -> bool:
    """Return whether the config validates."""
    loader = runner.section("val_dataloader")
    evaluator = runner.take("val_evaluator")
    if not loader.left:
        return False
    dataset = _dataset(loader, library) | {"with_metainfo": True}
    values["data"]["val"] = dataset
    values["evaluation"]["batch_size"] = loader.count("batch_size", 1)
    if evaluator:
        roots = {key: dataset[key] for key in ("root", "data_root")}
        values["evaluation"]["metric"] = {"type": "mmengine_metric", "config": pack(evaluator), **library, **roots}
    kind = loader.section("sampler").kind("DefaultSampler")
    if kind != "DefaultSampler":
        loader.drop(f"sampler.type={kind}", "each sample is evaluated once, in order", trains=False)
    loader.close(trains=False, persistent_workers=..., pin_memory=..., num_workers=..., drop_last=False)
    loop = runner.section("val_cfg")
    kind = loop.kind("ValLoop")
    if kind != "ValLoop":
        loop.drop(f"type={kind}", "zerotrain runs its own loop", trains=False)
    loop.close(trains=False, fp16=False)
    return True


def _dataset(loader: Section, library: Values) -> Values:
    dataset = loader.need("dataset")
    root = _data_root(dataset)
    spec = {"type": "mmengine_dataset", "config": pack(dataset), "collate_fn": pack(loader.take("collate_fn"))}
    return spec | library | {"root": root, "data_root": root}


def _data_root(node: Any) -> str | None:
    """The first one in a data set, or in those that it wraps."""
    if isinstance(node, dict):
        if node.get("data_root"):
            return pack(node["data_root"])
        node = list(node.values())
    if isinstance(node, list | tuple):
        for part in node:
            root = _data_root(part)
            if root:
                return root
    return None
