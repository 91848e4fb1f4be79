"""One transformers model's tensors in a checkpoint, as a plain model has them or as peft's adapter does."""

import copy
import itertools
import warnings
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save_file
from torch import Tensor, nn

from zerotrain.checkpoint.snapshot import WEIGHT
from zerotrain.checkpoint.sources import CheckpointSource
from zerotrain.engine.model.checks import SCALES
from zerotrain.errors import InputError, require
from zerotrain.integrations.huggingface.base_files import FLOATS, BaseFiles, BaseWeights
from zerotrain.integrations.huggingface.description import Description
from zerotrain.torch_internals import EXTRA_STATE_KEY
from zerotrain.utils.patterns import ancestors
from zerotrain.utils.phrases import some

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_PEFT_PREFIX = "base_model.model."
_FINGERPRINT = f"lora_base.{EXTRA_STATE_KEY}"
_AS_A_FILE = "Export a .safetensors file, which your own model can load"


def was_updated(source: CheckpointSource, name: str) -> bool:
    return source.optimizer(name) is not None


def in_type(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    cast = tensor.to(dtype)
    if dtype == torch.float16 and not torch.equal(cast.isinf(), tensor.isinf()):
        raise InputError(f"{name} has values that are too large for float16. Give --dtype bfloat16 or float32.")
    return cast


class TrainedWeights:
    """The checkpoint's tensors as they are. `skeleton` has the names and shapes that the model needs."""

    def __init__(self, source: CheckpointSource, description: Description, skeleton: Any) -> None:
        self._source = source
        self._description = description
        self._skeleton = skeleton

    def check(self) -> None:
        """Refuse a checkpoint that does not fill the model, or has trained tensors for which the model has no place."""
        hollow = self._skeleton.state_dict()
        shapes = self._source.shapes
        saved = {self._key(name): tensor.shape for name, tensor in hollow.items() if self._is_saved(name)}
        elsewhere = set(self._left_to_the_base())
        wrong = [self._key(name) for name in hollow if not self._is_saved(name) and name not in elsewhere]
        wrong += [key for key, shape in saved.items() if shapes[key] != shape]
        placed = {self._source.keys[key] for key in saved}
        own = [key for key in shapes if key.startswith(self._description.prefix)]
        unplaced = [key for key in own if self._source.keys[key] not in placed and was_updated(self._source, key)]
        model = type(self._skeleton).__name__
        if wrong:
            raise InputError(
                f"{self._source.path} lacks {some(wrong, 4)}, or holds them quantised or in another shape than the "
                f"config of {model} gives. {_AS_A_FILE}."
            )
        if unplaced:
            raise InputError(f"The run has trained {some(unplaced, 4)}, which {model} lacks. {_AS_A_FILE}.")

    def origin(self, name: str) -> Hashable:
        """Two names with the same origin have the same values."""
        return self._source.keys[self._key(name)]

    def read(self, name: str) -> Tensor:
        return self._source.whole(self._key(name), WEIGHT)

    def _is_saved(self, name: str) -> bool:
        """The codes of a quantised layer are not its weight."""
        key = self._key(name)
        scales = f"{key.removesuffix('weight')}{SCALES}"
        return key in self._source.shapes and scales not in self._source.shapes

    def _key(self, name: str) -> str:
        return self._description.prefix + name

    def _left_to_the_base(self) -> Iterable[str]:
        return ()


class AdaptedWeights(TrainedWeights):
    """With peft's layers. `read` takes a name of the plain model, and has peft merge the one layer that holds it."""

    def __init__(
        self, source: CheckpointSource, description: Description, files: BaseFiles | None, scratch: Path
    ) -> None:
        skeleton = description.skeleton(torch.float32, files)
        self._base = None
        if files:
            loaded_as = FLOATS.get(description.facts.loaded_as, torch.float32)
            self._base = BaseWeights(files, copy.deepcopy(skeleton), loaded_as, scratch)
            skeleton.name_or_path = files.repository.location
            skeleton.config.name_or_path = files.repository.location
        before = skeleton.state_dict(keep_vars=True)
        plain_names = {id(tensor): name for name, tensor in reversed(before.items())}
        self._settings = description.adapter_config()
        with torch.device("meta"), warnings.catch_warnings():
            # peft gave the same warnings when the run began.
            warnings.simplefilter("ignore")
            self._wrapper = require("peft", "huggingface").get_peft_model(skeleton, self._settings)
        super().__init__(source, description, skeleton)
        self._hollow = skeleton.state_dict(keep_vars=True)
        # By their names among peft's layers, the tensors that the plain model has too.
        self._plain = {name: plain_names[id(each)] for name, each in self._hollow.items() if id(each) in plain_names}
        self._merged: dict[str, dict[str, Tensor]] = {}

    def check_merging(self) -> None:
        if getattr(self._settings, "layer_replication", None):
            raise InputError("model.lora.layer_replication adds layers, which cannot be merged. Export the adapter.")
        if self._base is None or all(map(self._is_saved, self._left_to_the_base())):
            return
        files = self._base.files
        method = files.quantisation().get("quant_method")
        if method not in (None, "fp8", "bitsandbytes"):
            raise InputError(
                f"{files.repository.name} holds quantised weights, and those of {method} cannot be decoded. "
                "Leave out --merge-lora, and load the adapter on that base."
            )
        self._check_base(self._base)

    def origin(self, name: str) -> Hashable:
        if self._layer_of(name) is not None:
            return ("merged", name)
        return super().origin(name) if self._is_saved(name) else ("base", self._plain[name])

    def read(self, name: str) -> Tensor:
        layer = self._layer_of(name)
        if layer is None:
            return self._unmerged(name)
        if layer not in self._merged:
            self._merged.clear()
            self._merged[layer] = self._merge(layer)
        return self._merged[layer][name.removeprefix(f"{layer}.")]

    def write_adapter(self, folder: Path, dtype: torch.dtype) -> list[str]:
        """Write peft's files, with all else in which the model differs from its base. Return the resized weights."""
        resized, changed = self._differences()
        names = [name for name, tensor in self._hollow.items() if self._is_saved(name)]
        trained = [name for name in names if name not in self._plain or self._hollow[name].requires_grad]
        tensors = {}
        for name in (*trained, *resized, *changed):
            tensor = self._unmerged(name)
            tensors[_PEFT_PREFIX + name] = in_type(name, tensor, dtype) if tensor.is_floating_point() else tensor
        self._wrapper.save_pretrained(str(folder), state_dict=tensors, save_embedding_layers=False)
        # peft stores the copies of modules_to_save itself, under other names.
        beside = [_PEFT_PREFIX + name for name in (*resized, *changed)]
        if beside:
            path = folder / ADAPTER_WEIGHTS
            save_file(load(path.read_bytes()) | {name: tensors[name] for name in beside}, path, {"format": "pt"})
        return resized

    def _differences(self) -> tuple[list[str], list[str]]:
        """The frozen weights that the base's files lack in their shape, and the buffers that have changed."""
        saved = [name for name in self._plain if self._is_saved(name) and not self._hollow[name].requires_grad]
        weights = [name for name in saved if isinstance(self._hollow[name], nn.Parameter)]
        buffers = [name for name in saved if not isinstance(self._hollow[name], nn.Parameter)]
        base = self._base
        if base is None or not saved:
            self._refuse_changed([name for name in weights if was_updated(self._source, self._key(name))])
            return [], buffers
        self._check_base(base)
        resized = [name for name in weights if not base.has(self._plain[name])]
        # The first one is enough, and spares reading the rest.
        changed = (name for name in weights if name not in resized and not self._is_as_in(base, name))
        self._refuse_changed(list(itertools.islice(changed, 1)))
        return resized, [name for name in buffers if not self._is_as_in(base, name)]

    def _refuse_changed(self, names: list[str]) -> None:
        if names:
            raise InputError(
                f"The run's base model differs from its files, as in {self._key(names[0])}, so the adapter alone would "
                'give other results. Give --merge-lora, or the hook "huggingface_folder" merge_lora=True.'
            )

    def _is_as_in(self, base: BaseWeights, name: str) -> bool:
        if not base.has(self._plain[name]):
            return False
        now = self._unmerged(name)
        return torch.equal(base.read(self._plain[name]).to(now.dtype), now)

    def _check_base(self, base: BaseWeights) -> None:
        name = base.files.repository.name
        way_out = "Give the folder of the base that the run began with as --base."
        if not base.files.config():
            raise InputError(f"The adapter's base, {name}, cannot be found. {way_out}")
        # This fetches the files, if they are on the hub.
        base.opened()
        key = self._description.prefix + _FINGERPRINT
        if key in self._source.shapes and bytes(self._source.whole(key, WEIGHT).tolist()) != base.files.digest():
            raise InputError(f"These adapters were trained on other weights than {name} holds now. {way_out}")

    def _layer_of(self, name: str) -> str | None:
        """The outermost of peft's layers that holds this tensor of the plain model."""
        for place in ancestors(name):
            module = self._skeleton.get_submodule(place)
            if hasattr(module, "unload_and_optionally_merge_module") or hasattr(module, "base_layer"):
                return place
        return None

    @torch.no_grad()
    def _merge(self, place: str) -> dict[str, Tensor]:
        """As peft's `merge_and_unload` treats this layer, in fp32."""
        layer = copy.deepcopy(self._skeleton.get_submodule(place))
        has_a_copy = hasattr(layer, "modules_to_save")
        names = [name for name in layer.state_dict() if not (has_a_copy and name.startswith("original_module."))]
        layer.load_state_dict({name: self._unmerged(f"{place}.{name}") for name in names}, strict=False, assign=True)
        try:
            if hasattr(layer, "unload_and_optionally_merge_module"):
                plain = layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
            else:
                layer.merge()
                plain = layer.get_base_layer()
        except (NotImplementedError, RuntimeError, ValueError, TypeError) as error:
            raise InputError(f"peft cannot merge {place}. Leave out --merge-lora. It says: {error}") from None
        return plain.state_dict()

    def _unmerged(self, name: str) -> Tensor:
        if self._is_saved(name):
            tensor = super().read(name)
            return tensor.float() if tensor.is_floating_point() else tensor
        if self._base is None or not self._base.has(self._plain[name]):
            raise InputError(f"Neither {self._source.path} nor the base's files hold {self._plain[name]}.")
        return self._base.read(self._plain[name])

    def _key(self, name: str) -> str:
        """The skeleton's adapter has peft's default name, whatever the run's was."""
        (adapter,) = self._description.facts.adapters
        parts = name.split(".")
        if name not in self._plain:
            parts = [adapter if part == "default" else part for part in parts]
        return super()._key(".".join(parts))

    def _left_to_the_base(self) -> Iterable[str]:
        return [name for name in self._plain if not self._hollow[name].requires_grad]
