"""Takes split steps of SGD with each head, beside a plain loop over the library's own loss on the joined batch."""

import copy
import functools
import gc
import importlib
import json
import logging
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import parameters_to_vector

from tests import launch
from tests.integrations.transformers_heads import CASES, Samples
from zerotrain.config.read.resolving import check_config
from zerotrain.engine.backends import support
from zerotrain.integrations.huggingface import HuggingFaceModel
from zerotrain.runtime import console
from zerotrain.runtime.mesh import ranks
from zerotrain.session import run_on_new_ranks
from zerotrain.training.run import start

RAND = torch.rand
MODULE = "tests.integrations.joined_batch"


def steadied(model, keeps_norms):
    """Without dropout, and without the batch statistics that micro-batches would take apart."""
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, nn.BatchNorm2d) and not keeps_norms:
                setattr(module, name, nn.GroupNorm(1, child.num_features))
            elif isinstance(child, nn.Dropout) or "DropPath" in type(child).__name__:
                child.p = child.drop_prob = 0.0
        for name, value in vars(module).items():
            if "drop" in name and isinstance(value, float):
                setattr(module, name, 0.0)
    return model


def model(name, with_accelerate=False, **settings):
    if with_accelerate:
        importlib.import_module("accelerate").PartialState(cpu=True)
    built = steadied(HuggingFaceModel(name, **settings), ranks.size() > 1)
    for layer in built.modules():
        if isinstance(layer, transformers.GradientCheckpointingLayer) and settings.get("gradient_checkpointing"):
            first = next(part for part in layer.modules() if isinstance(part, nn.Linear | nn.Conv1d))
            first.register_forward_pre_hook(report_recomputing)
    return built


def report_recomputing(_module, _inputs):
    if torch._C._current_graph_task_id() != -1:
        console.log.info("A layer ran again during backward.")


def same_points_for_every_mask(*shape, **settings):
    if len(shape) != 3:
        return RAND(*shape, **settings)
    return RAND(1, *shape[1:], generator=torch.Generator().manual_seed(0)).repeat(shape[0], 1, 1)


def save(case, folder):
    cls = getattr(transformers, CASES[case].architecture)
    config = cls.config_class(**copy.deepcopy(CASES[case].settings))
    config.update({key: 0.0 for key in config.to_dict() if key.endswith("layerdrop")})
    torch.manual_seed(0)
    cls(config).save_pretrained(folder)


def errors(job, folder):
    """How far the run's first loss and its weights' movement are from a plain loop's, relative to those."""
    case, run = job["case"], folder / job["name"]
    plain = getattr(transformers, CASES[case].architecture).from_pretrained(folder / "models" / case)
    plain = steadied(plain, job["ranks"] > 1).train()
    batch = Samples.collate(Samples(case)) | ({"return_loss": True} if case == "contrastive" else {})
    first, losses = parameters_to_vector(plain.parameters()).detach(), []
    optimizer = torch.optim.SGD(plain.parameters(), lr=job["lr"])
    for _ in range(job["steps"]):
        optimizer.zero_grad()
        losses.append(plain(**batch).loss)
        losses[-1].backward()
        optimizer.step()
    trained, expected = load_file(run / "model.safetensors"), parameters_to_vector(plain.parameters()).detach()
    found = parameters_to_vector(trained[name] for name, _ in plain.named_parameters())
    gradient = float((found - expected).norm() / (expected - first).norm())
    return dict(loss=abs(launch.records(run)[0]["loss"] / losses[0].item() - 1), gradient=gradient)


def config_of(job, folder):
    return dict(
        model=dict(type=f"{MODULE}:model", name=str(folder / "models" / job["case"]), **job["model"]),
        data=dict(train=dict(type=f"{Samples.__module__}:Samples", case=job["case"]), batch_size=4, shuffle=False),
        optimizer=dict(type="sgd", lr=job["lr"], momentum=0.0, weight_decay=0.0),
        engine=job["engine"],
        train=dict(steps=job["steps"], log_every=1, tensorboard=False, accept=["split_loss"] * job["accepts"]),
        work_dir=str(folder / job["name"]),
    )


def train_each(configs, _launched):
    for config in configs:
        # A process keeps one log for all its runs.
        console.log.addHandler(said := logging.FileHandler(f"{config.work_dir}.{ranks.rank()}.log"))
        start.train(config, "unused")
        console.log.removeHandler(said)


def main(folder, jobs):
    torch.rand = same_points_for_every_mask
    for case in {job["case"] for job in jobs}:
        save(case, folder / "models" / case)
    for backend in {job["engine"]["backend"] for job in jobs}:
        importlib.import_module(support.adapter_module(backend))
    # Each run collects garbage, which would walk all that transformers has imported.
    gc.freeze()
    for nproc in {job["ranks"] for job in jobs}:
        configs = [check_config(config_of(job, folder)) for job in jobs if job["ranks"] == nproc]
        if status := run_on_new_ranks(functools.partial(train_each, configs), configs[0], nproc):
            sys.exit(status)
    found = {job["name"]: errors(job, folder) for job in jobs}
    (folder / "errors.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
