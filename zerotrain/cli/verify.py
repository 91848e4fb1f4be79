"""Show that each engine and stage trains this model as plain torch does, in fp32."""

import argparse
import dataclasses
import functools
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from zerotrain import session
from zerotrain.cli import options
from zerotrain.cli.tables import format_json, format_table
from zerotrain.config.resolving import with_engine
from zerotrain.config.schema import Config
from zerotrain.engines import support
from zerotrain.errors import InputError

_MEASURES = ("loss", "grad_norm", "gradients", "weights")
_RESULT = "comparison.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config_arguments(parser, ["offload", "batch-size"], optional=True)
    parser.add_argument(
        "--backend", type=options.list_of(support.BACKENDS), metavar="A,B", help="default: all installed"
    )
    parser.add_argument("--zero", type=options.list_of(support.STAGES), metavar="0,1,2,3", help="default: all")
    parser.add_argument("--steps", type=options.count, default=3, metavar="N", help="default: 3")
    parser.add_argument("--tolerance", type=float, default=1e-3, help="for the loss and the gradients; default: 0.001")
    parser.add_argument("--nproc", type=options.count, metavar="N", help="default: 2, or 1 on a single GPU")
    options.add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    from tqdm import tqdm

    from zerotrain.runtime import devices

    config = with_engine(options.load_config(arguments), precision="fp32", half_weights=False, tf32=False, memory=None)
    nproc = arguments.nproc or (1 if devices.count() == 1 else 2)
    config.data.global_batch(nproc)
    backends = arguments.backend or [backend for backend in support.BACKENDS if support.is_installed(backend)]
    cases = [
        with_engine(config, backend=backend, zero=zero)
        for backend in backends
        for zero in arguments.zero or support.STAGES
    ]
    if all(support.refusal(case.engine, case.optimizer) for case in cases):
        raise InputError(support.refusal(cases[0].engine, cases[0].optimizer))
    rows = []
    for case in tqdm(cases, "verifying", leave=False, disable=None):
        rows.append(_verify(case, nproc, arguments))
    passed = all(row["result"] in ("same", "refused") for row in rows)
    print(format_json({"passed": passed, "ranks": nproc, "results": rows}) if arguments.json else _report(rows))
    return 0 if passed else 1


def _verify(config: Config, nproc: int, arguments: argparse.Namespace) -> dict[str, Any]:
    from zerotrain.runtime import launching

    row = {"backend": config.engine.backend, "zero": config.engine.zero}
    if reason := support.refusal(config.engine, config.optimizer):
        return row | {"result": "refused", "reason": reason}
    with tempfile.TemporaryDirectory(prefix="zerotrain-verify-") as name:
        folder = Path(name)
        work = functools.partial(_record, folder, arguments.steps)
        status = session.run_on_new_ranks(work, config, nproc, session.Setup(stdout_is_reserved=True))
        # In a process of its own, the plain loop meets no process group and nothing that an engine has patched.
        status = status or launching.run_ranks(
            functools.partial(_compare, folder, config, nproc, arguments.tolerance), 1
        )
        if status == 2:
            # Bad input has been shown, and would only be shown again.
            sys.exit(status)
        if status:
            return row | {"result": "FAILED", "reason": "it stopped with the error above"}
        found = json.loads((folder / _RESULT).read_text())
    return row | {"result": "DIFFERS" if found["first_departure"] else "same"} | found


def _record(folder: Path, steps: int, config: Config) -> None:
    from zerotrain.verify.record import record

    record(folder, steps, config)


def _compare(folder: Path, config: Config, nproc: int, tolerance: float) -> None:
    from zerotrain.runtime import console
    from zerotrain.verify.compare import compare

    console.silence()
    (folder / _RESULT).write_text(json.dumps(dataclasses.asdict(compare(folder, config, nproc, tolerance))))


def _report(rows: list[dict[str, Any]]) -> str:
    cells = [
        [row["backend"], row["zero"], *(f"{row[key]:.1e}" if key in row else "-" for key in _MEASURES), row["result"]]
        for row in rows
    ]
    lines = [
        "Largest difference from a plain torch loop:",
        format_table(["backend", "zero", *_MEASURES, "result"], cells),
    ]
    for row in rows:
        if remark := row.get("first_departure") or row.get("reason"):
            lines.append(f"{row['backend']} at zero={row['zero']}: {remark}")
    if unused := next((row["never_get_a_gradient"] for row in rows if "never_get_a_gradient" in row), None):
        lines.append(f"These never got a gradient: {', '.join(unused)}")
    if frozen := next((row["always_frozen"] for row in rows if "always_frozen" in row), None):
        names = ", ".join(frozen[:3]) + f" and {len(frozen) - 3} more" * (len(frozen) > 3)
        lines.append(f"These were frozen in every step: {names}. If they thaw later, raise --steps to get there.")
    return "\n".join(lines)
