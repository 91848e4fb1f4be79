"""A transformers model as a zerotrain model."""

import inspect
import logging
from collections.abc import Mapping
from typing import Any

import torch

from zerotrain.config.checking import suggestion
from zerotrain.errors import InputError
from zerotrain.integrations.huggingface.loading import load_pretrained, transformers_class
from zerotrain.integrations.shell import Shell

log = logging.getLogger(__name__)

_NO_LABEL = -100


class HuggingFaceModel(Shell):
    """A batch is a dict of the model's own arguments, labels among them.

    `architecture` is a transformers class, by default the one that was saved. `settings` change the model's config.
    """

    def __init__(self, name: str, architecture: str | None = None, pretrained: bool = True, **settings: Any) -> None:
        config, unknown = load_pretrained("AutoConfig", name, return_unused_kwargs=True, **settings)
        for key in settings.keys() & unknown.keys():
            raise InputError(f"Unknown key model.{key}. {suggestion(key, config.to_dict())}")
        architecture = architecture or next(iter(config.architectures or ()), None)
        if architecture is None:
            raise InputError(f'{name} names no architecture. Set model.architecture, such as "AutoModelForCausalLM".')
        if pretrained:
            model = _with_saved_weights(architecture, name, config)
        else:
            cls = transformers_class(architecture)
            model = (cls.from_config if hasattr(cls, "from_config") else cls._from_config)(config, dtype=torch.float32)
        super().__init__(model)
        # A cache of keys and values only costs memory here, and a recomputed block would fill it twice.
        self._fixed = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
        causal = transformers_class("MODEL_FOR_CAUSAL_LM_MAPPING")
        self._shifts_labels = type(config) in causal and isinstance(model, causal[type(config)])

    def forward(self, batch: Mapping[str, Any]) -> torch.Tensor:
        loss = self.predict(batch).get("loss")
        if loss is None:
            raise InputError(
                f"{type(self.original).__name__} gave no loss for a batch of {', '.join(batch)}. "
                'Samples need "labels", and model.architecture needs a head, as "AutoModelForCausalLM" has.'
            )
        return loss

    def predict(self, batch: Mapping[str, Any]) -> Any:
        """The model's own output, such as `.logits`."""
        return self.original(**{**self._fixed, **_arguments(batch)})

    def loss_weight(self, batch: Mapping[str, Any]) -> int:
        """The labelled tokens, or else the samples."""
        labels = _arguments(batch).get("labels")
        if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
            return len(next(iter(batch.values())))
        return int((labels[:, 1:] if self._shifts_labels else labels).ne(_NO_LABEL).sum())


def _arguments(batch: Any) -> Mapping[str, Any]:
    if not isinstance(batch, Mapping):
        raise InputError(
            f"A huggingface model takes samples that are dicts, such as dict(input_ids=..., labels=...), and the "
            f'batch is a {type(batch).__name__}. For text, use the data set "huggingface_text".'
        )
    return batch


def _with_saved_weights(architecture: str, name: str, config: Any) -> Any:
    arguments = {"dtype": torch.float32, "ignore_mismatched_sizes": True, "output_loading_info": True}
    # Otherwise the first eval() on a GPU fetches kernels from the hub, and swaps them in while the run goes on.
    model, report = load_pretrained(architecture, name, config=config, use_kernels=False, **arguments)
    if fresh := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        log.warning(
            f"{name} has no fitting weights for {len(fresh)} tensors, which start anew: {', '.join(fresh[:12])}"
        )
    return model
