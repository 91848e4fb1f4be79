"""Finds the sets of modules that are worth recomputing."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from zerotrain.engine.transforms.recompute import callable_modules
from zerotrain.memory.timeline import Timeline, Trace

_FAMILIES = 16
_ROUNDS = 4
# Each set must keep less than this share of what the next cheaper one keeps.
_WORTHWHILE = 0.9


@dataclass(frozen=True)
class Recomputation:
    """`extra_work` is the share of the forward pass that runs twice."""

    patterns: list[str]
    modules: list[str]
    extra_work: float


def resolve(model: nn.Module, trace: Trace, patterns: Sequence[str]) -> Recomputation:
    modules = callable_modules(model, patterns, "engine.recompute")
    chosen = set(modules)
    work = sum(call.work for call in trace.calls if call.name in chosen)
    return Recomputation(list(patterns), modules, work / max(trace.work, 1))


def ladder(model: nn.Module, trace: Trace, samples: int) -> list[Recomputation]:
    """From no recomputation up to the set that keeps least, each dearer and leaner than the one before."""
    unsafe = {call.name for call in trace.calls if not trace.can_replay(call)}
    tried: dict[tuple[str, ...], tuple[float, Recomputation]] = {}

    def peak(patterns: Sequence[str]) -> float:
        if (key := tuple(patterns)) not in tried:
            option = resolve(model, trace, patterns)
            live = Timeline(trace, set(option.modules)).live_bytes(samples).max()
            tried[key] = (live if unsafe.isdisjoint(option.modules) else float("inf"), option)
        return tried[key][0]

    families = _families(trace)
    best = list[str]()
    for _ in range(_ROUNDS):
        wider = min(([*best, family] for family in families if family not in best), key=peak, default=best)
        if peak(wider) >= peak(best):
            break
        best = wider
    # The modules that run first keep their activations longest.
    chosen = set(tried[tuple(best)][1].modules) if best else set()
    in_order = list(dict.fromkeys(call.name for call in trace.calls if call.name in chosen))
    for quarters in range(4):
        peak(in_order[: len(in_order) * quarters // 4])
    return _frontier(list(tried.values()))


def _families(trace: Trace) -> list[str]:
    """Patterns such as "blocks.*.attention", for the modules that save most."""
    saved: dict[str, int] = defaultdict(int)
    for call in trace.calls:
        inner = {save.block for save in trace.saves_in(call)}.difference(call.inputs)
        size = sum(trace.blocks[i].size for i in inner if i is not None)
        if call.name and size:
            # The last number may stand for layers of different kinds, so it is also tried as it is.
            parent, dot, own = call.name.rpartition(".")
            for pattern in {_starred(call.name), _starred(parent) + dot + own}:
                saved[pattern] += size
    return sorted(saved, key=lambda pattern: (-saved[pattern], pattern))[:_FAMILIES]


def _starred(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def _frontier(tried: list[tuple[float, Recomputation]]) -> list[Recomputation]:
    tried.sort(key=lambda pair: (pair[1].extra_work, len(pair[1].patterns), pair[0]))
    least = min(live for live, _ in tried)
    steps = [tried[0]]
    for live, option in tried:
        if live < steps[-1][0] * _WORTHWHILE or live == least < steps[-1][0]:
            steps.append((live, option))
    return [option for _, option in steps]
