"""A compact decoder-only transformer: the model on which sharding shows."""

from zerotrain.recipes.gpt.data import SyntheticTokens, TextFile
from zerotrain.recipes.gpt.model import GPT
from zerotrain.recipes.gpt.perplexity import Perplexity

__all__ = ["GPT", "Perplexity", "SyntheticTokens", "TextFile"]
