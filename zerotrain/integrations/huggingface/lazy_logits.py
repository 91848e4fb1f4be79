"""Lets a language model's own code take its loss, without computing all of its logits.

The output layer returns a stand-in, which follows what the model then does: reshaping, dropping positions, scaling and
capping. When the stand-in reaches a cross-entropy, that is taken in chunks. Anything else gets the real logits.
"""

import contextlib
import inspect
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from zerotrain.logits import SMALL_VOCABULARY, Step, Targets, after_steps, linear_cross_entropy
from zerotrain.torch_internals import tree_map_only

log = logging.getLogger(__name__)


class OutputLayer:
    """The `forward` of a model's output layer. The layer is called again for the loss, so a sharded one is gathered."""

    def __init__(self, layer: nn.Linear) -> None:
        self.layer = layer
        self.defers = False
        self.has_warned = False

    def __call__(self, hidden: Tensor, targets: Targets | None = None, now: bool = False) -> Any:
        if targets is not None:
            return linear_cross_entropy(hidden, self.layer.weight, self.layer.bias, targets)
        if self.defers and not now:
            return Logits(self, hidden, ())
        return nn.Linear.forward(self.layer, hidden)

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        # A compiler cannot follow the stand-in.
        self.defers = not torch.compiler.is_compiling()
        try:
            yield
        finally:
            self.defers = False


def defer_logits(model: Any) -> OutputLayer | None:
    layer = model.get_output_embeddings()
    if type(layer) is not nn.Linear or layer.out_features <= SMALL_VOCABULARY:
        return None
    output = OutputLayer(layer)
    layer.forward = output  # type: ignore[method-assign, assignment]
    return output


class Logits:
    """Stands for the output layer's result on `hidden`, after `steps`."""

    def __init__(self, source: OutputLayer, hidden: Tensor, steps: tuple[Step, ...]) -> None:
        self._source = source
        self._hidden = hidden
        self._steps = steps
        self._computed = list[Tensor]()
        self.shape = torch.Size([*hidden.shape[:-1], source.layer.out_features])
        self.device = hidden.device
        self.ndim = hidden.ndim

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def contiguous(self) -> Any:
        return self

    def view(self, *shape: Any) -> Any:
        lengths = shape[0] if isinstance(shape[0], tuple | list) else shape
        if self._computed or lengths[-1] != self.shape[-1]:
            return self._real("view").reshape(*shape)
        return Logits(self._source, self._hidden.reshape(*lengths[:-1], self._hidden.shape[-1]), self._steps)

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        reaches_last_axis = len(parts) == self.ndim or any(part is ... for part in parts)
        last = parts[-1] if reaches_last_axis else slice(None)
        are_slices = all(isinstance(part, slice) or part is ... for part in parts)
        if self._computed or not are_slices or last not in (..., slice(None)):
            return self._real("indexing")[index]
        return Logits(self._source, self._hidden[index], self._steps)

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, int | float):
            return self._then(other)
        return self._real("*") * other

    def __truediv__(self, other: Any) -> Any:
        if isinstance(other, int | float):
            return self._then(1 / other)
        return self._real("/") / other

    def to(self, *args: Any, **kwargs: Any) -> Any:
        target = self._hidden.new_empty(0, dtype=torch.float32).to(*args, **kwargs)
        is_same = target.device == self.device and target.dtype == torch.float32
        if is_same and not self._computed:
            return self
        return self._real("to").to(*args, **kwargs)

    def float(self) -> Any:
        return self.to(torch.float32)

    reshape = view
    __rmul__ = __mul__

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = args[0] if args else None
        kwargs = kwargs or {}
        if isinstance(first, cls) and func is torch.tanh and not kwargs:
            return first._then("tanh")
        if isinstance(first, cls) and func is F.cross_entropy and not first._computed and first.ndim == 2:
            given = inspect.signature(func).bind(*args, **kwargs).arguments
            if _is_plain_cross_entropy(given) and given["target"].shape == first.shape[:1]:
                targets = Targets(given["target"], given["ignore_index"], given["reduction"], first._steps)
                return first._source.layer(first._hidden, targets)
        args, kwargs = tree_map_only(cls, lambda logits: logits._real(func.__name__), (args, kwargs))
        return func(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self._real(name), name)

    def _then(self, step: Step) -> Any:
        if self._computed:
            return after_steps(self._computed[0], [step])
        return Logits(self._source, self._hidden, (*self._steps, step))

    def _real(self, use: str) -> Tensor:
        if not self._source.has_warned:
            self._source.has_warned = True
            log.warning(f"The model uses its logits for more than a cross-entropy ({use}), so it holds all of them.")
        if not self._computed:
            self._computed.append(after_steps(self._source.layer(self._hidden, now=True), self._steps))
        return self._computed[0]


def _is_plain_cross_entropy(given: Mapping[str, Any]) -> bool:
    if given["label_smoothing"]:
        return False
    return all(given[key] is None for key in ("weight", "size_average", "reduce"))


def _on_real_logits(name: str) -> Any:
    return lambda self, *args: getattr(self._real(name), name)(*args)


for _name in "add radd iadd sub rsub isub rtruediv neg pow matmul eq ne lt le gt ge len setitem".split():  # noqa: SIM905
    setattr(Logits, f"__{_name}__", _on_real_logits(f"__{_name}__"))
