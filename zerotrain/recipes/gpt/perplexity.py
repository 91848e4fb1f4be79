"""Perplexity over all tokens."""

import math
from typing import Any

import torch


class Perplexity:
    """For a model whose `predict` gives each token's negative log-likelihood."""

    def process(self, predictions: torch.Tensor, batch: Any) -> list[tuple[float, int]]:
        return [(float(sample.double().sum()), len(sample)) for sample in predictions]

    def compute(self, records: list[tuple[float, int]]) -> dict[str, float]:
        loss = sum(total for total, _ in records) / sum(tokens for _, tokens in records)
        return {"loss": loss, "perplexity": math.exp(loss)}
