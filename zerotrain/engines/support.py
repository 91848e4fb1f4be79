"""Which engine to use, and what each cannot run. Nothing here imports an engine."""

import importlib.util
from collections.abc import Sequence

from zerotrain.config.schema import Backend, EngineConfig, OptimizerConfig
from zerotrain.errors import InputError

BACKENDS: tuple[Backend, ...] = ("deepspeed", "colossalai", "torch")
STAGES = (0, 1, 2, 3)
LAUNCHERS = {"deepspeed": "deepspeed", "colossalai": "colossalai", "torch": "torchrun"}
WITH_KERNELS = ("deepspeed", "colossalai")
OLDEST = {"torch": "2.5.1"}
INSTALL = {
    "deepspeed": "pip install 'zerotrain[deepspeed]'",
    "colossalai": "pip install 'zerotrain[colossalai]' && pip install --no-deps colossalai==0.5.0",
    "torch": "pip install torch",
}


def is_installed(backend: str) -> bool:
    return importlib.util.find_spec(backend) is not None


def adapter_module(backend: str | None) -> str:
    return f"zerotrain.engines.{backend}"


def default_backend(launchers: Sequence[str]) -> Backend:
    """The engine of the launcher in use, and otherwise DeepSpeed. `launchers` are the parent programs."""
    if "colossalai" in launchers:
        return "colossalai"
    return "torch" if {"torchrun", "torch.distributed.run"} & set(launchers) else "deepspeed"


def check(engine: EngineConfig, optimizer: OptimizerConfig) -> None:
    """Refuse what cannot run here."""
    if reason := refusal(engine, optimizer):
        raise InputError(reason)
    if not is_installed(str(engine.backend)):
        raise InputError(
            f"The {engine.backend} engine is not installed. Run: {INSTALL[str(engine.backend)]}\n"
            "Or choose another with --backend."
        )


def refusal(engine: EngineConfig, optimizer: OptimizerConfig) -> str | None:
    """Why this combination cannot run and what to use instead, or None."""
    backend, zero, offload = engine.backend, engine.zero, engine.offload
    where = f"engine.zero={zero} on {backend}"
    # FSDP2 is torch's only wrapper with master weights or offload.
    lowest_sharded = 2 if backend == "torch" else 1
    if engine.half_weights and zero < lowest_sharded:
        return f"engine.half_weights needs fp32 master weights, and {where} keeps none. Use zero={lowest_sharded}."
    if offload != "none" and zero < lowest_sharded:
        return f"{where} cannot offload. Use zero={lowest_sharded} or above."
    if offload == "optimizer" and backend == "torch":
        return f'{where} offloads weights and optimizer together. Use offload="all", or backend="deepspeed".'
    if offload == "all" and backend != "torch" and zero < 3:
        return f'{where} keeps the weights on the device. Use offload="optimizer", or zero=3.'
    if not takes_torch_optimizers(engine) and (optimizer.type == "sgd" or optimizer.amsgrad is True):
        asked = "sgd" if optimizer.type == "sgd" else "AMSGrad"
        return f'{where} needs ColossalAI\'s own Adam, not {asked}. Use backend="deepspeed", or zero=2.'
    return None


def takes_torch_optimizers(engine: EngineConfig) -> bool:
    return (engine.backend, engine.zero) != ("colossalai", 3)


def gathers_weights(engine: EngineConfig) -> bool:
    """Whether the working weights are sharded between passes."""
    return engine.zero >= (2 if engine.backend == "torch" else 3)


def shards_frozen_weights(engine: EngineConfig) -> bool:
    return gathers_weights(engine) and engine.backend != "colossalai"
