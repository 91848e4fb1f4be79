"""How much an operator takes on at a time."""

import torch

# A CPU wants a chunk in its cache, and a GPU wants few launches.
CPU_CHUNK, GPU_CHUNK = 2**17, 2**25
# A matrix product of fewer rows spends its time on reading the weights.
FEWEST_ROWS = 1024


def chunk_values(device: torch.device) -> int:
    return CPU_CHUNK if device.type == "cpu" else GPU_CHUNK


def rows_per_chunk(width: int, device: torch.device) -> int:
    return max(chunk_values(device) // width, FEWEST_ROWS)
