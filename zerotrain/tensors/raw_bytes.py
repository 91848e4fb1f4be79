"""A tensor's bytes, to write or to hash."""

import numpy as np
import torch


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """With no copy of a dense host tensor."""
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    # One element counts as contiguous whatever its stride, and a view as bytes needs the stride 1.
    as_bytes = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
    if type(as_bytes) is not torch.Tensor:
        # This refuses a subclass with no memory of its own, of which DLPack would give other bytes.
        return as_bytes.numpy().data
    # `Tensor.numpy` would mark the memory, and each later step would then search such a weight for writes.
    return np.from_dlpack(as_bytes).data
