"""Lists the choices that a config leaves open, and picks the fastest that fits."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, get_args, get_type_hints

from zerotrain.config.schema import Config, EngineConfig, OptimizerConfig
from zerotrain.engine.backends import support
from zerotrain.errors import InputError
from zerotrain.memory.estimate import Estimate, Estimator
from zerotrain.memory.probe import Layout, Probe, probe
from zerotrain.utils.sizes import format_size, parse_size

KEYS = ("zero", "offload", "recompute", "accumulate")
# A choice fits if its estimate times this does.
MARGIN = 1.07
# Sharding that lowers the peak by less than this share is said not to help.
_HELPS = 0.1
# What it takes to move a byte to another rank and to the host, against writing it. They only serve to rank choices.
_NETWORK_COST = 10
_OFFLOAD_COST = 100


@dataclass(frozen=True)
class Choice:
    """`cost` ranks step times. `change` says how the result would differ, and `refusal` why this cannot be picked."""

    engine: EngineConfig
    micro_batch: int
    memory: Estimate
    cost: float
    change: str | None
    refusal: str | None

    @property
    def settings(self) -> dict[str, Any]:
        return {key: getattr(self.engine, key) for key in KEYS}

    def describe(self) -> str:
        return ", ".join(f"{key}={value!r}" for key, value in self.settings.items())


@dataclass(frozen=True)
class Plan:
    """`choices` are in order of preference, and `given` are the keys that the user has set."""

    choices: list[Choice]
    budget: int | None
    ranks: int
    on_gpu: bool
    given: list[str]
    probe: Probe
    # Whether 8-bit moments would lower the least peak by much. They are lossy, so they are never picked.
    eight_bits_would_help: bool = False

    @property
    def allowed(self) -> list[Choice]:
        return [choice for choice in self.choices if choice.refusal is None]

    def fits(self, choice: Choice) -> bool:
        # With nothing left to pick this may be a planned run's config.json, which has had its margin already.
        margin = MARGIN if len(self.given) < len(KEYS) else 1.0
        return self.budget is None or choice.memory.peak * margin <= self.budget

    @property
    def recommended(self) -> Choice | None:
        return next(filter(self.fits, self.allowed), None)

    @property
    def leanest(self) -> Choice:
        return min(self.allowed, key=lambda choice: choice.memory.peak)

    @property
    def least_budget(self) -> int:
        """In whole MiB, with room for the small differences between two starts."""
        return math.ceil(self.leanest.memory.peak * MARGIN / 2**20 + 8) * 2**20

    def shortfall(self) -> str:
        text = (
            f"Nothing fits {format_size(self.budget or 0)} per rank. The least budget that would is "
            f"{self.least_budget // 2**20}MiB, with {self.leanest.describe()}."
        )
        if self.given:
            keys = ", ".join(f"engine.{key}" for key in self.given)
            text += f" What you have set stays as it is: {keys}."
        if self.eight_bits_would_help:
            text += " optimizer.state_bits=8 would save more, and changes the result."
        return text

    def sharding_note(self) -> str | None:
        """Why ZeRO will not help, if it will not."""
        if self.ranks == 1:
            return "ZeRO will not help: one rank has nobody to share its model state with."
        plain = min(self.choices, key=lambda choice: (choice.engine.zero, choice.engine.accumulate, choice.cost))
        alike = [c for c in self.choices if dataclasses.replace(c.engine, zero=0) == plain.engine]
        if min(choice.memory.peak for choice in alike) < (1 - _HELPS) * plain.memory.peak:
            return None
        state = plain.memory.state.total
        activations = plain.memory.activations
        advice = " Recomputation and smaller micro-batches do." if activations > state else ""
        return (
            f"ZeRO will not help: it shards {format_size(state)} of model state, in a peak of "
            f"{format_size(plain.memory.peak)} with {format_size(activations)} of activations.{advice}"
        )


def given_keys(config: Config) -> list[str]:
    """Those of the planner's keys that the user has set."""
    return [key for key in KEYS if f"engine.{key}" in config.given]


