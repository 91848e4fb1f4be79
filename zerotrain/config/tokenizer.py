"""A tokenizer that has the name of the run's Hugging Face model comes from the same files as that model."""

from typing import Any

# The arguments of `from_pretrained` that say which files are meant, how to fetch them, and whether their code may run.
HUB_KEYS = (
    "revision",
    "subfolder",
    "cache_dir",
    "token",
    "local_files_only",
    "force_download",
    "proxies",
    "trust_remote_code",
    "code_revision",
)
_TAKE_A_TOKENIZER = (
    "huggingface_text",
    "huggingface_chat",
    "huggingface_preferences",
    "huggingface_folder",
    "generated_text",
)
_MODELS = ("huggingface", "huggingface_dpo")


def with_models_tokenizer(spec: Any, model: Any) -> Any:
    """Call this just before `spec` is built. The result may hold a token, so it is not for storing."""
    if not isinstance(spec, dict) or spec["type"] not in _TAKE_A_TOKENIZER:
        return spec
    if not isinstance(model, dict) or model["type"] not in _MODELS or spec.get("tokenizer") != model.get("name"):
        return spec
    tokenizer = {key: model[key] for key in ("name", *HUB_KEYS) if key in model}
    return spec | {"tokenizer": tokenizer}
