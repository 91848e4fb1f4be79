"""Turns a Runner's config into zerotrain's, and lists what has no counterpart."""

import os
from collections.abc import Mapping
from typing import Any

from zerotrain.config.checking import suggestion
from zerotrain.config.hints import keys_of
from zerotrain.config.resolving import override
from zerotrain.config.schema import Config
from zerotrain.errors import InputError
from zerotrain.integrations.mmengine import legacy
from zerotrain.integrations.mmengine.optimization import translate_optimization
from zerotrain.integrations.mmengine.portable import pack
from zerotrain.integrations.mmengine.section import Section, type_name
from zerotrain.runtime import console

Values = dict[str, Any]

# What the Runner reads. Like the Runner, zerotrain takes any other name for one of the file's own variables.
_TRANSLATED = (
    *("model", "data_preprocessor", "load_from", "default_scope", "custom_imports", "randomness", "work_dir"),
    *("train_dataloader", "train_cfg", "optim_wrapper", "param_scheduler", "auto_scale_lr", "sync_bn"),
    *("val_dataloader", "val_cfg", "val_evaluator", "default_hooks", "custom_hooks", "activation_checkpointing"),
    *("env_cfg", "launcher", "find_unused_parameters"),
)
_LOGS = "the run folder has zerotrain's own logs"
_NO_COUNTERPART = {
    "test_dataloader": "zerotrain eval uses val_dataloader",
    "test_evaluator": "zerotrain eval uses val_evaluator",
    "resume": "pass --resume, which continues zerotrain's own checkpoints",
    "model_wrapper_cfg": "engine.backend and engine.zero choose the wrapper",
    "strategy": "engine.backend and engine.zero choose the strategy",
    "runner_type": "zerotrain runs its own loop",
    "compile": "the model is not compiled",
    "efficient_conv_bn_eval": "the layers run as they are",
    **dict.fromkeys(["visualizer", "log_processor", "log_level", "experiment_name"], _LOGS),
}
_HOOKS_BUILT_IN = {"RuntimeInfoHook", "IterTimerHook", "DistSamplerSeedHook", "ParamSchedulerHook", "SyncBuffersHook"}


def translate(file: Values, options: Mapping[str, Any], flags: Mapping[str, Any]) -> Values:
    """zerotrain's values for a Runner's config. `options` may set the keys of either, and `flags` set zerotrain's."""
    theirs = {key: value for key, value in options.items() if _is_theirs(key, file)}
    ours = {key: value for key, value in options.items() if key not in theirs}
    runner, dropped = override(file, theirs), list[str]()
    if "train_dataloader" not in runner and "data" in runner:
        runner = legacy.upgrade(runner, dropped)
    values = override(override(_translate(Section(runner, "", dropped)), ours), flags)
    if (schedule := values["schedule"].get("custom", {})).get("base_batch_size"):
        # It scales the rate by the batch as the command line left it.
        schedule |= {key: values["data"].get(key) for key in ("batch_size", "batch_size_per_rank")}
    if dropped and os.environ.get("RANK", "0") == "0":
        console.announce("\n  ".join(["warning: zerotrain does not honour these parts of the config:", *dropped]))
    return values


def _is_theirs(key: str, file: Values) -> bool:
    head, own = key.partition(".")[0], [item.name for item in keys_of(Config)]
    known = [*file, *_TRANSLATED, *_NO_COUNTERPART]
    if head not in (*known, *own):
        raise InputError(f"--cfg-options: unknown key {head}. {suggestion(head, [*known, *own])}")
    return head in known


def _translate(runner: Section) -> Values:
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
    _train_loader(runner.section("train_dataloader"), values, library, counts)
    _train_loop(loop, values, by_epoch, counts, validates=_validation(runner, values, library))
    _hooks(runner, values, counts)
    _environment(runner, values)
    values["engine"] |= runner.section("engine").left
    for key, instead in _NO_COUNTERPART.items():
        if runner.take(key) not in (None, False, "INFO"):
            runner.drop(key, instead)
    return values


def _counts_epochs(loop: Section) -> bool:
    by_epoch, kind = loop.take("by_epoch", "max_epochs" in loop.left), loop.kind()
    if kind not in ("", "EpochBasedTrainLoop", "IterBasedTrainLoop"):
        loop.drop(f"type={kind}", "zerotrain runs its own loop")
    return bool(by_epoch)


