"""Say what works on this machine and how to fix the rest. Given a CONFIG, read its data too."""

import argparse
import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from pathlib import Path

from zerotrain.cli import options
from zerotrain.cli.tables import format_json
from zerotrain.doctor.finding import Finding
from zerotrain.engine.backends import support
from zerotrain.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config_arguments(parser, optional=True)
    parser.set_defaults(config=None)
    backends = options.list_of(support.BACKENDS)
    parser.add_argument("--backend", type=backends, metavar="A,B", help="the engines to check (default: all)")
    parser.add_argument("--offload-path", metavar="DIR", help="measure this folder (default: the config's)")
    parser.add_argument("--no-ranks", action="store_true", help="do not train on the engines")
    parser.add_argument("--samples", type=options.count, metavar="N", help="read only N samples of each split")
    parser.add_argument("--draw", type=Path, metavar="DIR", help="draw some training samples as the model sees them")
    parser.add_argument("--timeout", type=options.count, default=600, metavar="SECONDS", help="for each engine")
    options.add_overwrite_argument(parser)
    options.add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    concerns_data = arguments.data_root or arguments.cfg_options or arguments.samples or arguments.draw
    if arguments.config is None and concerns_data:
        raise InputError("--data-root, --cfg-options, --samples and --draw need a CONFIG.")
    findings = []
    out = sys.stdout
    # A data set may print.
    with contextlib.redirect_stdout(sys.stderr):
        for finding in _findings(arguments):
            findings.append(finding)
            if not arguments.json:
                print(_format(finding), file=out, flush=True)
    failed = sum(finding.status == "failed" for finding in findings)
    if arguments.json:
        print(format_json({"ok": not failed, "findings": [dataclasses.asdict(finding) for finding in findings]}))
    else:
        print(f"Checks that failed: {failed}." if failed else "No check failed.")
    return 1 if failed else 0


def _findings(arguments: argparse.Namespace) -> Iterator[Finding]:
    from zerotrain.doctor.disk import check_offload_path
    from zerotrain.doctor.machine import check_machine
    from zerotrain.doctor.smoke_tests import try_engine

    backends = arguments.backend or support.BACKENDS
    yield from check_machine(backends)
    if arguments.offload_path:
        yield check_offload_path(arguments.offload_path)
    if arguments.config:
        yield from _check_config(arguments)
    for backend in backends:
        if not support.is_installed(backend):
            if arguments.backend:
                yield Finding(f"2 ranks on {backend}", "failed", "not installed", support.INSTALL[backend])
        elif not arguments.no_ranks:
            yield from try_engine(backend, arguments.timeout)


def _check_config(arguments: argparse.Namespace) -> Iterator[Finding]:
    from zerotrain.doctor.data import Drawings, check_data
    from zerotrain.doctor.disk import check_offload_path

    config = None
    try:
        config = options.load_config(arguments)
        support.check(config.engine)
        yield Finding("config", "ok", f"{arguments.config}, on {config.engine.backend} at zero={config.engine.zero}")
    except InputError as error:
        yield Finding("config", "failed", str(error))
    if config:
        if config.engine.offload_path and not arguments.offload_path:
            yield check_offload_path(config.engine.offload_path)
        drawings = None
        if arguments.draw:
            drawings = Drawings(arguments.draw, arguments.overwrite, arguments.config_files)
        yield from check_data(config, arguments.samples, drawings)


def _format(finding: Finding) -> str:
    text = f"{finding.status:<8} {finding.check:<22} {finding.detail}"
    if finding.fix:
        text += f"\nfix: {finding.fix}"
    return text.replace("\n", "\n" + " " * 32)