def make_plan(config: Config, given: Collection[str], ranks: int, on_gpu: bool) -> Plan:
    """Plan for `ranks` ranks, on GPUs or not, whatever this machine has. The config must name its backend."""
    engine = config.engine
    samples = config.data.global_batch(ranks) // ranks
    if engine.accumulate > samples:
        raise InputError(f"engine.accumulate={engine.accumulate} is more than the {samples} samples of each rank.")
    micro_batch = -(-samples // engine.accumulate)
    found = probe(config, micro_batch, choose_recompute="recompute" not in given, ranks=ranks, on_gpu=on_gpu)
    choices = _list_choices(engine, given, found, Estimator(config, found, ranks, on_gpu), samples, ranks, on_gpu)
    # If the result must change, the largest micro-batch changes it least.
    choices.sort(key=lambda choice: (choice.engine.accumulate if choice.change else 0, choice.cost))
    budget = None if engine.memory is None else parse_size(engine.memory, "engine.memory")
    plan = Plan(choices, budget, ranks, on_gpu, list(given), found)
    if not plan.allowed:
        raise InputError(support.refusal(engine))
    return dataclasses.replace(plan, eight_bits_would_help=_eight_bits_would_help(config.optimizer, plan.leanest))


def _list_choices(
    engine: EngineConfig,
    given: Collection[str],
    found: Probe,
    estimator: Estimator,
    samples: int,
    ranks: int,
    on_gpu: bool,
) -> list[Choice]:
    """Every stage, with every value of the other keys that are left open. Each rank has `samples` in a step."""
    offloads: Sequence[Any]
    if "offload" in given:
        offloads = [engine.offload]
    elif on_gpu:
        offloads = get_args(get_type_hints(EngineConfig)["offload"])
    else:
        # On a CPU the host is the device, so offload only adds copies.
        offloads = ["none"]
    if "accumulate" in given:
        splits = [engine.accumulate]
    else:
        splits = sorted({-(-samples // size) for size in range(1, samples + 1)})
    choices = []
    for zero, offload, layout, accumulate in itertools.product(support.STAGES, offloads, found.layouts, splits):
        option = dataclasses.replace(
            engine, zero=zero, offload=offload, recompute=layout.recompute.patterns, accumulate=accumulate
        )
        refusal = support.refusal(option)
        if refusal and offload != "none" and "offload" not in given:
            continue
        if "zero" in given and zero != engine.zero:
            refusal = refusal or f"engine.zero is set to {engine.zero}."
        micro_batch = -(-samples // accumulate)
        memory = estimator.estimate(option, layout, micro_batch)
        cost = _cost(option, layout, found, samples, ranks)
        choices.append(Choice(option, micro_batch, memory, cost, _change(option, found, given), refusal))
    return choices


def _eight_bits_would_help(optimizer: OptimizerConfig, leanest: Choice) -> bool:
    is_plain_adam = optimizer.type in ("adam", "adamw") and optimizer.state_bits == 32 and not optimizer.amsgrad
    on_device = leanest.memory.state.optimizer if leanest.engine.offload == "none" else 0
    return is_plain_adam and on_device > _HELPS * leanest.memory.peak


def _cost(engine: EngineConfig, layout: Layout, found: Probe, samples: int, ranks: int) -> float:
    """A rough step time, in bytes written: the passes, and what moves between ranks and to the host."""
    weights = found.parameters.trainable * (2 if engine.half_weights else 4)
    forward = found.trace.work / found.trace.samples * samples + weights * engine.accumulate
    # Gradients are reduced once, or per micro-batch if sharded. Weights are gathered once, or in every pass.
    reductions = engine.accumulate if engine.zero >= 2 else 1
    gathers = (engine.zero - 1) * engine.accumulate if support.gathers_weights(engine) else 1
    # In practice an all-reduce beats the two halves that it consists of.
    transfers = (reductions + gathers + 0.5 * engine.zero) * (ranks - 1) / ranks
    to_host = {"none": 0, "optimizer": 1 + reductions, "all": 1 + reductions + gathers}[engine.offload] / ranks
    return forward * (3 + layout.recompute.extra_work) + weights * (_NETWORK_COST * transfers + _OFFLOAD_COST * to_host)


def _change(engine: EngineConfig, found: Probe, given: Collection[str]) -> str | None:
    if engine.accumulate > 1 and "accumulate" not in given:
        if found.has_batch_norm:
            return f"Each rank's batch is split in {engine.accumulate}, so BatchNorm sees fewer samples at a time."
        if found.trace.is_random:
            return f"Each rank's batch is split in {engine.accumulate}, which draws other dropout masks."
    return None
