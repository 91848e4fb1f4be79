"""The flags that several commands share, and the config that they lead to."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from zerotrain import session
from zerotrain.config.files import DEFAULT_CONFIG, find_config, is_runner_config, read_config
from zerotrain.config.resolving import check_config, override, parse_overrides
from zerotrain.config.schema import Config
from zerotrain.engines import support
from zerotrain.errors import InputError
from zerotrain.integrations.mmengine.translation import translate

# Flag -> the key that it overrides, and argparse's settings.
_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "backend": ("engine.backend", {"choices": support.BACKENDS}),
    "zero": ("engine.zero", {"type": int, "choices": support.STAGES}),
    "precision": ("engine.precision", {"choices": ("fp32", "bf16", "fp16")}),
    "offload": ("engine.offload", {"choices": ("none", "optimizer", "all"), "nargs": "?", "const": "optimizer"}),
    "memory": ("engine.memory", {"metavar": "SIZE"}),
    "steps": ("train.steps", {"type": int, "metavar": "N"}),
    "epochs": ("train.epochs", {"type": int, "metavar": "N"}),
    "batch-size": ("data.batch_size", {"type": int, "metavar": "N"}),
    "work-dir": ("work_dir", {"metavar": "DIR"}),
}


def add_config_arguments(parser: argparse.ArgumentParser, flags: Sequence[str] = (), optional: bool = False) -> None:
    """CONFIG, --data-root, --cfg-options, and those of the overriding flags that the command takes."""
    default: dict[str, Any] = {"nargs": "?", "default": DEFAULT_CONFIG} if optional else {}
    parser.add_argument("config", metavar="CONFIG", help="a .py, .yaml or .json file, or a shipped name", **default)
    for flag in flags:
        key, settings = _FLAGS[flag]
        parser.add_argument(f"--{flag}", dest=f"set:{key}", help=f"sets {key}", **settings)
    parser.add_argument("--data-root", metavar="DIR", help="sets `root` of data.train and data.val")
    parser.add_argument(
        "--cfg-options", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="set any key"
    )


def add_rank_arguments(parser: argparse.ArgumentParser, default: int | None = None) -> None:
    parser.add_argument("--nproc", type=count, default=default, metavar="N", help="the number of local ranks")
    parser.add_argument("--local_rank", "--local-rank", type=int, help=argparse.SUPPRESS)


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, and nothing else, on standard output")


def count(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)


def list_of(choices: Sequence[Any]) -> Callable[[str], list[Any]]:
    """An argparse type for a comma-separated list of `choices`."""
    by_text = {str(choice): choice for choice in choices}

    def parse(text: str) -> list[Any]:
        if unknown := [word for word in text.split(",") if word not in by_text]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(by_text)}")
        return [by_text[word] for word in text.split(",")]

    return parse


def config_values(arguments: argparse.Namespace) -> dict[str, Any]:
    """Just the keys that the user gave, in the file or on the command line, not yet checked."""
    path = find_config(arguments.config)
    values = read_config(path)
    flags = {name[4:]: value for name, value in vars(arguments).items() if name[:4] == "set:" and value is not None}
    if "train.steps" in flags and "train.epochs" in flags:
        raise InputError("Give --steps or --epochs, not both.")
    options = parse_overrides(arguments.cfg_options)
    values = (
        translate(values, options, flags) if is_runner_config(values) else override(override(values, options), flags)
    )
    if arguments.data_root:
        values = override(values, _data_roots(values, Path(arguments.data_root).expanduser().absolute()))
    if isinstance(folders := values.get("import_paths", []), list | tuple) and str(path.parent) not in folders:
        values["import_paths"] = [*folders, str(path.parent)]
    return values


def load_config(arguments: argparse.Namespace) -> Config:
    return session.with_backend(check_config(config_values(arguments)))


def run_name(arguments: argparse.Namespace) -> str:
    path = find_config(arguments.config)
    return f"{path.parent.name}_{path.stem}" if path.parent.parent.name == "configs" else path.stem


def _data_roots(values: dict[str, Any], root: Path) -> dict[str, str]:
    if not root.exists():
        raise InputError(f"--data-root {root} does not exist.")

    def entry(section: str, key: str) -> Any:
        return values[section].get(key) if isinstance(values.get(section), dict) else None

    keys = [f"data.{split}.root" for split in ("train", "val") if isinstance(entry("data", split), dict)]
    if isinstance(metric := entry("evaluation", "metric"), dict) and "root" in metric:
        keys.append("evaluation.metric.root")
    return dict.fromkeys(keys, str(root))
