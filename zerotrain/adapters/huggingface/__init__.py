"""Models and tokenizers from Hugging Face's transformers, by name or from a folder."""

from zerotrain.adapters.huggingface.model import HuggingFaceModel
from zerotrain.adapters.huggingface.pretrained_folder import PretrainedFolder
from zerotrain.adapters.huggingface.text import TokenisedText

__all__ = ["HuggingFaceModel", "PretrainedFolder", "TokenisedText"]
