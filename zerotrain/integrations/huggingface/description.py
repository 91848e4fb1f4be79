"""What an export must know of a run's transformers models beside their weights. Each start of a run writes it down."""

import copy
import dataclasses
import json
import logging
import shutil
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from zerotrain.config import references, withheld
from zerotrain.config.checking import check_section
from zerotrain.config.tokenizer import HUB_KEYS
from zerotrain.engine.model.shell import Shell
from zerotrain.errors import InputError, require
from zerotrain.inputs.untrusted import read_json
from zerotrain.integrations.huggingface.base_files import BaseFiles
from zerotrain.integrations.huggingface.repository import MODEL_JSON, Repository, transformers_class
from zerotrain.integrations.huggingface.template import template_text
from zerotrain.training.run_folder.ledger import stored_config
from zerotrain.utils.patterns import uncompiled

log = logging.getLogger(__name__)

# Within the folder of a start. Each model has a numbered subfolder, with the libraries' own config files.
FOLDER = "huggingface"
TOKENIZER = "tokenizer"
TEMPLATE = "chat_template.jinja"
_MODELS = "models.json"
_BY_NAME = ("huggingface", "huggingface_dpo")


@dataclass(frozen=True)
class Facts:
    """`module` is the model's place in the run's model, and `origin` the folder or the name that it was loaded from."""

    module: str
    architecture: str
    config_class: str
    has_own_code: bool
    origin: str
    commit: str | None
    loaded_as: str
    stored_as: str
    adapters: list[str]
    has_trainable: bool


@dataclass(frozen=True)
class _Listing:
    written: float
    models: list[Facts]


@dataclass(frozen=True)
class Description:
    """One model. `spec` is the config's `model` if that names it, and otherwise empty."""

    facts: Facts
    folder: Path
    spec: Mapping[str, Any]

    @property
    def prefix(self) -> str:
        return f"{self.facts.module}." if self.facts.module else ""

    def base(self, place: str | None = None) -> BaseFiles | None:
        """The files that it started from, which may have moved to `place`."""
        origin = place or plain(self.facts.origin, "name")
        if not origin:
            return None
        spec = self.spec or {"revision": self.facts.commit}
        return _base_files(origin, spec)

    def skeleton(self, dtype: torch.dtype, base: BaseFiles | None, untied: bool = False) -> Any:
        """The plain model, with no adapters, and with no memory behind its tensors."""
        cls = self._class(base)
        config_class = cls.config_class if self.facts.has_own_code else transformers_class(self.facts.config_class)
        read_json(self.folder / "config.json", MODEL_JSON)
        config = config_class.from_json_file(self.folder / "config.json")
        vars(config).pop("quantization_config", None)
        if untied:
            config.tie_word_embeddings = False
            config.get_text_config().tie_word_embeddings = False
        with torch.device("meta"):
            model = cls._from_config(config, dtype=dtype)
        if (self.folder / "generation_config.json").is_file():
            model.generation_config = Repository(str(self.folder)).load("GenerationConfig")
        return model

    def adapter_config(self) -> Any:
        if len(self.facts.adapters) > 1:
            raise InputError(
                f"The model has the adapters {', '.join(self.facts.adapters)}, and an export takes a model with one. "
                "Export a .safetensors file, load it into the model, and call peft's save_pretrained."
            )
        read_json(self.folder / "adapter_config.json", MODEL_JSON)
        config = require("peft", "huggingface").PeftConfig.from_pretrained(str(self.folder))
        config.inference_mode = False
        return config

    def _class(self, base: BaseFiles | None) -> Any:
        name = self.facts.architecture
        if not self.facts.has_own_code:
            return transformers_class(name)
        auto_map = read_json(self.folder / "config.json", MODEL_JSON).get("auto_map", {})
        found = [(auto, reference) for auto, reference in auto_map.items() if str(reference).endswith(f".{name}")]
        if not (found and base and base.repository.trust_remote_code):
            raise InputError(
                f"{name} is no class of transformers, and the run's config does not name its code with "
                'model.type="huggingface". Export a .safetensors file, which your own model can load.'
            )
        auto_class, reference = found[0]
        cls = base.repository.own_class(reference)
        cls.register_for_auto_class(auto_class)
        cls.config_class.register_for_auto_class()
        return cls


def naming_spec(spec: Any) -> Mapping[str, Any]:
    """The config's `model` if it names a transformers model, and otherwise nothing."""
    is_by_name = isinstance(spec, Mapping) and spec.get("type") in _BY_NAME and "name" in spec
    return spec if is_by_name else {}


