"""DeepSpeed's own config, made from zerotrain's."""

from typing import Any

from zerotrain.engine.backends.contract import Setup
from zerotrain.runtime import devices


def deepspeed_config(setup: Setup) -> dict[str, Any]:
    engine = setup.engine
    bucket = setup.bucket_elements
    zero: dict[str, Any] = {
        "stage": engine.zero,
        # The defaults are 500M elements, which is more than many whole models.
        "reduce_bucket_size": bucket,
        # DeepSpeed refuses an odd one.
        "allgather_bucket_size": bucket + bucket % 2,
        "overlap_comm": setup.overlap,
    }
    if engine.zero == 3:
        root, *units = (gate.numel for gate in setup.root.all_gates())
        ahead = max([bucket, *units])
        zero |= {
            "sub_group_size": bucket,
            # Room for the next unit, beside the root and the unit in use.
            "stage3_prefetch_bucket_size": ahead if setup.overlap else 0,
            "stage3_max_live_parameters": root + 2 * ahead,
            "stage3_max_reuse_distance": 0,
            # A unit's small parameters travel with its large ones.
            "stage3_param_persistence_threshold": 0,
            # This would replace F.linear for the whole process. saved_weights.py does its job, for all layers.
            "memory_efficient_linear": False,
        }
    on_host = {"device": "cpu", "pin_memory": devices.on_gpu()}
    if engine.offload != "none":
        zero["offload_optimizer"] = on_host
    if engine.offload == "all":
        zero["offload_param"] = on_host
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": engine.accumulate,
        # DeepSpeed clips at 1.0 unless told otherwise.
        "gradient_clipping": 0.0,
        "zero_optimization": zero,
        # Its optimizer is a placeholder.
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        # This timer waits for the device at every step.
        "timers": {"throughput": {"enabled": False}},
    }
    if engine.half_weights:
        config[engine.precision] = {"enabled": True} | ({"loss_scale": 1.0} if engine.precision == "fp16" else {})
    for key, value in setup.options.items():
        section, _, name = key.rpartition(".")
        (config[section] if section else config)[name] = value
    return config
