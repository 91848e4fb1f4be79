"""The peak of a whole run with its state in files, beside the same run in memory.

python -m benchmarks.memory.on_disk --offload-path FOLDER

A run builds the model, takes two steps, evaluates, saves and exports. New ranks then resume it, and do all that again.
The peak is the highest of any rank in either, above that of the same two runs with a tiny model.
"""

import dataclasses
import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness.command import configs_of, mebibytes, parser_for, print_row, print_table
from benchmarks.harness.launcher import ZEROTRAIN, Launcher
from benchmarks.harness.measurements import cost_of, count_parameters, with_tiny_model
from zerotrain.bench.measure import with_steps
from zerotrain.checkpoint.store import WEIGHTS
from zerotrain.checkpoint.tensor_file import file_checksum
from zerotrain.config.read.resolving import with_engine
from zerotrain.config.schema import Config
from zerotrain.memory.formula import model_state_bytes
from zerotrain.training.run.start import train


def run_and_resume(launcher: Launcher, config: Config, nproc: int, parent: Path) -> tuple[int, str]:
    """The peak, and the checksum of the exported weights."""
    work = functools.partial(cost_of, functools.partial(train, name="benchmark", resume=True))
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        config = dataclasses.replace(config, work_dir=folder)
        costs = [launcher.run(ZEROTRAIN, work, with_steps(config, steps), nproc) for steps in (2, 4)]
        return max(cost.peak_bytes for cost in costs), file_checksum(Path(folder, WEIGHTS))


def main(argv: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__, "gpt/400m", (3,), nproc=2)
    parser.add_argument("--offload-path", type=Path, required=True, help="it also gets the runs' checkpoints")
    parser.add_argument("--files-only", action="store_true", help="for a memory limit that the other side would break")
    arguments = parser.parse_args(argv)
    folder = arguments.offload_path
    folder.mkdir(parents=True, exist_ok=True)
    print_table(["Backend", "State", "Peak, MiB", "Over 16P/N", "Checksum of the weights"], [])
    with Launcher() as launcher:
        for config in configs_of(arguments):
            formula = model_state_bytes(count_parameters(config), arguments.nproc, config.engine, config.optimizer)
            sides = {"in files": with_engine(config, offload="all", offload_path=str(folder))}
            if not arguments.files_only:
                sides["in memory"] = config
            for name, side in sides.items():
                idle, _ = run_and_resume(launcher, with_tiny_model(side), arguments.nproc, folder)
                peak, checksum = run_and_resume(launcher, side, arguments.nproc, folder)
                share = f"{(peak - idle) / formula.total:.3f}"
                print_row([config.engine.backend, name, mebibytes(peak - idle), share, checksum[:12]])


if __name__ == "__main__":
    main()