def _period(count: int, by_epoch: bool, counts: int) -> Values:
    """A Runner's iteration is one micro-batch, and `counts` of them make a step."""
    return {"every_epochs": count} if by_epoch else {"every_steps": -(-count // counts)}


def _train_loop(loop: Section, values: Values, by_epoch: bool, counts: int, validates: bool) -> None:
    length = loop.count("max_epochs" if by_epoch else "max_iters")
    values["train"] |= {"epochs": length} if by_epoch else {"steps": -(-length // counts)}
    if not by_epoch and length % counts:
        loop.drop(f"max_iters={length}", f"rounded up to a multiple of accumulative_counts={counts}")
    interval = loop.count("val_interval", 1 if by_epoch else 1000)
    if validates:
        values["evaluation"] |= _period(interval, by_epoch, counts)
    loop.close(val_begin=1)


def _dataset(loader: Section, library: Values) -> Values:
    dataset = loader.need("dataset")
    root = _data_root(dataset)
    spec = {"type": "mmengine_dataset", "config": pack(dataset), "collate_fn": pack(loader.take("collate_fn"))}
    return spec | library | {"root": root, "data_root": root}


def _data_root(node: Any) -> str | None:
    """The first one in a data set, or in those that it wraps."""
    if isinstance(node, dict) and node.get("data_root"):
        return pack(node["data_root"])
    parts = node.values() if isinstance(node, dict) else node if isinstance(node, list | tuple) else ()
    return next(filter(None, map(_data_root, parts)), None)


def _train_loader(loader: Section, values: Values, library: Values, counts: int) -> None:
    sampler = loader.section("sampler")
    kind, shuffle = sampler.kind("DefaultSampler"), sampler.take("shuffle", True)
    if kind == "InfiniteSampler" and shuffle:
        sampler.drop(f"type={kind}", "from the second pass on, the shuffle is DefaultSampler's")
    elif kind not in ("DefaultSampler", "InfiniteSampler"):
        sampler.drop(f"type={kind}", "samples come in DefaultSampler's order")
    sampler.close(round_up=...)
    values["data"] |= {"train": _dataset(loader, library), "shuffle": shuffle, "workers": loader.take("num_workers", 0)}
    values["data"]["batch_size_per_rank"] = loader.count("batch_size", 1) * counts
    # The schedule reports an epoch that does not end with a batch, where drop_last would matter.
    loader.close(persistent_workers=..., pin_memory=..., drop_last=...)


def _validation(runner: Section, values: Values, library: Values) -> bool:
    loader, evaluator = runner.section("val_dataloader"), runner.take("val_evaluator")
    if not loader.left:
        return False
    dataset = values["data"]["val"] = _dataset(loader, library) | {"with_metainfo": True}
    values["evaluation"]["batch_size"] = loader.count("batch_size", 1)
    if evaluator:
        roots = {key: dataset[key] for key in ("root", "data_root")}
        values["evaluation"]["metric"] = {"type": "mmengine_metric", "config": pack(evaluator), **library, **roots}
    if (kind := loader.section("sampler").kind("DefaultSampler")) != "DefaultSampler":
        loader.drop(f"sampler.type={kind}", "each sample is evaluated once, in order")
    loader.close(persistent_workers=..., pin_memory=..., num_workers=..., drop_last=False)
    loop = runner.section("val_cfg")
    if (kind := loop.kind("ValLoop")) != "ValLoop":
        loop.drop(f"type={kind}", "zerotrain runs its own loop")
    loop.close(fp16=False)
    return True


def _hooks(runner: Section, values: Values, counts: int) -> None:
    defaults = {"checkpoint": {"type": "CheckpointHook", "interval": 1}, **(runner.take("default_hooks") or {})}
    hooks = {f"default_hooks.{name}": hook for name, hook in defaults.items()}
    hooks |= {f"custom_hooks[{i}]": hook for i, hook in enumerate(runner.take("custom_hooks", []))}
    if hooks.get("default_hooks.param_scheduler", ...) is None:
        runner.drop("default_hooks.param_scheduler=None", "the schedulers do step")
    for name, settings in hooks.items():
        hook = Section(settings, name, runner.dropped)
        kind = hook.kind()
        if kind == "CheckpointHook":
            _checkpoints(hook, values, counts)
        elif kind == "LoggerHook":
            values["train"]["log_every"] = -(-hook.count("interval", 10) // counts)
            hook.close(log_metric_by_epoch=...)
        elif settings and kind not in _HOOKS_BUILT_IN and hook.take("enable", True):
            runner.drop(f"{name} ({type_name(settings.get('type'))})", "mmengine's hooks are not run")


def _checkpoints(hook: Section, values: Values, counts: int) -> None:
    checkpoint = values["checkpoint"]
    interval, by_epoch, keep = hook.take("interval", -1), hook.take("by_epoch", True), hook.take("max_keep_ckpts", -1)
    # A loop that counts iterations has one epoch, which ends with the run.
    if interval > 0 and (values["model"]["by_epoch"] or not by_epoch):
        checkpoint |= _period(interval, by_epoch, counts)
    checkpoint["keep"] = keep if keep > 0 else 10**6
    if (best := hook.take("save_best")) and "val" in values["data"]:
        from_rule = {"greater": "max", "less": "min"}.get(str(hook.take("rule")))
        if isinstance(best, str) and best != "auto":
            checkpoint["best"] = {"key": best, "mode": from_rule or ("min" if "loss" in best else "max")}
        else:
            hook.drop(f"save_best={best!r}", "name one score in checkpoint.best")
    hook.close(save_last=True, save_optimizer=True, save_param_scheduler=True)


def _environment(runner: Section, values: Values) -> None:
    randomness = runner.section("randomness")
    values["train"]["seed"] = randomness.take("seed", 0)
    environment = runner.section("env_cfg")
    # The Runner turns it off again for a deterministic run.
    if environment.take("cudnn_benchmark") and not randomness.left.get("deterministic"):
        values["engine"]["cudnn_benchmark"] = True
    randomness.close(deterministic=False, diff_rank_seed=False)
    environment.close(dist_cfg=..., mp_cfg=...)
    if runner.take("sync_bn"):
        values["engine"]["sync_bn"] = True
    if modules := runner.take("activation_checkpointing"):
        values["engine"]["recompute"] = [modules] if isinstance(modules, str) else list(modules)
