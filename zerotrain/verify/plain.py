"""A plain torch loop in one process. It shares the data and the seeds with the trainer, and no step code."""

import fnmatch
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from zerotrain.config.schema import Config
from zerotrain.data.batches import to_device
from zerotrain.data.fetcher import MicroBatch
from zerotrain.data.stream import SampleStream
from zerotrain.runtime import devices, seeds
from zerotrain.training.job import build_dataset, build_seeded, training_fetcher
from zerotrain.verify.joined_norms import JoinedNorms
from zerotrain.verify.trace import Tensors


class PlainLoop:
    def __init__(self, config: Config, rank_count: int, amsgrad: bool, masks: Tensors) -> None:
        self.config, self.masks = config, masks
        dataset, batch_size = build_dataset(config, "train"), config.data.global_batch(rank_count)
        self.stream = SampleStream(
            len(dataset), batch_size, config.train.seed, config.data.shuffle, rank_count, config.engine.accumulate
        )
        self.fetcher = training_fetcher(config, dataset, (config.train.steps or 0) * batch_size)
        with devices.as_default(config.engine.build_on_device):
            self.model = build_seeded(config, config.model, "model").train().to(devices.current())
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            # A float8 or float4 table stays as it is under the engines, and torch cannot widen the latter.
            if tensor.is_floating_point() and tensor.itemsize > 1:
                tensor.data = tensor.data.float()
        devices.set_arithmetic(config.engine.tf32, config.engine.cudnn_benchmark)
        self.parameters = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self.optimizer = self._optimizer(amsgrad)
        joined = _BatchNorm if config.engine.sync_bn else nn.SyncBatchNorm
        self.norms = JoinedNorms([module for module in self.model.modules() if isinstance(module, joined)])

    def loss_and_gradients(self, step: int) -> tuple[float, dict[str, torch.Tensor | None]]:
        """Over the micro-batches of all ranks. A parameter that was not used has None."""
        position = step * self.stream.batch_size
        by_rank = [self.stream.micro_batches(position, rank) for rank in range(self.stream.ranks)]
        rounds = [[self.fetcher.fetch(draws) for draws in together] for together in zip(*by_rank, strict=True)]
        if hasattr(self.model, "set_epoch"):
            self.model.set_epoch(position // self.stream.length)
        total_weight = sum(self._weight(micro_batch) for together in rounds for micro_batch in together)
        self.model.zero_grad()
        total = 0.0
        for i, together in enumerate(rounds):
            passes = [functools.partial(self._loss, one, (step, rank, i)) for rank, one in enumerate(together)]
            weighted = zip(self.norms.run(passes), map(self._weight, together), strict=True)
            loss = sum((part * (weight / total_weight) for part, weight in weighted if weight), torch.zeros(()))
            if loss.requires_grad:
                loss.backward()
            total += loss.item()
        return total, {name: parameter.grad for name, parameter in self.parameters.items()}

    def set_gradients(self, gradients: Mapping[str, torch.Tensor | None]) -> float:
        """Mask and clip these, and return their norm before clipping."""
        for name, parameter in self.parameters.items():
            gradient = gradients[name]
            parameter.grad = torch.zeros_like(parameter) if gradient is None else gradient.to(parameter, copy=True)
            if name in self.masks:
                parameter.grad *= self.masks[name].to(parameter.device)
        train, parameters = self.config.train, list(self.parameters.values())
        norm = sum(float(p.grad.double().square().sum()) for p in parameters if p.grad is not None) ** 0.5
        if train.clip_norm:
            nn.utils.clip_grad_norm_(parameters, train.clip_norm)
        if train.clip_value:
            nn.utils.clip_grad_value_(parameters, train.clip_value)
        return norm

    def update(self, lr: float, momentum: float | None) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["scale"]
            if momentum is not None and "betas" in group:
                group["betas"] = momentum, group["betas"][1]
            elif momentum is not None:
                group["momentum"] = momentum
        self.optimizer.step()

    def _weight(self, micro_batch: MicroBatch) -> float:
        counter = getattr(self.model, "loss_weight", None)
        return float(counter(micro_batch.batch) if counter else len(micro_batch.samples))

    def _loss(self, micro_batch: MicroBatch, place: tuple[int, int, int]) -> Any:
        seeds.seed_forward(self.config.train.seed, *place)
        output = self.model(to_device(micro_batch.batch, devices.current()))
        entries = [v for key, v in output.items() if "loss" in key] if isinstance(output, Mapping) else [output]
        terms = [term for entry in entries for term in (entry if isinstance(entry, list | tuple) else [entry])]
        return sum(torch.as_tensor(term).float().mean() for term in terms)

    def _optimizer(self, amsgrad: bool) -> torch.optim.Optimizer:
        config = self.config.optimizer
        names: dict[torch.Tensor, list[str]] = {}
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            names.setdefault(parameter, []).append(name)
        groups = []
        for parameter in self.parameters.values():
            rules = (g for g in config.groups if any(fnmatch.filter(names[parameter], pattern) for pattern in g.match))
            rule = next(rules, None)
            decay = config.decay if rule is None or rule.weight_decay is None else rule.weight_decay
            groups.append({"params": [parameter], "scale": rule.lr_scale if rule else 1.0, "weight_decay": decay})
        if config.type == "sgd":
            return torch.optim.SGD(groups, config.lr, config.momentum, nesterov=config.nesterov)
        cls = torch.optim.AdamW if config.type == "adamw" else torch.optim.Adam
        return cls(groups, config.lr, config.betas, config.eps, amsgrad=amsgrad)
