"""Makes a transformers model from the keys of `model`. Each key of `from_pretrained` takes effect, or is refused."""

import copy
import inspect
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal
from unittest import mock

import torch
from torch import nn

from zerotrain.config.checking import check_section
from zerotrain.config.hints import Count
from zerotrain.config.tokenizer import HUB_KEYS
from zerotrain.engine.gating.sharded_init import from_mapped_files
from zerotrain.errors import InputError, require
from zerotrain.integrations.huggingface import planned
from zerotrain.integrations.huggingface.base_files import BaseFiles
from zerotrain.integrations.huggingface.coding import InStretches
from zerotrain.integrations.huggingface.repository import Repository, transformers_class
from zerotrain.memory.dummy_weights import is_planning, meta_parameters
from zerotrain.tensors.widened import HALF_TYPES
from zerotrain.utils.phrases import many, some
from zerotrain.utils.spelling import suggestion
from zerotrain.weights.float8 import scale_names

log = logging.getLogger(__name__)

_PLACED = "The engine places the weights. See engine.zero and engine.offload."
_QUANTISED = "For a base in few bits, set model.quantization_config, such as dict(load_in_4bit=True)."
_OWN_CODE = "The model runs its own torch code, with no kernels from the hub."
_REFUSED = {
    **dict.fromkeys(["device_map", "max_memory", "offload_folder", "low_cpu_mem_usage", "tp_plan", "tp_size"], _PLACED),
    **dict.fromkeys(["load_in_4bit", "load_in_8bit", "gguf_file"], _QUANTISED),
    **dict.fromkeys(["use_kernels", "kernel_config"], _OWN_CODE),
}
_LABEL_KEYS = {"num_labels", "id2label", "label2id"}
_TAKE_WHAT_FITS = "To take only what fits, set model.pretrained=False and give the folder to --finetune."


@dataclass(frozen=True)
class WeightKeys:
    """The keys of `model` that say how the saved weights are taken."""

    dtype: Literal["float32", "bfloat16", "float16", "auto"] = "float32"
    variant: str | None = None
    use_safetensors: bool | None = None
    ignore_mismatched_sizes: bool = False
    resize_token_embeddings: Count | None = None
    quantization_config: dict[str, Any] | None = None


@dataclass(frozen=True)
class Loaded:
    model: Any
    repository: Repository
    keys: WeightKeys
    # The weights that the files lacked, and those that have got another number of tokens.
    fresh: list[str]
    resized: list[str]


def load_model(name: str, architecture: str | None, pretrained: bool, settings: Mapping[str, Any]) -> Loaded:
    """`settings` are the keys of the repository and of the weights, and changes to the model's config."""
    refused = [f"model.{key} cannot take effect. {_REFUSED[key]}" for key in _REFUSED if settings.get(key)]
    if refused:
        raise InputError("\n".join(refused))
    changes = {key: value for key, value in settings.items() if key not in _REFUSED}
    repository = Repository.from_keys({"name": name} | _take(changes, HUB_KEYS), "model")
    keys = _weight_keys(changes)
    saved = _config(repository, {})
    _check_inner_keys(saved, changes, "model")
    config = _config(repository, changes)
    architecture = _architecture(repository, config, architecture)
    fresh: list[str] = []
    if is_planning():
        model = _without_weights(repository, architecture, config, keys, pretrained)
    elif pretrained:
        model, fresh = _with_saved_vocabulary(repository, architecture, saved, keys, changes)
    else:
        model = _with_random_weights(repository, architecture, config, keys)
    tokens = keys.resize_token_embeddings
    if pretrained and not tokens:
        tokens = changes.get("vocab_size")
    resized = _resize(model, tokens)
    _widen_buffers(model)
    return Loaded(model, repository, keys, fresh, resized)


def _take(settings: dict[str, Any], keys: Any) -> dict[str, Any]:
    taken = {key: settings.pop(key) for key in keys if key in settings}
    return {key: value for key, value in taken.items() if value is not None}


