"""What DeepSpeed would import during its first step. Imported here, it is paid for once by ranks that are forked."""

import importlib

from deepspeed.runtime import compiler

from zerotrain.engine.backends.patching import patched
from zerotrain.torch_internals import COMPILER_MODULE


def import_ahead() -> None:
    importlib.import_module(COMPILER_MODULE)
    # ZeRO imports Muon only to see that it is not in use. Its torch.compile would cost 3 s and 60 MiB.
    with patched(compiler, "compile", lambda: compiler.dummy_decorator):
        importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")
