"""The model's optimizer as a whole: it gives each parameter a rule, and sets the rates."""

from collections.abc import Mapping, Sequence
from typing import Any

from zerotrain.config.schema.optimizer import OptimizerConfig
from zerotrain.engine.backends.contract import Kernel, Piece
from zerotrain.engine.optim.built import adopt_groups
from zerotrain.engine.optim.eight_bit.rule import EightBitAdam, coded_sizes
from zerotrain.engine.optim.elementwise import ElementwiseRule
from zerotrain.engine.optim.groups import Group, make_groups
from zerotrain.engine.optim.probe import OptimizerProbe, probe_optimizer, settings_of
from zerotrain.engine.optim.rule import OptimizerState, Rule, Update
from zerotrain.engine.optim.sizes import state_sizes
from zerotrain.engine.optim.whole_tensors import WholeTensorRule
from zerotrain.engine.sharding.placement import Placement
from zerotrain.errors import InputError


class Rules:
    def __init__(self, config: OptimizerConfig, placement: Placement, every_name: dict[str, str]) -> None:
        self.config = config
        self.idle: str = config.idle or "skip"
        self.groups: list[Group] = []
        # The parameters that are in some group, and the rules of those that may train now.
        self.covered: set[str] = set()
        self.of: dict[str, Rule] = {}
        self._placement = placement
        self._whole_tensors = WholeTensorRule(placement)
        self._elementwise: dict[Group, ElementwiseRule | EightBitAdam] = {}
        self._probes: dict[tuple[Group, int], OptimizerProbe] = {}
        if config.built is None:
            self._add(make_groups(config, placement.originals, every_name))
        self.follow_built()
        # The rate that a number given to `set_rates` stands for. The config's own comes last.
        rates = [group.base_rate for group in self.groups]
        self.lr = next(filter(None, [rates[0 if config.built else -1], *rates]), 0.0)

    def follow_built(self) -> None:
        """Take the groups that the user's own optimizer has gained."""
        built = self.config.built
        if built and len(built.param_groups) > len(self.groups):
            self._add(adopt_groups(built, self._placement.parameters)[len(self.groups) :])

    def assign(self) -> None:
        """Give a rule to each parameter that the engine now makes gradients for."""
        self.of = {}
        whole = dict[str, Group]()
        probes = dict[str, OptimizerProbe]()
        for group in self.groups:
            for name in group.names:
                if name not in self._placement.trainable:
                    continue
                probe = self.probe(group, name)
                if self._placement.storage.state_file and not probe.can_move_state:
                    self._placement.notes.add(
                        f"{group.cls.__name__} keeps views of its state, which so stays in memory."
                    )
                if not group.elementwise:
                    whole[name] = group
                    probes[name] = probe
                elif group not in self._elementwise:
                    self._elementwise[group] = self._rule(group, probe)
                self.of[name] = self._elementwise.get(group, self._whole_tensors)
        self._whole_tensors.take(whole, probes)

    def probe(self, group: Group, name: str) -> OptimizerProbe:
        shape = self._placement.shapes[name]
        axes = 1 if group.elementwise else len(shape)
        key = group, axes
        if key not in self._probes:
            self._probes[key] = probe_optimizer(group, name, shape, self._placement.storage.masters)
        return self._probes[key]

    def set_rates(self, lr: float | Sequence[float] | None, momentum: float | None) -> None:
        if isinstance(lr, Sequence) and len(lr) != len(self.groups):
            raise InputError(f"step got {len(lr)} rates, and the optimizer has {len(self.groups)} groups.")
        for i, group in enumerate(self.groups):
            if lr is not None and group.settings.get("lr") is not None:
                group.settings["lr"] = lr[i] if isinstance(lr, Sequence) else lr * group.share_of(self.lr)
            if momentum is not None and group.names:
                group.set_momentum(momentum)

    def settings(self) -> list[dict[str, Any]]:
        """Those of each group, as they are now."""
        return [group.current() for group in self.groups]

    def update(self, used: set[str], update: Update) -> None:
        names: dict[Rule, list[str]] = {}
        for name, rule in self.of.items():
            if name in used:
                names.setdefault(rule, []).append(name)
        for rule in names:
            rule.update(names[rule], update)

    def all(self, elementwise_only: bool = False) -> list[Rule]:
        rules: list[Rule] = list(self._elementwise.values())
        if not elementwise_only:
            rules.append(self._whole_tensors)
        return rules

    def states(self, pieces: Mapping[str, Piece], elementwise_only: bool = False) -> dict[str, OptimizerState]:
        return {name: state for rule in self.all(elementwise_only) for name, state in rule.states(pieces).items()}

    def saved_bytes(self) -> int:
        """Over all ranks, once every parameter that may train has done so."""
        pairs = ((group, name) for group in self.groups for name in group.names if name in self.of)
        return sum(sum(state_sizes(self.probe(group, name), self._placement.shapes[name])) for group, name in pairs)

    def own_sizes(self, pieces: Mapping[str, Piece]) -> list[int]:
        """The bytes of each tensor that this rank will keep, once every parameter that may train has done so."""
        sizes = []
        for group in self.groups:
            for name in self.of.keys() & group.names:
                length = len(pieces[name].weight)
                if group.state_bits == 8:
                    sizes += coded_sizes(length)
                elif group.elementwise:
                    sizes += state_sizes(self.probe(group, name), (length,))
                elif self._whole_tensors.owns(name):
                    sizes += state_sizes(self.probe(group, name), self._placement.shapes[name])
        return sizes

    def describe(self) -> dict[str, Any]:
        groups = []
        for group in self.groups:
            if self.of.keys().isdisjoint(group.names):
                continue
            cls = type(self._elementwise[group].optimizer) if group.elementwise else group.cls
            groups.append(
                {
                    "optimizer": f"{cls.__module__}.{cls.__qualname__}",
                    "works_on": "pieces" if group.elementwise else "whole tensors",
                    "lr": group.rate,
                    "tensors": sum(name in self.of for name in group.names),
                }
            )
        classes = dict.fromkeys(str(group["optimizer"]) for group in groups)
        return {"optimizer": " and ".join(classes), "optimizer_groups": groups, "idle": self.idle}

    def _add(self, groups: list[Group]) -> None:
        for group in groups:
            if self.config.built is None:
                group.settings = settings_of(group)
            group.begin()
            group.names = [name for name in group.names if name in self._placement.originals]
            self.covered |= set(group.names)
        self.groups += groups

    def _rule(self, group: Group, probe: OptimizerProbe) -> ElementwiseRule | EightBitAdam:
        if group.state_bits == 8:
            return EightBitAdam(group, self._placement)
        return ElementwiseRule(group, probe.state, self._kernel(group), self._placement)

    def _kernel(self, group: Group) -> Kernel | None:
        kernel = None if group.decoupled is None else self._placement.adapter.adam_kernel()
        if kernel and kernel.problem:
            note = f"{kernel.cls.__name__} is not available, as {kernel.problem}. Training uses torch's fused Adam."
            self._placement.notes.add(note)
            return None
        return kernel
