"""The names of the files that are written for a data set's samples."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from zerotrain.outputs import file_name

# Patterns, names, or names with the input that each is made from.
OutputNames = Sequence[str | tuple[str, Path]]


def files_of_samples(dataset: Any, suffix: str) -> OutputNames:
    """A file for each name and input in the data set's `named_inputs()`, or a pattern if it has no such method."""
    if not hasattr(dataset, "named_inputs"):
        return [f"*{suffix}"]
    return [(str(sample_file(name, suffix)), source) for name, source in dataset.named_inputs()]


def sample_file(name: object, suffix: str) -> Path:
    """A path that stays in the output folder. A name such as 08/000000 gives a subfolder."""
    *folders, last = str(name).split("/")
    return Path(*map(file_name, folders), file_name(last, suffix))
