"""Say what each choice takes per rank, and recommend the fastest that fits a budget."""

import argparse
import dataclasses
import functools
import itertools
from typing import TYPE_CHECKING, Any, NamedTuple

from zerotrain import session
from zerotrain.cli import options
from zerotrain.cli.tables import format_json, format_table
from zerotrain.config.read.resolving import with_engine
from zerotrain.config.schema import Config
from zerotrain.errors import InputError
from zerotrain.utils.sizes import format_size

if TYPE_CHECKING:
    from zerotrain.memory.planner import Choice, Plan

# These columns are shown only if some choice has them.
_OPTIONAL = ("masks", "average", "offloaded", "save_copy")
_BESIDE_THE_DEVICE = ("host", "disk", "moved")
_PARTS = ("weights", "gradients", "optimizer", *_OPTIONAL, "buffers", "activations", "process", "peak")


class _Unit(NamedTuple):
    name: str
    size: int
    digits: int


_MIB = _Unit("MiB", 2**20, digits=0)
_GIB = _Unit("GiB", 2**30, digits=2)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags = ["backend", "zero", "precision", "offload", "offload-path", "memory", "batch-size"]
    options.add_config_arguments(parser, flags, optional=True)
    options.add_ds_config_argument(parser)
    parser.add_argument(
        "--nproc", type=options.count, default=1, metavar="N", help="the ranks to plan for, on all hosts"
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), help="what the ranks will run on (default: as here)")
    options.add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    from zerotrain.runtime.launch import launching

    if launching.under_launcher():
        raise InputError("plan needs one process only. Run it without a launcher, and give --nproc.")
    config = options.load_config(arguments)
    work = functools.partial(_plan, config, arguments.nproc, arguments.device, arguments.json)
    # The probe's one rank starts as the run's ranks will, since a forked process has less of its libraries resident.
    start = session.run_on_ranks if arguments.nproc == 1 else session.run_on_new_ranks
    plainest = with_engine(config, zero=0, offload="none", half_weights=False)
    return start(work, plainest, 1, session.Setup(stdout_is_reserved=True))


def _plan(config: Config, ranks: int, device: str | None, as_json: bool, _own: Config) -> None:
    from zerotrain.memory.planner import given_keys, make_plan
    from zerotrain.memory.probe import warm_up
    from zerotrain.runtime import console, devices

    warm_up(config)
    on_gpu = device == "cuda" if device else devices.on_gpu()
    plan = make_plan(config, given_keys(config), ranks, on_gpu)
    console.print_result(format_json(_document(plan)) if as_json else _text(plan))


def _shown(plan: "Plan") -> list["Choice"]:
    """For each stage and offload: the plainest choice, and the best that fits or else the leanest."""

    def kind(choice: "Choice") -> tuple[int, bool, int]:
        engine = choice.engine
        return engine.zero, engine.state_in_files, ("none", "optimizer", "all").index(engine.offload)

    shown = []
    for _, group in itertools.groupby(sorted(plan.choices, key=kind), kind):
        choices = list(group)
        plainest = min(choices, key=lambda choice: (choice.engine.accumulate, choice.cost))
        leanest = min(choices, key=lambda choice: choice.memory.peak)
        best = next(filter(plan.fits, choices), leanest) if plan.budget else leanest
        shown.append(plainest)
        if best is not plainest:
            shown.append(best)
    return shown


def _row(plan: "Plan", choice: "Choice") -> dict[str, Any]:
    memory = dataclasses.asdict(choice.memory)
    parts = memory.pop("state") | {"model_state": choice.memory.state.total} | memory
    return {
        **choice.settings,
        "micro_batch": choice.micro_batch,
        **{f"{part}_bytes": size for part, size in parts.items()},
        "fits": plan.fits(choice),
        "changes_result": choice.change,
        "refusal": choice.refusal,
    }


def _document(plan: "Plan") -> dict[str, Any]:
    return {
        "parameters": plan.probe.parameters.trainable + plan.probe.parameters.frozen,
        "frozen_parameters": plan.probe.parameters.frozen,
        "frozen_bytes": plan.probe.parameters.frozen_bytes,
        "backend": plan.leanest.engine.backend,
        "device": "cuda" if plan.on_gpu else "cpu",
        "ranks": plan.ranks,
        "budget_bytes": plan.budget,
        "least_budget_bytes": plan.least_budget,
        "probe": "real" if plan.probe.is_real else "fake",
        "recommended": _row(plan, plan.recommended) if plan.recommended else None,
        "notes": _notes(plan),
        "choices": [_row(plan, choice) for choice in _shown(plan)],
    }


def _notes(plan: "Plan") -> list[str]:
    choice = plan.recommended
    notes = [plan.sharding_note(), choice.change if choice else plan.shortfall()]
    return [note for note in notes if note]


def _text(plan: "Plan") -> str:
    document = _document(plan)
    rows = document["choices"]
    shown = _shown(plan)
    unit = _GIB if shown[0].memory.peak >= 20 * _GIB.size else _MIB
    unused = [part for part in (*_OPTIONAL, *_BESIDE_THE_DEVICE) if not any(row[f"{part}_bytes"] for row in rows)]
    parts = [part for part in (*_PARTS, *_BESIDE_THE_DEVICE) if part not in unused]
    cells = []
    footnotes: dict[str, int] = {}
    for choice, row in zip(shown, rows, strict=True):
        verdict = _verdict(plan, choice)
        reason = choice.refusal or choice.change
        if reason:
            number = footnotes.setdefault(reason, len(footnotes) + 1)
            verdict += f" [{number}]"
        sizes = [f"{row[f'{part}_bytes'] / unit.size:,.{unit.digits}f}" for part in parts]
        cells.append([row["zero"], _offload(choice), row["micro_batch"], *sizes, verdict, _in_short(row["recompute"])])
    header = ["zero", "offload", "micro-batch", *(part.replace("_", " ") for part in parts), "fits", "recompute"]
    budget = f"a budget of {format_size(plan.budget)}" if plan.budget else "no budget"
    lines = [
        f"{document['parameters']:,} parameters on {document['backend']}, ranks: {plan.ranks} on "
        f"{document['device']}, {budget}. Sizes are {unit.name} per rank.\n",
        format_table(header, cells) + "\n",
    ]
    frozen = plan.probe.parameters.frozen
    if frozen:
        stored = plan.probe.parameters.frozen_bytes
        lines.append(f"{frozen:,} are frozen, and take {format_size(stored)} at {stored / frozen:.2g} bytes each.")
    lines += [f"[{number}] {reason}" for reason, number in footnotes.items()]
    lines += [note for note in document["notes"] if note not in footnotes]
    if plan.recommended:
        lines.append(f"Recommended: engine = dict({plan.recommended.describe()})")
    return "\n".join(lines)


def _verdict(plan: "Plan", choice: "Choice") -> str:
    if choice is plan.recommended:
        return "recommended"
    return "yes" if plan.fits(choice) else "no"


def _offload(choice: "Choice") -> str:
    engine = choice.engine
    parts: list[str] = [engine.offload] if engine.offload != "none" else []
    if engine.offload_activations:
        parts.append("activations")
    if engine.uses_files:
        parts.append("to disk")
    return " ".join(parts) or "none"


def _in_short(patterns: list[str]) -> str:
    if len(patterns) > 2 and "*" not in patterns[0]:
        return f"{len(patterns)} modules"
    return " ".join(patterns) or "-"
