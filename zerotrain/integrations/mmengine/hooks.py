"""Translates the Runner's hooks. None of them runs, and each known one becomes a setting."""

from zerotrain.integrations.mmengine.portable import pack
from zerotrain.integrations.mmengine.section import Section, Values, listed, period, steps_for

# The score that save_best="auto" adds.
AUTO_SCORE = "save_best"

_BUILT_IN = {
    *("RuntimeInfoHook", "IterTimerHook", "DistSamplerSeedHook", "ParamSchedulerHook"),
    *("SyncBuffersHook", "SyncNormHook", "CheckInvalidLossHook"),
}
_ONLY_WATCH = (
    *("VisualizationHook", "BenchmarkHook", "EmptyCacheHook", "NumClassCheckHook", "ProfilerHook"),
    *("LoggerHook", "PrepareTTAHook"),
)
_YOLOX_SKIPS = ("Mosaic", "RandomAffine", "MixUp")


def translate_hooks(runner: Section, values: Values, library: Values, counts: int, epochs: int) -> None:
    """`epochs` is the Runner's max_epochs, which is 1 in a loop by iterations."""
    defaults = {"checkpoint": {"type": "CheckpointHook", "interval": 1}, **(runner.take("default_hooks") or {})}
    hooks = {f"default_hooks.{name}": hook for name, hook in defaults.items()}
    hooks |= {f"custom_hooks[{i}]": hook for i, hook in enumerate(runner.take("custom_hooks", []))}
    if "param_scheduler" in defaults and defaults["param_scheduler"] is None:
        runner.drop("default_hooks.param_scheduler=None", "the schedulers do step")
    values["hooks"] = [{"type": "mmengine_counters", "counts": counts, "max_epochs": epochs}]
    for name, settings in hooks.items():
        hook = Section(settings, name, runner.dropped)
        is_ours = ":" in str(hook.left.get("type"))
        kind = hook.kind()
        hook.take("priority")
        if is_ours:
            # No name in mmengine's registries has a colon, so it is a zerotrain hook.
            values["hooks"].append(settings)
        elif kind == "CheckpointHook":
            _checkpoints(hook, values, counts)
        elif kind == "LoggerHook":
            values["train"]["log_every"] = steps_for(hook.count("interval", 10), counts)
            hook.close(trains=False, log_metric_by_epoch=...)
        elif kind == "EMAHook" and "ema" not in values:
            _average(hook, values, library, counts)
        elif kind in ("YOLOXModeSwitchHook", "PipelineSwitchHook") and "augmentations_off" not in values["data"]:
            _switch(hook, kind, values, epochs)
        elif settings and kind not in _BUILT_IN and hook.take("enable", True):
            runner.drop(f"{name} ({kind})", "this hook is not run", trains=not kind.endswith(_ONLY_WATCH))
    best = values["checkpoint"].get("best")
    if "ema" in values and best:
        # The Runner evaluates the average alone.
        best["key"] = f"ema/{best['key']}"


def is_loss(score: str) -> bool:
    """Whether less of it is better, where the config has no rule."""
    return "loss" in score.lower()


def _checkpoints(hook: Section, values: Values, counts: int) -> None:
    checkpoint = values["checkpoint"]
    interval = hook.take("interval", -1)
    by_epoch = hook.take("by_epoch", True)
    keep = hook.take("max_keep_ckpts", -1)
    # A loop that counts iterations has one epoch, which ends with the run.
    if interval > 0 and (values["model"]["by_epoch"] or not by_epoch):
        checkpoint |= period(interval, by_epoch, counts)
    checkpoint["keep"] = keep if keep > 0 else 10**6
    best = hook.take("save_best")
    if best and "val" in values["data"]:
        rules = listed(hook.take("rule"))
        _best(hook, values, listed(best), rules[0])
    hook.close(trains=False, save_last=True, save_optimizer=True, save_param_scheduler=True)


def _best(hook: Section, values: Values, keys: list[str], rule: str | None) -> None:
    key = keys[0]
    mode = {"greater": "max", "less": "min"}.get(str(rule))
    if len(keys) > 1:
        hook.drop(f"save_best={keys!r}", f"only the best {key} is kept", trains=False)
    if key != "auto":
        if mode is None:
            mode = "min" if is_loss(key) else "max"
        values["checkpoint"]["best"] = {"key": key, "mode": mode}
    elif "metric" in values["evaluation"]:
        values["evaluation"]["metric"]["first_score"] = "as_it_is" if mode else "rising"
        values["checkpoint"]["best"] = {"key": AUTO_SCORE, "mode": mode or "max"}
    else:
        hook.drop("save_best='auto'", "there is no val_evaluator to take a score from", trains=False)


def _average(hook: Section, values: Values, library: Values, counts: int) -> None:
    epoch = hook.take("begin_epoch", 0)
    if epoch > 1:
        hook.drop(f"begin_epoch={epoch}", "the average begins at once. Give begin_iter in its place")
    if counts > 1:
        hook.drop("momentum", f"the average moves once a step, as far as in the Runner's {counts} iterations")
    for key in ("strict_load", "device"):
        hook.take(key)
    first = max(0, hook.take("begin_iter", 0) - 1)
    buffers = bool(hook.take("update_buffers"))
    config = {"type": hook.take("ema_type", "ExponentialMovingAverage"), **hook.left}
    schedule = {"type": "mmengine_decay", "config": pack(config), "first": first, "counts": counts, **library}
    values["ema"] = {"schedule": schedule, "buffers": buffers}


def _switch(hook: Section, kind: str, values: Values, epochs: int) -> None:
    if kind == "PipelineSwitchHook":
        epoch = hook.need("switch_epoch")
        switch = {"pipeline": hook.need("switch_pipeline")}
    else:
        # It switches one epoch sooner than its argument says.
        epoch = epochs - hook.take("num_last_epochs", 15) - 1
        switch = {"skip_type_keys": hook.take("skip_type_keys", _YOLOX_SKIPS)}
        values["model"]["l1_from_epoch"] = max(0, epoch)
    hook.close()
    if values["model"]["by_epoch"] or epoch <= 0:
        values["data"]["train"]["switch"] = pack(switch)
        values["data"]["augmentations_off"] = {"names": ["before_switch"], "from_epoch": max(0, epoch)}
