"""What DeepSpeed has and zerotrain does not, each with the way out. It imports no torch."""

from zerotrain.errors import InputError

_DATA_PARALLEL = "zerotrain is data parallel only. Give the whole model to initialize, at stage 3."
_NO_PIPELINES = f"There are no pipelines. {_DATA_PARALLEL}"
_AS_IT_IS = "Import it from DeepSpeed itself, as in `from deepspeed.{0} import {1}`."
_IN_THE_CONFIG = "Give the scheduler's arguments in the ds_config."
_BY_THE_CONFIG = "Set gradient_accumulation_steps, and call backward and step for each micro-batch."

IN_THE_PACKAGE = {
    **dict.fromkeys(("PipelineModule", "PipelineEngine", "pipe"), _NO_PIPELINES),
    **dict.fromkeys(("moe", "sequence", "tp_model_init", "module_inject"), _DATA_PARALLEL),
    **dict.fromkeys(("init_inference", "InferenceEngine"), "Call the model itself, under torch.no_grad()."),
    "checkpointing": "Use torch.utils.checkpoint with use_reentrant=False, or engine=dict(recompute=[...]).",
    "add_tuning_arguments": _IN_THE_CONFIG,
    "DeepSpeedConfig": "Read the file with json, or ask the engine, as in engine.train_batch_size().",
    "ops": _AS_IT_IS.format("ops.adam", "FusedAdam"),
    **dict.fromkeys(("get_accelerator", "accelerator"), _AS_IT_IS.format("accelerator", "get_accelerator")),
}
IN_ZERO = {
    **dict.fromkeys(("MiCS_Init", "TiledLinear", "TiledLinearReturnBias"), "Use zero.Init, and plain layers."),
    **dict.fromkeys(("ZeroParamStatus", "partition_parameters"), "Leave it out. A weight is gathered when it is used."),
}
IN_THE_ENGINE = {
    **dict.fromkeys(("train_batch", "eval_batch", "set_dataloader", "is_first_stage", "is_last_stage"), _NO_PIPELINES),
    **dict.fromkeys(("no_sync", "set_gradient_accumulation_boundary", "allreduce_gradients"), _BY_THE_CONFIG),
    **dict.fromkeys(("set_train_batch_size", "set_train_micro_batch_size"), "Start anew with another ds_config."),
    **dict.fromkeys(("offload_states", "reload_states"), "Set offload_optimizer in the ds_config."),
    "scale": "Call engine.backward(loss), which scales it.",
}


class Missing(InputError, AttributeError):
    """As an AttributeError, it lets a script ask with `hasattr`."""


def refusal(owner: str, name: str, ways_out: dict[str, str]) -> AttributeError:
    if name in ways_out:
        return Missing(f"zerotrain does not have {owner}.{name}. {ways_out[name]}")
    return AttributeError(f"{owner.replace('deepspeed', 'zerotrain')} has no attribute {name!r}")