def _weight_keys(settings: dict[str, Any]) -> WeightKeys:
    given = _take(settings, [item.name for item in fields(WeightKeys)])
    # transformers takes both names.
    torch_dtype = settings.pop("torch_dtype", None)
    if torch_dtype:
        given.setdefault("dtype", torch_dtype)
    if "dtype" in given:
        given["dtype"] = str(given["dtype"]).removeprefix("torch.")
    if "quantization_config" in given:
        given["quantization_config"] = _bitsandbytes_keys(given["quantization_config"])
    keys = check_section(WeightKeys, given, "model")
    if keys.resize_token_embeddings and "vocab_size" in settings:
        raise InputError("Set at most one of model.vocab_size and model.resize_token_embeddings.")
    return keys


def _bitsandbytes_keys(given: Any) -> Any:
    """The arguments of BitsAndBytesConfig, checked, since it passes over those that it does not know."""
    if hasattr(given, "to_dict"):
        given = given.to_dict()
    if not isinstance(given, Mapping):
        return given
    keys = {key: value for key, value in given.items() if not key.startswith("_")}
    method = keys.pop("quant_method", "bitsandbytes")
    if method != "bitsandbytes":
        raise InputError(f"model.quantization_config is for {method}, and only bitsandbytes trains. {_QUANTISED}")
    config_class = transformers_class("BitsAndBytesConfig")
    known = [name for name in inspect.signature(config_class).parameters if name != "kwargs"]
    for key in keys:
        if key not in known:
            raise InputError(f"Unknown key model.quantization_config.{key}. {suggestion(key, known)}")
    if not (keys.get("load_in_4bit") or keys.get("load_in_8bit")):
        raise InputError("model.quantization_config needs load_in_4bit=True or load_in_8bit=True.")
    if keys.get("bnb_4bit_quant_type", "fp4") not in ("fp4", "nf4"):
        raise InputError('model.quantization_config.bnb_4bit_quant_type must be "nf4" or "fp4".')
    # It only says as which type the codes pose, for trainers that cannot shard bytes.
    keys.pop("bnb_4bit_quant_storage", None)
    require("bitsandbytes", "quantised")
    try:
        config_class(**keys)
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"model.quantization_config: {error}") from None
    return keys


def _config(repository: Repository, changes: Mapping[str, Any]) -> Any:
    config, unknown = repository.load("AutoConfig", return_unused_kwargs=True, **changes)
    known = [*config.to_dict(), *HUB_KEYS, *(item.name for item in fields(WeightKeys))]
    for key in changes:
        if key in unknown:
            raise InputError(f"Unknown key model.{key}. {suggestion(key, known)}")
    return config


def _check_inner_keys(config: Any, changes: Mapping[str, Any], place: str) -> None:
    """The library takes any key for a config inside a config, such as `text_config`."""
    for name, inner_changes in changes.items():
        inner = getattr(config, name, None)
        if not isinstance(inner, transformers_class("PreTrainedConfig")) or not isinstance(inner_changes, Mapping):
            continue
        if inner_changes.get("model_type", inner.model_type) != inner.model_type:
            continue
        for key in inner_changes:
            if not hasattr(inner, key) and not hasattr(inner, f"_{key}"):
                raise InputError(f"Unknown key {place}.{name}.{key}. {suggestion(key, inner.to_dict())}")
        _check_inner_keys(inner, inner_changes, f"{place}.{name}")


def _architecture(repository: Repository, config: Any, given: str | None) -> str:
    """The name of a class of transformers. A class in the repository's own code is reached through its Auto class."""
    architecture = given or next(iter(config.architectures or ()), None)
    if architecture is None:
        raise InputError(
            f'{repository.name} names no architecture. Set model.architecture, such as "AutoModelForCausalLM".'
        )
    for auto_class, reference in getattr(config, "auto_map", {}).items():
        if str(reference).endswith(f".{architecture}"):
            if repository.trust_remote_code:
                return auto_class
            if not hasattr(require("transformers", "huggingface"), architecture):
                raise repository.needs_trust()
    return architecture


def _with_random_weights(repository: Repository, architecture: str, config: Any, keys: WeightKeys) -> Any:
    if keys.quantization_config:
        raise InputError("model.quantization_config codes saved weights. Leave it out, or set model.pretrained=True.")
    vars(config).pop("quantization_config", None)
    saved_dtype = config.dtype or torch.float32
    dtype = saved_dtype if keys.dtype == "auto" else getattr(torch, keys.dtype)
    reference = getattr(config, "auto_map", {}).get(architecture)
    if reference and repository.trust_remote_code:
        # `from_config` would look for the code without the keys that choose the files.
        cls = repository.own_class(reference)
        cls.register_for_auto_class(architecture)
    else:
        cls = transformers_class(architecture)
    if hasattr(cls, "from_config"):
        return cls.from_config(config, dtype=dtype, trust_remote_code=False)
    return cls._from_config(config, dtype=dtype)


