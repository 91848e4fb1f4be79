"""The weight files that a model started from, read through transformers without holding them in memory."""

import collections
import contextlib
import copy
import dataclasses
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from zerotrain.errors import InputError, require
from zerotrain.inputs.untrusted import MIB, read_json
from zerotrain.integrations.huggingface.repository import MODEL_JSON, Repository
from zerotrain.tensors.raw_bytes import bytes_of
from zerotrain.torch_internals import DisableTorchFunction, tree_leaves
from zerotrain.utils.malloc import give_back_freed_pages, page_out

FLOATS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_CODES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_SAMPLES = 256
_SAMPLE_BYTES = 4096
_SMALL_BYTES = MIB // 4


@dataclass(frozen=True)
class BaseFiles:
    repository: Repository
    variant: str | None = None
    use_safetensors: bool | None = None

    def paths(self) -> list[Path]:
        """Those of the weight files that are on this machine."""
        config_file = self.repository.find("config.json")
        if config_file is None:
            return []
        variant = f"*.{self.variant}[.-]*" if self.variant else "*."
        paths = sorted(config_file.parent.glob(f"{variant}safetensors"))
        if not paths or self.use_safetensors is False:
            paths = sorted(config_file.parent.glob(f"pytorch_model{variant}bin"))
        return paths

    def digest(self) -> bytes:
        """Of the weight files' sizes and of samples from all over them, so a large model is not read whole."""
        digest = xxhash.xxh3_128()
        for path in self.paths():
            size = path.stat().st_size
            digest.update(size.to_bytes(8))
            with path.open("rb") as file:
                for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                    file.seek(start)
                    digest.update(file.read(_SAMPLE_BYTES))
        return digest.digest()

    def config(self) -> dict[str, Any]:
        path = self.repository.find("config.json")
        return read_json(path, MODEL_JSON) if path else {}

    def quantisation(self) -> dict[str, Any]:
        return self.config().get("quantization_config") or {}

    def stored_dtype(self) -> torch.dtype | None:
        """The type of most of the weights. A config.json may name none or another, so the files go first."""
        local = dataclasses.replace(self.repository, local_files_only=True, force_download=False)
        files = dataclasses.replace(self, repository=local)
        counts: collections.Counter[str] = collections.Counter()
        for path in files.paths():
            if path.suffix == ".safetensors" and (self.variant or len(path.suffixes) == 1):
                with contextlib.suppress(SafetensorError), safe_open(path, "pt", backend="pread") as file:
                    for stored in map(file.get_slice, file.keys()):
                        counts[stored.get_dtype()] += math.prod(stored.get_shape())
        commonest = max(counts, key=counts.__getitem__, default="")
        config = files.config()
        return _CODES.get(commonest) or FLOATS.get(str(config.get("dtype") or config.get("torch_dtype")))


class BaseWeights:
    """The tensors under the names that `skeleton` gives them, as a model that is loaded in `dtype` has them.

    The files are opened at the first use. Whatever the library computes from them, such as joined experts, waits in
    nameless files in `scratch`.
    """

    def __init__(self, files: BaseFiles, skeleton: Any, dtype: torch.dtype, scratch: Path) -> None:
        self.files = files
        self._skeleton = skeleton
        self._dtype = dtype
        self._scratch = scratch
        self._tensors: dict[str, Tensor] | None = None
        # By their weight's name, the layers that hold bitsandbytes' codes.
        self._coded: dict[str, Any] = {}

    def has(self, name: str) -> bool:
        """Whether the files hold it in the skeleton's shape."""
        return name in self.opened()

    def read(self, name: str) -> Tensor:
        mapped = self.opened()[name]
        if name in self._coded:
            layer = self._coded[name]
            decode = require("transformers.integrations.bitsandbytes", "huggingface").dequantize_bnb_weight
            tensor = decode(layer.weight, getattr(layer, "state", None)).float()
        else:
            tensor = mapped.to(torch.float32 if mapped.is_floating_point() else mapped.dtype, copy=True)
        _release(mapped)
        return tensor

    def opened(self) -> dict[str, Tensor]:
        if self._tensors is None:
            self._tensors = self._load()
        return self._tensors

    def _load(self) -> dict[str, Tensor]:
        config = copy.deepcopy(self._skeleton.config)
        arguments: dict[str, Any] = {"variant": self.files.variant, "use_safetensors": self.files.use_safetensors}
        arguments |= {"use_kernels": False, "ignore_mismatched_sizes": True, "output_loading_info": True}
        quantisation = self.files.quantisation()
        if quantisation.get("quant_method") == "fp8":
            config.quantization_config = quantisation | {"dequantize": True}
        elif quantisation:
            config.quantization_config = quantisation
            arguments |= {"device_map": "cpu"}
        with out_of_memory(self._scratch, widens=False), _quietly():
            model, report = self.files.repository.load(
                type(self._skeleton), config=config, dtype=self._dtype, **arguments
            )
        for name, layer in model.named_modules():
            if type(getattr(layer, "weight", None)).__name__ in ("Params4bit", "Int8Params"):
                self._coded[f"{name}.weight"] = layer
        tensors = model.state_dict()
        made_up = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
        addresses = {tensors[name].data_ptr() for name in made_up if name in tensors}
        return {name: tensor for name, tensor in tensors.items() if tensor.data_ptr() not in addresses}


@contextlib.contextmanager
def out_of_memory(scratch: Path, widens: bool = True) -> Iterator[None]:
    """In here, `from_pretrained` leaves each large weight in a mapped file: its own, or else one in `scratch`."""

    def put_away(_module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        with DisableTorchFunction():
            is_plain = type(parameter) is nn.Parameter and parameter.is_cpu
            if is_plain and not _is_mapped(parameter) and parameter.nbytes > _SMALL_BYTES:
                parameter.data = _in_a_file(parameter.detach(), scratch)
                give_back_freed_pages()

    # The library's own threads would each read whole tensors.
    in_turn = mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1")
    with in_turn, _Releasing(widens), register_module_parameter_registration_hook(put_away):
        yield


class _Releasing(TorchFunctionMode):
    """Gives back the pages of mapped tensors once they are used. Unless it `widens`, they stay in half precision."""

    def __init__(self, widens: bool) -> None:
        super().__init__()
        self._widens = widens

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_cast = func is Tensor.to and kwargs.get("dtype") == torch.float32
        if is_cast and not self._widens and _is_mapped(args[0]) and args[0].dtype in FLOATS.values():
            return args[0]
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and not _is_mapped(result):
            for leaf in tree_leaves((args, kwargs)):
                _release(leaf)
        return result


def _is_mapped(value: Any) -> bool:
    """torch's own memory can be resized."""
    is_plain = type(value) in (Tensor, nn.Parameter) and value.is_cpu and value.layout is torch.strided
    return is_plain and not value.untyped_storage().resizable()


def _release(value: Any) -> None:
    if _is_mapped(value) and value.is_contiguous():
        page_out(value.data_ptr(), value.nbytes)


def _in_a_file(tensor: Tensor, folder: Path) -> Tensor:
    try:
        with tempfile.NamedTemporaryFile(dir=folder) as file:
            file.write(bytes_of(tensor))
            file.flush()
            return torch.from_file(file.name, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)
    except OSError as error:
        raise InputError(f"Cannot keep the base's converted weights in {folder}: {error.strerror}.") from None


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The library would report the weights that the files lack, which come from the checkpoint here."""
    messages = require("transformers.utils.logging", "huggingface")
    verbosity = messages.get_verbosity()
    messages.set_verbosity_error()
    try:
        yield
    finally:
        messages.set_verbosity(verbosity)