def hub_keys(spec: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of a stored spec that choose files. Without a token or proxies, the library takes the environment's."""
    keys = {}
    for key in spec.keys() & HUB_KEYS:
        try:
            value = plain(spec[key], key)
        except InputError:
            if key not in ("token", "proxies"):
                raise
            continue
        if not withheld.masked_keys(value):
            keys[key] = value
    return keys


def data_spec(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """A stored config's `data.train` if that is one of this package's data sets, and otherwise nothing."""
    spec = config.get("data", {}).get("train")
    is_ours = isinstance(spec, Mapping) and str(spec.get("type")).startswith("huggingface_")
    return spec if is_ours else {}


def template_of(config: Mapping[str, Any]) -> str | None:
    """The chat template that the run's data set takes in place of its tokenizer's."""
    given = plain(data_spec(config).get("chat_template"), "chat_template")
    return template_text(given) if given else None


def transformers_models(model: nn.Module, place: str = "") -> Iterator[tuple[str, Any]]:
    """The outermost ones, each with its place."""
    while isinstance(model, Shell):
        model = model.original
    if any(cls.__name__ == "PreTrainedModel" for cls in type(model).__mro__):
        yield uncompiled(f"{place}.").removesuffix("."), model
        return
    for name, child in model.named_children():
        yield from transformers_models(child, f"{place}.{name}" if place else name)


def describe_start(start: Path, model: nn.Module, spec: Any, dataset: Any) -> None:
    """Write into the folder of a start. Training does not depend on it, so it goes on after a fault in here."""
    try:
        describe(start / FOLDER, model, spec, dataset)
        template = template_of(stored_config(start.parents[1]))
        if template and (start / FOLDER).is_dir():
            (start / FOLDER / TEMPLATE).write_text(template, encoding="utf-8")
    except Exception as error:
        log.warning(f"The run cannot describe its transformers model, so an export will build the model: {error!r}")


def describe(folder: Path, model: nn.Module, spec: Any, dataset: Any = None) -> None:
    found = list(transformers_models(model))
    if not found:
        return
    if (folder / _MODELS).is_file():
        shutil.rmtree(folder)
    models = [_describe_one(folder / str(i), *each, naming_spec(spec)) for i, each in enumerate(found)]
    tokenizer: Any = getattr(dataset, "processor", None) or getattr(dataset, "tokenizer", None)
    if hasattr(tokenizer, "save_pretrained"):
        tokenizer.save_pretrained(folder / TOKENIZER)
    listing = dataclasses.asdict(_Listing(time.time(), models))
    (folder / _MODELS).write_text(json.dumps(listing, indent=2) + "\n")


def described_in(run: Path, step: int) -> Path | None:
    """The folder of the latest start that may have led to this step."""
    starts = {}
    for path in run.glob(f"starts/step_*/{FOLDER}/{_MODELS}"):
        first = path.parents[1].name.removeprefix("step_")
        if first.isdigit() and int(first) <= step:
            starts[path.parent] = (int(first) < step, _listing(path.parent).written)
    return max(starts, key=starts.__getitem__, default=None)


def read_descriptions(folder: Path, spec: Any) -> list[Description]:
    if not (folder / _MODELS).is_file():
        return []
    models = _listing(folder).models
    return [Description(facts, folder / str(i), naming_spec(spec)) for i, facts in enumerate(models)]


def _listing(folder: Path) -> _Listing:
    path = folder / _MODELS
    try:
        return check_section(_Listing, read_json(path, MODEL_JSON), "description")
    except (InputError, ValueError, OSError) as error:
        raise InputError(f"{path} is not as zerotrain writes it. Remove {folder}, and try again. {error}") from None


def _describe_one(folder: Path, module: str, model: Any, spec: Mapping[str, Any]) -> Facts:
    folder.mkdir(parents=True, exist_ok=True)
    config = model.config
    config.to_json_file(folder / "config.json")
    if model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json")
    adapters = getattr(model, "peft_config", {})
    for settings in adapters.values():
        # The name may have come from the environment, whose values are not stored.
        nameless = copy.copy(settings)
        nameless.base_model_name_or_path = None
        nameless.save_pretrained(str(folder))
    origin = str(model.name_or_path or "")
    if origin and Path(origin).is_dir():
        origin = str(Path(origin).absolute())
    commit = getattr(config, "_commit_hash", None)
    base = _base_files(origin, spec or {"revision": commit}) if origin else None
    loaded_as = str(config.dtype or torch.float32).removeprefix("torch.")
    stored = base.stored_dtype() if base else None
    cls = _loadable_class(type(model))
    return Facts(
        module=module,
        architecture=cls.__name__,
        config_class=type(config).__name__,
        has_own_code=not cls.__module__.startswith("transformers."),
        origin=references.hide(origin, is_code=False),
        commit=commit,
        loaded_as=loaded_as,
        stored_as=str(stored).removeprefix("torch.") if stored else loaded_as,
        adapters=list(adapters),
        has_trainable=any(parameter.requires_grad for parameter in model.parameters()),
    )


def _loadable_class(cls: type) -> type:
    """The user's subclass, or an engine's, stands for the model that it derives from."""
    for each in cls.__mro__:
        if each.__name__.endswith("PreTrainedModel"):
            break
        if each.__module__.startswith(("transformers.models.", "transformers_modules.")):
            return each
    return cls


def _base_files(origin: str, spec: Mapping[str, Any]) -> BaseFiles:
    keys = hub_keys(spec)
    if Path(origin).expanduser().is_dir():
        keys.pop("revision", None)
    repository = Repository.from_keys({"name": origin, **keys}, "model")
    return BaseFiles(repository, plain(spec.get("variant"), "variant"), spec.get("use_safetensors"))


def plain(stored: Any, key: str) -> Any:
    """With the environment's present values in place of the references to them."""

    def resolved(leaf: Any, place: references.Place) -> Any:
        value = references.resolve(leaf, place)
        return value.plain if isinstance(value, references.Marked) else value

    return references.map_leaves(stored, resolved, ("model", key))
