"""Verifies one engine and stage: its ranks record some steps, and the plain loop follows them."""

import dataclasses
import functools
import tempfile
from pathlib import Path
from typing import Any

from zerotrain import session
from zerotrain.config.read.resolving import with_engine
from zerotrain.config.schema import Config
from zerotrain.engine.backends import support
from zerotrain.runtime import console
from zerotrain.runtime.launch import children, launching


def verify_case(config: Config, nproc: int, steps: int, tolerance: float) -> dict[str, Any]:
    """A row of the report."""
    row = {"backend": config.engine.backend, "zero": config.engine.zero}
    reason = support.refusal(config.engine)
    if reason:
        return row | {"result": "refused", "reason": reason}
    with tempfile.TemporaryDirectory(prefix="zerotrain-verify-") as name:
        folder = Path(name)
        setup = session.Setup(stdout_is_reserved=True)
        try:
            session.call_on_new_ranks(functools.partial(_record, folder, steps), config, nproc, setup)
            # In a process of its own, the plain loop meets no process group and nothing that an engine has patched.
            compare = functools.partial(_compare, folder, config, nproc, tolerance)
            found: dict[str, Any] = children.collect(functools.partial(launching.run_ranks, count=1), compare)
            if config.engine.uses_files:
                difference = _against_memory(folder, config, nproc, steps, setup)
                found["same_bits_as_in_memory"] = difference is None
                found["first_departure"] = found["first_departure"] or difference
        except children.ChildFailure as failure:
            if failure.status == 2:
                # Bad input has been shown, and would only be shown again.
                raise SystemExit(failure.status) from None
            return row | {"result": "FAILED", "reason": "it stopped with the error above"}
    result = "DIFFERS" if found["first_departure"] else "same"
    return row | {"result": result} | found


def _against_memory(folder: Path, config: Config, nproc: int, steps: int, setup: session.Setup) -> str | None:
    """Record the same steps with nothing offloaded, and say what first differs in any bit."""
    twin = folder / "in memory"
    twin.mkdir()
    in_memory = with_engine(config, offload="none", offload_path=None, offload_activations=False)
    session.call_on_new_ranks(functools.partial(_record, twin, steps), in_memory, nproc, setup)
    compare = functools.partial(_compare_bits, folder, twin)
    return children.collect(functools.partial(launching.run_ranks, count=1), compare)


def _compare_bits(folder: Path, twin: Path) -> str | None:
    from zerotrain.verify.compare import first_other_bits

    return first_other_bits(folder, twin)


def _record(folder: Path, steps: int, config: Config) -> None:
    from zerotrain.verify.record import record

    record(folder, steps, config)


def _compare(folder: Path, config: Config, nproc: int, tolerance: float) -> dict[str, Any]:
    from zerotrain.verify.compare import compare

    console.silence()
    return dataclasses.asdict(compare(folder, config, nproc, tolerance))
