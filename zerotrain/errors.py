"""Errors that the command line prints as one message, without a traceback."""

import importlib
from types import ModuleType

from zerotrain.secrets.redaction import redact


class _RedactedError(Exception):
    def __str__(self) -> str:
        return redact(super().__str__())

    def __repr__(self) -> str:
        return redact(super().__repr__())


class InputError(_RedactedError):
    """Something the user gave (a config, a flag, a file) cannot be used. The message says what, and the way out.

    Example:
        try:
            zerotrain.wrap(model, engine=dict(zero=4))
        except zerotrain.InputError as error:
            print(error)
    """


class TrainingError(_RedactedError):
    """Training cannot go on. Every rank raises it at the same step, with the same message.

    Example:
        try:
            zerotrain.train(config)
        except zerotrain.TrainingError as error:
            print("The run gave up:", error)
    """


def require(module: str, extra: str) -> ModuleType:
    """Import an optional library, or say which extra of zerotrain brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs {module}, which cannot be imported ({error}). Run: pip install 'zerotrain[{extra}]'"
        ) from None