def _without_weights(repository: Repository, architecture: str, config: Any, keys: WeightKeys, pretrained: bool) -> Any:
    """For the planner: meta parameters, in the types in which the real run would find them."""
    if not pretrained:
        with meta_parameters():
            return _with_random_weights(repository, architecture, config, keys)
    if keys.quantization_config:
        _check_same_codes(repository, config, keys.quantization_config)
    quantisation = getattr(config, "quantization_config", None) or keys.quantization_config or {}
    codes = planned.codes_of(repository, quantisation)
    stored = BaseFiles(repository, keys.variant, keys.use_safetensors).stored_dtype()
    config.dtype = config.dtype or stored
    # The padding token may be one of those that are yet to be added.
    if keys.resize_token_embeddings and _is_past(getattr(config, "pad_token_id", None), config.vocab_size):
        config.pad_token_id = None
    with meta_parameters():
        model = _with_random_weights(repository, architecture, config, replace(keys, quantization_config=None))
    if quantisation.get("quant_method") != "fp8":
        planned.narrow(model, stored)
    if codes:
        planned.mark_coded_layers(model, codes, copy.copy(quantisation.get("llm_int8_skip_modules")))
    # As `from_pretrained` leaves it.
    return model.eval()


def _with_saved_vocabulary(
    repository: Repository, architecture: str, saved: Any, keys: WeightKeys, changes: Mapping[str, Any]
) -> tuple[Any, list[str]]:
    """The model with the tokens that were saved, if it has an embedding of them, and the weights that start anew."""
    tokens = getattr(saved.get_text_config(), "vocab_size", None)
    if tokens and (keys.resize_token_embeddings or changes.get("vocab_size", tokens) != tokens):
        # A new token may be the one that pads, for which the saved embedding has no row.
        later = {key: value for key, value in changes.items() if key.endswith("_token_id") and _is_past(value, tokens)}
        first = {key: value for key, value in changes.items() if key != "vocab_size" and key not in later}
        model, report = _read(repository, architecture, _config(repository, first), keys)
        if _token_embedding(model) is not None:
            for key, value in later.items():
                setattr(model.config, key, value)
            return model, _fresh(model, report, saved, keys, first)
    model, report = _read(repository, architecture, _config(repository, changes), keys)
    return model, _fresh(model, report, saved, keys, changes)


def _is_past(token: Any, count: int) -> bool:
    return isinstance(token, int) and token >= count


def _read(repository: Repository, architecture: str, config: Any, keys: WeightKeys) -> tuple[Any, dict[str, Any]]:
    arguments = {
        "config": _dequantising(config),
        "dtype": "auto" if keys.dtype == "auto" else getattr(torch, keys.dtype),
        "variant": keys.variant,
        "use_safetensors": keys.use_safetensors,
        # `_fresh` judges them, and can name a way out.
        "ignore_mismatched_sizes": True,
        "output_loading_info": True,
        # Otherwise the first eval() on a GPU fetches kernels from the hub, and swaps them in while the run goes on.
        "use_kernels": False,
    }
    if keys.quantization_config:
        _check_same_codes(repository, config, keys.quantization_config)
        arguments["quantization_config"] = transformers_class("BitsAndBytesConfig")(**keys.quantization_config)
    # The library's own threads would each read whole tensors, out of the engine's sight.
    with from_mapped_files(), InStretches(), mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"):
        model, report = repository.load(architecture, **arguments)
    for name, _ in model.named_parameters():
        scale = next((key for key in scale_names(name) if key in report["unexpected_keys"]), None)
        if scale:
            raise InputError(
                f"{repository.name} holds {scale}, and its config.json does not tell transformers to apply it. "
                "Set model.pretrained=False and give the folder to --finetune, which applies float8 scales."
            )
    return model, report


