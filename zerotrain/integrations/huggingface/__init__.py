"""Models and tokenizers from Hugging Face's transformers, by name or from a folder."""

from zerotrain.integrations.huggingface.model import HuggingFaceModel
from zerotrain.integrations.huggingface.pretrained_folder import PretrainedFolder
from zerotrain.integrations.huggingface.text import TokenisedText

__all__ = ["HuggingFaceModel", "PretrainedFolder", "TokenisedText"]
