"""The oracle: one process, the whole batch, torch's own optimizers, schedulers and clipping."""

import fnmatch
import functools
import itertools
import math
import pkgutil

import torch

from tests.contract import models
from tests.contract.cases import CASES
from zerotrain.runtime.seeds import derive


def make(spec):
    return pkgutil.resolve_name(spec["type"])(**{k: v for k, v in spec.items() if k != "type"})


def collate(dataset, indices):
    return getattr(dataset, "collate", torch.utils.data.default_collate)([dataset[i % len(dataset)] for i in indices])


def total_loss(output):
    if not isinstance(output, dict):
        return output
    return sum(sum(value) if isinstance(value, list) else value for key, value in output.items() if "loss" in key)


def make_optimizer(model, settings):
    settings = dict(settings)
    cls = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[settings.pop("type")]
    rules = settings.pop("groups", [])
    names = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    groups = []
    for parameter, aliases in names.items():
        rule = next((r for r in rules if any(fnmatch.filter(aliases, pattern) for pattern in r["match"])), {})
        decay = rule.get("weight_decay", settings["weight_decay"])
        if parameter.requires_grad:
            groups.append(dict(params=[parameter], lr=settings["lr"] * rule.get("lr_scale", 1), weight_decay=decay))
    return cls(groups, **settings)


def make_scheduler(optimizer, case):
    schedule = case.get("schedule", {"type": "constant"})
    if schedule["type"] == "onecycle":
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, case["optimizer"]["lr"], case["train"]["steps"])
    return torch.optim.lr_scheduler.StepLR(optimizer, schedule.get("step_size", 1), schedule.get("gamma", 1.0))


class PlainSparsity:
    """Follows docs/sparsity.md. Only the seeds of its random choices come from zerotrain."""

    def __init__(self, model, case):
        self.settings, self.seed, self.steps = case.get("sparsity"), case["train"]["seed"], case["train"]["steps"]
        self.weights = {n: p for n, p in model.named_parameters() if self.settings and n in self.settings["match"]}
        self.masks = {name: torch.zeros_like(weight, dtype=torch.bool) for name, weight in self.weights.items()}
        for name, rows, random in self.groups(0):
            mask = self.masks[name][rows].view(-1)
            mask[torch.randperm(len(mask), generator=random)[: round(self.density(name) * len(mask))]] = True
        self.zero(lambda weight: [weight.data])

    def density(self, name):
        if self.settings.get("distribution") == "uniform":
            return self.settings["density"]
        alive = self.settings["density"] * sum(weight.numel() for weight in self.weights.values())
        share = sum(self.weights[name].shape) / sum(sum(weight.shape) for weight in self.weights.values())
        return alive * share / self.weights[name].numel()

    def groups(self, updates):
        for name, weight in self.weights.items():
            random = torch.Generator().manual_seed(derive("sparsity", self.seed, name, updates))
            for start, stop in itertools.pairwise(self.settings.get("group_splits", [[0, len(weight)]])[0]):
                yield name, slice(start, stop), random

    def zero(self, tensors_of):
        for name, weight in self.weights.items():
            for tensor in tensors_of(weight):
                tensor[~self.masks[name]] = 0

    def after_update(self, optimizer, updates):
        if not self.settings or updates % self.settings["every_steps"] or updates >= self.steps:
            return
        rate = 0.005 + (self.settings["prune_rate"] - 0.005) * (1 + math.cos(math.pi * updates / self.steps)) / 2
        for name, rows, random in self.groups(updates):
            mask, weight = self.masks[name][rows].view(-1), self.weights[name].data[rows].view(-1)
            count = math.ceil(rate * int(mask.sum()))
            mask[weight.abs().masked_fill(~mask, torch.inf).topk(count, largest=False).indices] = False
            dead = torch.where(~mask)[0]
            mask[dead[torch.randperm(len(dead), generator=random)[:count]]] = True
        self.zero(lambda w: [w.data, optimizer.state[w]["exp_avg"], optimizer.state[w]["exp_avg_sq"]])


@functools.cache
def plain_run(name):
    case = CASES[name]
    train, dataset = case["train"], make(case["data"]["train"])
    torch.manual_seed(train["seed"])
    model = make(case["model"])
    first = {key: value.clone() for key, value in model.state_dict().items()}
    optimizer, sparsity = make_optimizer(model, case["optimizer"]), PlainSparsity(model, case)
    scheduler = make_scheduler(optimizer, case)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    steps, updates = [], 0
    for step in range(train["steps"]):
        for parameter in trainable:
            parameter.grad = torch.zeros_like(parameter)
        loss = total_loss(model(collate(dataset, range(step * models.BATCH, (step + 1) * models.BATCH))))
        loss.backward()
        sparsity.zero(lambda weight: [weight.grad])
        norm = torch.nn.utils.clip_grad_norm_(trainable, train["clip_norm"] or math.inf)
        applied = bool((loss + norm).isfinite())
        steps.append(dict(loss=loss.item(), norm=norm.item(), lr=optimizer.param_groups[0]["lr"], applied=applied))
        if applied:
            if train.get("clip_value"):
                torch.nn.utils.clip_grad_value_(trainable, train["clip_value"])
            optimizer.step()
            scheduler.step()
            updates += 1
            sparsity.after_update(optimizer, updates)
    result = dict(first=first, weights=model.state_dict(), steps=steps, masks=sparsity.masks)
    if case["data"]["val"]:
        val, metric = make(case["data"]["val"]), make(case["evaluation"]["metric"])
        batch = collate(val, range(len(val)))
        result["scores"] = metric.compute(metric.process(model.eval().predict(batch), batch))
    return result
