"""The validation loss of a small GPT on real text, with 8-bit and with 32-bit moments, over several seeds.

python -m benchmarks.memory.eight_bits TEXT_FILE_OR_FOLDER
"""

import argparse
import logging
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from benchmarks.harness.command import print_row, print_table
from benchmarks.harness.worker import Worker
from zerotrain.config.read.files import find_config, read_config
from zerotrain.config.read.resolving import override

BITS = (32, 8)


def validation_loss(text: Path, steps: int, bits: int, seed: int) -> float:
    import torch

    import zerotrain

    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    keys = {"data.train.root": str(text), "data.val.root": str(text), "optimizer.state_bits": bits}
    keys |= {"train.steps": steps, "train.seed": seed, "engine.backend": "torch", "engine.zero": 0}
    with tempfile.TemporaryDirectory() as folder:
        config = override(read_config(find_config("gpt/text")), keys | {"evaluation.every_steps": None})
        return zerotrain.train(config, work_dir=folder).scores["loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=lambda text: Path(text).resolve())
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()

    def losses_with(bits: int) -> list[float]:
        with closing(Worker()) as worker:
            seeds = range(arguments.seeds)
            return [worker.call(validation_loss, arguments.text, arguments.steps, bits, seed) for seed in seeds]

    print_table(["Bits", *(f"Seed {seed}" for seed in range(arguments.seeds)), "Mean"], [])
    with ThreadPoolExecutor() as pool:
        for bits, losses in zip(BITS, pool.map(losses_with, BITS), strict=True):
            print_row([bits, *(f"{loss:.4f}" for loss in (*losses, statistics.mean(losses)))])


if __name__ == "__main__":
    main()
