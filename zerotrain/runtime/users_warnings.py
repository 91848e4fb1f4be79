"""Passes on what the user's own code warns of, while the libraries' output goes to the log."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from zerotrain.utils.libraries import is_library


@contextlib.contextmanager
def python_warnings_to(say: Callable[[str], None]) -> Iterator[None]:
    usual = warnings.showwarning

    def show(message: Any, category: type[Warning], filename: str, lineno: int, *rest: Any, **named: Any) -> None:
        if _is_the_users(filename):
            say(f"{Path(filename).name}:{lineno}: {message}")
        else:
            usual(message, category, filename, lineno, *rest, **named)

    warnings.showwarning = show
    try:
        yield
    finally:
        warnings.showwarning = usual


def send_logged_warnings_to(say: Callable[[str], None]) -> None:
    """For the rest of the process. A handler on the root logger would keep `logging.basicConfig` from working."""
    usual = logging.getLogRecordFactory()

    def make(*args: Any, **named: Any) -> logging.LogRecord:
        record = usual(*args, **named)
        is_shown_anyway = str(record.name).partition(".")[0] == "zerotrain"
        if (record.levelno or 0) >= logging.WARNING and not is_shown_anyway and _is_the_users(record.pathname):
            say(record.getMessage())
        return record

    logging.setLogRecordFactory(make)


def _is_the_users(filename: str) -> bool:
    return not is_library(filename) and Path(filename).is_file()
