"""The private memory of a rank while a pretrained model is loaded and sharded at stage 3.

python -m benchmarks.memory.pretrained HuggingFaceTB/SmolLM2-135M-Instruct

Pages of the weight files are left out, since all ranks share them and the system can drop them.
"""

import argparse
import threading

import psutil

from benchmarks.harness.command import mebibytes, print_row, print_table
from zerotrain import session
from zerotrain.cli import options
from zerotrain.config.read.resolving import check_config, override, parse_overrides
from zerotrain.config.schema import Config
from zerotrain.engine.backends import support

_SAMPLING_SECONDS = 0.001


def private_bytes() -> int:
    memory = psutil.Process().memory_info()
    return int(memory.rss - memory.shared)


def load(config: Config) -> tuple[int, int, int]:
    """The model's bytes in fp32, and the most that any rank held above idle: at its peak, and at the end."""
    import transformers

    from zerotrain.memory.probe import warm_up
    from zerotrain.runtime import console
    from zerotrain.runtime.mesh import ranks
    from zerotrain.training.job.building import build_engine

    console.silence()
    warm_up(config)
    # This imports the model's class, so that its code counts as idle.
    getattr(transformers, transformers.AutoConfig.from_pretrained(config.model["name"]).architectures[0])
    idle = private_bytes()
    highest = 0
    done = threading.Event()

    def watch() -> None:
        nonlocal highest
        while not done.wait(_SAMPLING_SECONDS):
            highest = max(highest, private_bytes())

    threading.Thread(target=watch, daemon=True).start()
    engine = build_engine(config)
    done.set()
    size = 4 * sum(entry.numel for entry in engine.state.entries.values())
    peak, end = ranks.all_max(max(highest, private_bytes()) - idle, private_bytes() - idle)
    return size, peak, end


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="a model on the hub, or a folder")
    parser.add_argument("--backend", type=options.list_of(support.BACKENDS), default=support.BACKENDS)
    parser.add_argument("--nproc", type=options.count, default=4)
    parser.add_argument("--cfg-options", nargs="+", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    values = {"model": {"type": "huggingface", "name": arguments.name}, "train": {"steps": 1}}
    values["data"] = {"train": {"type": "synthetic_tokens"}, "batch_size_per_rank": 1}
    print_table(["Backend", "Model, MiB", "Private peak", "Share", "Afterwards"], [])
    for backend in arguments.backend:
        keys = parse_overrides(arguments.cfg_options) | {"engine.backend": backend, "engine.zero": 3}
        setup = session.Setup(preload=["zerotrain.integrations.huggingface", "peft", support.adapter_module(backend)])
        size, peak, end = session.call_on_new_ranks(load, check_config(override(values, keys)), arguments.nproc, setup)
        print_row([backend, mebibytes(size), mebibytes(peak), f"{peak / size:.2f}", mebibytes(end)])


if __name__ == "__main__":
    main()