def _check_same_codes(repository: Repository, config: Any, asked: Mapping[str, Any]) -> None:
    """The library would keep the folder's own settings."""
    saved = getattr(config, "quantization_config", None) or asked
    for key, value in asked.items():
        if str(saved.get(key)).removeprefix("torch.") != str(value).removeprefix("torch."):
            raise InputError(
                f"{repository.name} is already quantised, with {key}={saved.get(key)!r}. "
                "Leave out model.quantization_config, or name a model that is not quantised."
            )


def _dequantising(config: Any) -> Any:
    """On a GPU, the library would keep float8 weights in layers that cannot train."""
    quantisation = getattr(config, "quantization_config", None)
    if isinstance(quantisation, dict) and quantisation.get("quant_method") == "fp8":
        config = copy.deepcopy(config)
        config.quantization_config["dequantize"] = True
    return config


def _fresh(
    model: Any, report: Mapping[str, Any], saved: Any, keys: WeightKeys, changes: Mapping[str, Any]
) -> list[str]:
    """The weights that start anew. A head may, but the body only as far as the user has asked for it."""
    name = model.config.name_or_path
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    body = [key for key, _ in model.named_parameters() if key.startswith(prefix)]
    reshaped = [
        f"{key} (saved {list(before)}, now {list(now)})"
        for key, before, now in sorted(report["mismatched_keys"])
        if key in body and not _follows_labels(before, now, saved.num_labels, model.config.num_labels)
    ]
    if reshaped and not keys.ignore_mismatched_sizes:
        raise InputError(
            f"{name} holds trained weights of another shape, which would be lost: {some(reshaped, 4)}. Keep the saved "
            "sizes, or for more tokens use model.resize_token_embeddings. To draw these weights anew, set "
            "model.ignore_mismatched_sizes=True."
        )
    missing = [key for key in body if key in report["missing_keys"]]
    in_blocks = [key for key in missing if re.search(r"\.\d+\.", key)]
    is_as_saved = changes.keys() <= _LABEL_KEYS and type(model).__name__ in (saved.architectures or ())
    is_another_model = len(missing) == len(body) or (2 * len(missing) > len(body) and report["unexpected_keys"])
    if missing and (is_another_model or (in_blocks and is_as_saved)):
        raise InputError(
            f"{name} lacks {len(missing)} of the {len(body)} weights in the body of {type(model).__name__}: "
            f"{some(missing, 4)}. Check model.architecture and the files. {_TAKE_WHAT_FITS}"
        )
    fresh = sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])])
    if fresh:
        log.warning(f"{name} has no fitting weights for {many(len(fresh), 'tensor')}, which start anew: {some(fresh)}")
    return fresh


def _follows_labels(before: torch.Size, now: torch.Size, labels_before: int, labels_now: int) -> bool:
    """Detectors have layers for their classes inside the body, some with one more row for the background."""
    return len(before) == len(now) and all(
        old == new or new - old == labels_now - labels_before or old * labels_now == new * labels_before
        for old, new in zip(before, now, strict=True)
    )


def _token_embedding(model: Any) -> nn.Embedding | None:
    try:
        embedding = model.get_input_embeddings()
    except NotImplementedError:
        return None
    return embedding if isinstance(embedding, nn.Embedding) else None


def _resize(model: Any, tokens: int | None) -> list[str]:
    """Give the model so many tokens, keeping the rows that it has. Return the weights that this changed."""
    embedding = _token_embedding(model) if tokens else None
    if embedding is None:
        if tokens and tokens != getattr(model.config, "vocab_size", None):
            raise InputError(f"model.resize_token_embeddings: {type(model).__name__} has no embedding of tokens.")
        return []
    if tokens == embedding.num_embeddings:
        return []
    before = {name: parameter.shape for name, parameter in model.named_parameters()}
    # The new rows start at the mean of the others, which a plan has no values for.
    model.resize_token_embeddings(tokens, mean_resizing=not is_planning())
    return [name for name, parameter in model.named_parameters() if parameter.shape != before.get(name)]


def _widen_buffers(model: nn.Module) -> None:
    """Buffers must suit the weights, which compute in fp32."""
    for buffer in model.buffers():
        if buffer.dtype in HALF_TYPES:
            buffer.data = buffer.data.float()
