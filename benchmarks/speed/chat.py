"""Tokens a second and peak memory of a LoRA fine-tune on conversations, beside TRL's SFTTrainer on the same job.

python -m benchmarks.speed.chat

Each side runs in a fresh process, and they take turns. Both get the same batches in the same order, with the same
labels, first adapters and optimizer, so their losses agree. Tokens are counted without the padding. The peak is that
of the whole process, from its start to the last step. TRL comes from `make setup-zoo`.
"""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from benchmarks.harness.command import make_config, mebibytes, paired_ratio, print_table
from benchmarks.harness.launcher import DEFAULT, ZEROTRAIN, Launcher
from benchmarks.harness.peers import trl_library
from zerotrain.bench.measure import with_steps
from zerotrain.cli import options
from zerotrain.config.read.resolving import parse_overrides
from zerotrain.config.schema import Config
from zerotrain.engine.backends import support
from zerotrain.runtime import devices
from zerotrain.runtime.allocator import host_memory
from zerotrain.training.job.building import build_dataset
from zerotrain.training.job.job import Job

_WARMUP = 1
_SAME_JOB = {"data.shuffle": False, "schedule.type": "constant", "schedule.warmup_ratio": None}
_LOSS_TOLERANCE = {"fp32": 1e-3, "bf16": 0.1, "fp16": 0.1}


class Steps(NamedTuple):
    """`seconds` and `tokens` leave out the first step, which warms up."""

    seconds: list[float]
    tokens: int
    last_loss: float
    peak_bytes: int


def with_zerotrain(config: Config) -> Steps:
    job = Job(config)
    ends = []
    with contextlib.closing(job.engine), job.batches() as batches:
        for _ in range(config.train.steps or 0):
            loss = float(job.step(next(batches)).result.loss)
            ends.append(time.perf_counter())
    return _steps(ends, _samples(config), config, loss)


def with_trl(config: Config) -> Steps:
    import datasets
    import peft
    import transformers

    trl = trl_library.import_trl()
    ends = []

    class Clock(transformers.TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, Any], **_more: Any) -> None:
            if "loss" in logs:
                ends.append(time.perf_counter())

    # SmolLM2's template does not mark the answers, so TRL is given the tokens with their labels.
    samples = _samples(config)
    rows = [{key: sample[key].tolist() for key in ("input_ids", "labels")} for sample in samples]
    name = config.model["name"]
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=config.model.get("dtype", "float32"))
    torch.manual_seed(config.train.seed)
    model = peft.get_peft_model(base, peft.LoraConfig(**config.model["lora"]))
    with tempfile.TemporaryDirectory() as folder:
        trainer = trl.SFTTrainer(
            model,
            args=trl.SFTConfig(folder, **_trl_settings(config)),
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=transformers.AutoTokenizer.from_pretrained(name),
            callbacks=[Clock()],
        )
        trainer.train()
    losses = [record["loss"] for record in trainer.state.log_history if "loss" in record]
    return _steps(ends, samples, config, losses[-1])


def _trl_settings(config: Config) -> dict[str, Any]:
    return {
        "max_steps": config.train.steps,
        "per_device_train_batch_size": config.data.global_batch(1),
        "train_sampling_strategy": "sequential",
        "max_length": None,
        "learning_rate": config.optimizer.lr,
        "lr_scheduler_type": "constant",
        "weight_decay": config.optimizer.weight_decay,
        "max_grad_norm": config.train.clip_norm or 0.0,
        # TRL's defaults are bf16 and recomputing. Both sides do what the config says.
        "bf16": config.engine.precision == "bf16",
        "fp16": config.engine.precision == "fp16",
        "gradient_checkpointing": bool(config.engine.recompute),
        "use_cpu": not devices.on_gpu(),
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


def _samples(config: Config) -> list[dict[str, torch.Tensor]]:
    """Those of all steps, in their order."""
    dataset = build_dataset(config, "train")
    count = (config.train.steps or 0) * config.data.global_batch(1)
    return [dataset[index % len(dataset)] for index in range(count)]


def _steps(ends: Sequence[float], samples: Sequence[Any], config: Config, loss: float) -> Steps:
    seconds = [end - start for start, end in itertools.pairwise(ends[_WARMUP - 1 :])]
    tokens = sum(len(sample["input_ids"]) for sample in samples[_WARMUP * config.data.global_batch(1) :])
    peak = torch.cuda.max_memory_allocated() if devices.on_gpu() else host_memory.peak_resident_bytes()
    return Steps(seconds, tokens, loss, peak)


def _row(name: str, runs: Sequence[Steps]) -> list[str]:
    speed = statistics.median(run.tokens / sum(run.seconds) for run in runs)
    return [name, f"{speed:,.0f}", mebibytes(max(run.peak_bytes for run in runs)), f"{runs[-1].last_loss:.5f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--config", default="huggingface/chat", help="a config with LoRA and huggingface_chat")
    parser.add_argument("--cfg-options", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--backend", choices=support.BACKENDS, default="torch")
    parser.add_argument("--zero", type=int, choices=support.STAGES, default=2)
    parser.add_argument("--steps", type=options.count, default=8, help="timed steps in a run")
    parser.add_argument("--rounds", type=options.count, default=2, help="runs of each side")
    arguments = parser.parse_args()
    if trl_library.absence():
        parser.error(str(trl_library.absence()))
    overrides = parse_overrides(arguments.cfg_options) | _SAME_JOB
    config = make_config(arguments.config, overrides, arguments.backend, arguments.zero)
    config = with_steps(config, _WARMUP + arguments.steps)
    if not config.model.get("lora") or config.data.train.get("packing"):
        parser.error("The config must have model.lora, and no packing.")
    # The plain side needs no engine, and imports the lightest.
    plain = dataclasses.replace(config, engine=dataclasses.replace(config.engine, backend="torch"))
    ours = []
    theirs = []
    with Launcher() as launcher:
        run = functools.partial(launcher.run, nproc=1)
        for _ in range(arguments.rounds):
            ours.append(run(ZEROTRAIN, with_zerotrain, config))
            theirs.append(run(DEFAULT, with_trl, plain))
    rows = [_row("zerotrain", ours), _row("TRL's SFTTrainer", theirs)]
    print_table(["Trainer", "Tokens a second", "Peak, MiB", "Last loss"], rows)
    times = [[seconds for each in runs for seconds in each.seconds] for runs in (ours, theirs)]
    if len(times[0]) > 1:
        print(f"\nzerotrain's step time over TRL's: {paired_ratio(*times)}")
    if abs(ours[-1].last_loss / theirs[-1].last_loss - 1) > _LOSS_TOLERANCE[config.engine.precision]:
        raise SystemExit("The losses differ, so the two sides did not do the same job.")


if __name__ == "__main__":
    main()
