"""Rewrites a config from before mmengine (samples_per_gpu, lr_config, runner) in the Runner's terms."""

from zerotrain.errors import InputError
from zerotrain.integrations.mmengine.section import Section, Values


def upgrade(values: Values, dropped: list[str]) -> Values:
    old = Section(values, "", dropped)
    new: Values = {"model": {key: old.take(key) for key in ("train_cfg", "test_cfg") if key in old.left}}
    new["model"] |= old.section("model").left
    loop = old.section("runner")
    by_epoch = "max_iters" not in loop.left
    if by_epoch:
        length = loop.count("max_epochs", old.take("total_epochs"))
        loop.close(type="EpochBasedRunner")
        new["train_cfg"] = {"max_epochs": length}
    else:
        length = loop.count("max_iters")
        loop.close(type="IterBasedRunner")
        new["train_cfg"] = {"max_iters": length}
    _data(old, new)
    _optimizer(old, new)
    new["param_scheduler"] = _rates(old.section("lr_config"), length, by_epoch)
    new["param_scheduler"] += _momenta(old.section("momentum_config"), length, by_epoch)
    logs = old.section("log_config")
    new["default_hooks"] = {
        "logger": {"type": "LoggerHook", "interval": logs.take("interval", 10)},
        "checkpoint": {"type": "CheckpointHook", "by_epoch": by_epoch, **old.section("checkpoint_config").left},
    }
    logs.close(trains=False)
    new["randomness"] = {"seed": old.take("seed")}
    new["env_cfg"] = {"cudnn_benchmark": old.take("cudnn_benchmark"), **old.section("env_cfg").left}
    if old.take("resume_from"):
        old.drop("resume_from", "pass --resume, which continues zerotrain's own checkpoints")
    if len(old.take("workflow", [])) > 1:
        old.drop("workflow", "only training and evaluation run", trains=False)
    return old.left | new


def _data(old: Section, new: Values) -> None:
    data = old.section("data")
    evaluation = old.section("evaluation")
    loader = {"batch_size": data.count("samples_per_gpu"), "num_workers": data.take("workers_per_gpu", 0)}
    new["train_dataloader"] = {"dataset": data.need("train"), "sampler": {"shuffle": data.take("shuffle")}, **loader}
    val = data.section("val").left
    if val:
        new["val_dataloader"] = {"batch_size": val.pop("samples_per_gpu", 1), "dataset": val}
        new["train_cfg"]["val_interval"] = evaluation.take("interval", 1)
        for key in ("save_best", "rule", "start", "by_epoch"):
            if evaluation.take(key) is not None:
                evaluation.drop(key, "has no effect", trains=False)
        new["val_evaluator"] = {"dataset": val, **evaluation.left}
    data.pass_over("test", "val_dataloader", "test_dataloader")
    data.close(persistent_workers=...)


def _optimizer(old: Section, new: Values) -> None:
    optimizer = old.section("optimizer")
    hook = old.section("optimizer_config")
    wrapper = {key: optimizer.take(key) for key in ("constructor", "paramwise_cfg")}
    wrapper |= {"optimizer": optimizer.left, "clip_grad": hook.take("grad_clip")}
    wrapper["accumulative_counts"] = hook.take("cumulative_iters")
    hook.close(type="GradientCumulativeOptimizerHook" if wrapper["accumulative_counts"] else "OptimizerHook")
    half = old.take("fp16")
    if half is not None:
        wrapper |= {"type": "AmpOptimWrapper", **half}
    new["optim_wrapper"] = wrapper


def _rates(config: Section, length: int, run_by_epoch: bool) -> list[Values]:
    policy = config.take("policy", "fixed").lower()
    unit = {"by_epoch": config.take("by_epoch", True) and run_by_epoch}
    if policy == "step":
        step = config.need("step")
        gamma = config.take("gamma", 0.1)
        if isinstance(step, int):
            schedulers = [{"type": "StepLR", "step_size": step, "gamma": gamma, **unit}]
        else:
            schedulers = [{"type": "MultiStepLR", "milestones": step, "gamma": gamma, **unit}]
    elif policy == "cosineannealing":
        floor = {"eta_min": config.take("min_lr"), "eta_min_ratio": config.take("min_lr_ratio")}
        schedulers = [{"type": "CosineAnnealingLR", **floor, **unit}]
    elif policy == "cyclic":
        schedulers = _cycle(config, "CosineAnnealingLR", (10, 1e-4), length, run_by_epoch)
    elif policy == "fixed":
        schedulers = []
    else:
        raise InputError(f"lr_config.policy={policy!r}: use fixed, step, CosineAnnealing or cyclic.")
    if config.left.get("warmup") == "linear" and not config.left.get("warmup_by_epoch"):
        config.take("warmup")
        ramp = {"start_factor": config.take("warmup_ratio", 0.1), "end": config.count("warmup_iters") + 1}
        schedulers.insert(0, {"type": "LinearLR", "by_epoch": False, **ramp})
    config.close(warmup_by_epoch=False)
    return schedulers


def _momenta(config: Section, length: int, by_epoch: bool) -> list[Values]:
    schedulers = []
    if config.left.get("policy") == "cyclic":
        config.take("policy")
        schedulers = _cycle(config, "CosineAnnealingMomentum", (0.85 / 0.95, 1), length, by_epoch)
    config.close()
    return schedulers


def _cycle(config: Section, kind: str, ratios: tuple[float, float], length: int, by_epoch: bool) -> list[Values]:
    """One cycle is two cosines, as in OpenMMLab's own later configs."""
    turning, last = config.take("target_ratio", ratios)
    turn = config.take("step_ratio_up", 0.4) * length
    if config.left.get("cyclic_times") == 1:
        config.take("cyclic_times")
    unit = {"by_epoch": by_epoch, "convert_to_iter_based": by_epoch}
    if not by_epoch:
        turn = int(turn)
    return [
        {"type": kind, "begin": 0, "end": turn, "eta_min_ratio": turning, **unit},
        {"type": kind, "begin": turn, "end": length, "eta_min_ratio": last, **unit},
    ]
