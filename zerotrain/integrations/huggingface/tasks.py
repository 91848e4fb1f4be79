"""Tells a model's kind of head from what transformers says about it, and whether weighting its parts is exact."""

import inspect
import re
from typing import Any

from zerotrain.integrations.huggingface import heads
from zerotrain.integrations.huggingface.heads import Head, Labels

_GENERATING = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT")
_CHOOSING = ("MASKED_LM", "TOKEN_CLASSIFICATION", "MULTIPLE_CHOICE", "NEXT_SENTENCE_PREDICTION", "AUDIO_XVECTOR")
_CLASSIFYING = ("SEQUENCE_CLASSIFICATION", "IMAGE_CLASSIFICATION", "VIDEO_CLASSIFICATION", "AUDIO_CLASSIFICATION")
# Keys of the library's LOSS_MAPPING. Many models share each of these functions.
_SOFTMAX_MATCHING = ("ForObjectDetection", "ForSegmentation")
_FOCAL_MATCHING = ("DeformableDetrForObjectDetection", "ConditionalDetrForSegmentation", "RTDetrForObjectDetection")
# Config keys that make a sample's loss depend on the others in its batch.
_COUPLING = {
    "output_router_logits": "its load-balancing loss is taken over each part alone (output_router_logits)",
    "num_denoising": "its denoising queries are laid out by the fullest image of each part (num_denoising)",
    "contrastive_temperature": "its contrastive term compares each sample only with those in the same part",
}
_CONTRASTIVE = "its contrastive loss compares each sample only with those in the same part"


def head_of(model: Any) -> tuple[Head, str | None]:
    """The head, and the reason if its parts may not add up to the joined batch."""
    head = _known_head(model)
    configs = (model.config, model.config.get_text_config())
    reasons = [reason for key, reason in _COUPLING.items() if any(getattr(c, key, None) for c in configs)]
    if head is None:
        head = heads.Unknown()
        if takes(model, "return_loss") and not takes(model, "labels") and hasattr(model, "logit_scale"):
            reasons.append(_CONTRASTIVE)
    return head, next(iter(reasons), None)


def generates(model: Any) -> bool:
    return _serves(model, *_GENERATING)


def classifies_texts(model: Any) -> bool:
    return _serves(model, "SEQUENCE_CLASSIFICATION")


def takes(model: Any, name: str) -> bool:
    return name in inspect.signature(model.forward).parameters


def _known_head(model: Any) -> Head | None:
    config = model.config
    if _serves(model, "CTC"):
        return heads.Summed() if getattr(config, "ctc_loss_reduction", None) == "sum" else Head()
    if _serves(model, *_GENERATING):
        return Labels(shifted=_shifts_labels(model))
    if _serves(model, *_CHOOSING):
        return Labels()
    if _serves(model, *_CLASSIFYING):
        regression = config.num_labels == 1 or getattr(config, "problem_type", None) == "regression"
        return Labels(None if regression else heads.NO_LABEL)
    if _serves(model, "QUESTION_ANSWERING", "DOCUMENT_QUESTION_ANSWERING") and takes(model, "start_positions"):
        return heads.Spans()
    if _serves(model, "AUDIO_FRAME_CLASSIFICATION"):
        return heads.Frames()
    if _serves(model, "SEMANTIC_SEGMENTATION"):
        ignored = getattr(config, "semantic_loss_ignore_index", getattr(config, "loss_ignore_index", 255))
        # With one class, ignored pixels add nothing to the loss but still count in its mean.
        return Labels(ignored if config.num_labels > 1 else None)
    if _serves(model, "MASKED_IMAGE_MODELING"):
        return heads.MaskedPatches()
    if _serves(model, "PRETRAINING") and takes(model, "noise") and hasattr(config, "mask_ratio"):
        # A masked autoencoder hides the same number of patches in every image.
        return Head()
    if _uses_loss(model, *_SOFTMAX_MATCHING) and hasattr(config, "eos_coefficient"):
        return heads.BoxQueries(config)
    if _uses_loss(model, *_FOCAL_MATCHING):
        return heads.Objects()
    if takes(model, "mask_labels") and hasattr(model, "criterion") and hasattr(config, "no_object_weight"):
        return heads.MaskQueries(config, model.criterion)
    return None


def _serves(model: Any, *tasks: str) -> bool:
    # The tables of names, unlike those of classes, import no other model.
    from transformers.models.auto import modeling_auto

    tables = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES", {}) for task in tasks]
    entries = [entry for table in tables for entry in table.values()]
    name = type(model).__name__
    # An entry is the name of one class, or those of several.
    return any(name == entry if isinstance(entry, str) else name in entry for entry in entries)


def _uses_loss(model: Any, *loss_types: str) -> bool:
    from transformers.loss.loss_utils import LOSS_MAPPING

    return LOSS_MAPPING.get(model.loss_type) in [LOSS_MAPPING[name] for name in loss_types if name in LOSS_MAPPING]


def _shifts_labels(model: Any) -> bool:
    """Some causal models expect labels that are shifted already, and nothing but their code tells them apart."""
    if getattr(model.config, "is_encoder_decoder", False) or not _serves(model, *_GENERATING):
        return False
    try:
        source = inspect.getsource(type(model).forward)
    except OSError:
        return True
    drops_first_label = re.search(r"labels\[(\.\.\.|:), 1:", source) is not None
    has_own_loss = re.search(r"CrossEntropyLoss\(|cross_entropy\(", source) is not None
    return drops_first_label or not has_own_loss
