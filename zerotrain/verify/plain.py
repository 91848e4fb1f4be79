"""A plain torch loop in one process. It shares the data and the seeds with the trainer, and no step code."""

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
from zerotrain.verify.optimizers import PlainOptimizers
from zerotrain.verify.trace import StepTrace, Tensors


class PlainLoop:
    def __init__(self, config: Config, rank_count: int, masks: Tensors) -> None:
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
        self.optimizers = PlainOptimizers(config.optimizer, self.model)
        # A built optimizer may leave some out.
        optimized = set(self.optimizers.parameters)
        self.parameters = {name: p for name, p in self.model.named_parameters() if p in optimized}
        joined = _BatchNorm if config.engine.sync_bn else nn.SyncBatchNorm
        self.norms = JoinedNorms([module for module in self.model.modules() if isinstance(module, joined)])

    def backward(self, step: int) -> float:
        """Over the micro-batches of all ranks. Return the loss."""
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
        return total

    def gradients(self) -> Tensors:
        """Of the parameters that were used."""
        return {name: p.grad for name, p in self.parameters.items() if p.grad is not None}

    def norm(self) -> float:
        return sum(float(self._masked(*pair).double().square().sum()) for pair in self.gradients().items()) ** 0.5

    def update(self, engine: StepTrace) -> None:
        """This loop decides which parameters have a gradient. The engine's trace gives only the values."""
        train, parameters = self.config.train, list(self.parameters.values())
        for name, parameter in self.parameters.items():
            if parameter.grad is not None and name in engine.gradients:
                parameter.grad = self._masked(name, engine.gradients[name].to(parameter, copy=True))
            elif parameter.grad is None and parameter.requires_grad and self.config.optimizer.idle == "zero":
                parameter.grad = torch.zeros_like(parameter)
        if train.clip_norm:
            # By the engine's norm: Muon computes in bf16, which would blow up the last digit of another.
            factor = min(1.0, train.clip_norm / (engine.grad_norm + 1e-6))
            for gradient in self.gradients().values():
                gradient.mul_(factor)
        if train.clip_value and self.gradients():
            nn.utils.clip_grad_value_(parameters, train.clip_value)
        self.optimizers.step(engine.rates, engine.momentum)

    def _masked(self, name: str, gradient: torch.Tensor) -> torch.Tensor:
        return gradient * self.masks[name].to(gradient.device) if name in self.masks else gradient

    def _weight(self, micro_batch: MicroBatch) -> float:
        counter = getattr(self.model, "loss_weight", None)
        return float(counter(micro_batch.batch) if counter else len(micro_batch.samples))

    def _loss(self, micro_batch: MicroBatch, place: tuple[int, int, int]) -> Any:
        seeds.seed_forward(self.config.train.seed, *place)
        output = self.model(to_device(micro_batch.batch, devices.current()))
        entries = [v for key, v in output.items() if "loss" in key] if isinstance(output, Mapping) else [output]
        terms = [term for entry in entries for term in (entry if isinstance(entry, list | tuple) else [entry])]
        return sum(torch.as_tensor(term).float().mean() for term in terms)
