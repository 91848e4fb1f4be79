"""Stage 3 on ColossalAI: Gemini, with one chunk per gate."""

import functools
from collections.abc import Callable
from typing import Any

import colossalai
import torch
from colossalai.zero import GeminiDDP, GeminiOptimizer
from torch import nn

from zerotrain.engines.colossalai.hybrid_adam import before_update, build_optimizer
from zerotrain.engines.contract import Adapter, Piece, Runs, Setup
from zerotrain.engines.gating.gates import Gate
from zerotrain.engines.transforms.precision import weight_dtype
from zerotrain.runtime import devices, ranks


def _chunk_runs(gate: Gate) -> Runs:
    """A gate's parameters lie end to end in its chunk, of which each rank holds an even share."""
    runs, (start, stop) = {}, ranks.even_share(gate.numel)
    for name, shape in gate.shapes.items():
        runs[name] = max(start, 0), max(stop, 0)
        start, stop = start - shape.numel(), stop - shape.numel()
    return runs


class _GateChunks(GeminiDDP):
    """Takes the gates one at a time, and works in fp32 too."""

    def __init__(self, setup: Setup, **arguments: Any) -> None:
        firsts = {id(next(iter(gate.own().values()))): gate for gate in setup.root.all_gates() if gate.shapes}
        self.__dict__.update(_setup=setup, _first_of=firsts)
        # Only the constructor insists on half precision.
        super().__init__(setup.root, mixed_precision=torch.bfloat16, **arguments)

    def _init_chunks(self, *args: Any, **kwargs: Any) -> None:
        self.mixed_precision = weight_dtype(self._setup.engine)
        super()._init_chunks(*args, **kwargs)

    def _preprocess_param(self, parameter: nn.Parameter) -> None:
        if gate := self._first_of.pop(id(parameter), None):
            self._setup.restore(gate, _chunk_runs(gate))
            # Chunks of one size would be part empty, and would mix neighbouring units.
            self.chunk_manager.dp_degree_chunk_size_dict[ranks.size()] = gate.numel + -gate.numel % ranks.size()
        super()._preprocess_param(parameter)

    def __del__(self) -> None:
        """The gradient hooks die with the parameters."""


def _freeing_safely(method: Callable[..., Any], chunk: Any, **arguments: Any) -> Any:
    """Gemini reads a chunk on its reduce stream and frees it, and another stream could reuse the memory meanwhile."""
    if chunk.is_gathered:
        chunk.cuda_global_chunk.record_stream(torch.cuda.current_stream())
    return method(chunk, **arguments)


class Gemini(Adapter):
    description = f"ColossalAI {colossalai.__version__}, Gemini"

    def __init__(self, setup: Setup) -> None:
        config = setup.engine
        self.optimizer = build_optimizer(setup)
        self.parameters = setup.root.all_parameters()
        self.module = setup.call_with_options(
            _GateChunks,
            setup=setup,
            chunk_config_dict={ranks.size(): {"chunk_size": ranks.size(), "keep_gathered": False}},
            enable_gradient_accumulation=config.accumulate > 1,
            offload_optim_frac=float(config.offload != "none"),
            offload_param_frac=float(config.offload == "all"),
            pin_memory=config.offload != "none" and devices.on_gpu(),
            # In fp32 the working weights can be their own masters.
            master_weights=config.half_weights or config.offload != "none",
            enable_async_reduce=setup.overlap,
            max_prefetch=int(setup.overlap),
        )
        self.chunks = self.module.chunk_manager
        self._wrap_optimizer()
        self._upcoming: list[Gate] = []
        if setup.overlap:
            # Gemini would prefetch by the order of the first step, whatever the model does later.
            self.module.gemini_manager.placement_policy.get_prefetch_chunks = self._chunks_to_prefetch
        if devices.on_gpu():
            for name in ("reduce_chunk", "release_chunk"):
                setattr(self.chunks, name, functools.partial(_freeing_safely, getattr(self.chunks, name)))
        # Gemini would follow each operation through a tensor subclass, which turns in-place operations into copies
        # and misses custom autograd functions. The gates tell it when parameters are needed instead.
        for parameter in self.parameters.values():
            parameter.__class__ = nn.Parameter
        for gate in setup.root.all_gates():
            if gate.shapes:
                gate.on_open, gate.on_close = self._gather, self._release

    def _wrap_optimizer(self) -> None:
        # Its bf16 mode is the one with no loss scaler of its own.
        dtype, self.module.mixed_precision = self.module.mixed_precision, torch.bfloat16
        order = [id(parameter) for group in self.optimizer.param_groups for parameter in group["params"]]
        self.wrapper = GeminiOptimizer(self.optimizer, self.module)
        self.module.mixed_precision = dtype
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        self.holders = {names[order[i]]: holder for i, holder in self.wrapper.id_to_fake_params.items()}

    def _chunks_to_prefetch(self, **_history: Any) -> list[Any]:
        return self.chunks.get_chunks([parameter for gate in self._upcoming for parameter in gate.own().values()])

    def _gather(self, gate: Gate) -> None:
        self._upcoming = gate.upcoming
        self.module.param_op_hook.pre_op(list(gate.own().values()))

    def _release(self, gate: Gate) -> None:
        self.module.param_op_hook.post_op(list(gate.own().values()))

    def forward(self, token: torch.Tensor, last: bool) -> torch.Tensor:
        # Gemini casts what it is given. The token is only a thread to pull, but its gradient must keep its type.
        self.module.mixed_precision, dtype = token.dtype, self.module.mixed_precision
        try:
            return self.module(token)
        finally:
            self.module.mixed_precision = dtype

    def backward(self, loss: torch.Tensor, last: bool) -> None:
        self.wrapper.backward(loss)

    def pieces(self) -> dict[str, Piece]:
        pieces = {}
        for name, holder in self.holders.items():
            chunk, (begin, end) = self.wrapper.param_to_chunk16[holder], self.wrapper.param_to_range[holder]
            master = chunk.paired_chunk if self.module.master_weights else chunk
            start = chunk.shard_begin + begin - chunk.tensors_info[self.parameters[name]].offset
            pieces[name] = Piece(start, master.payload[begin:end], holder)
        return pieces

    def gradients(self) -> dict[str, torch.Tensor]:
        gradients = {}
        for name, holder in self.holders.items():
            chunk, (begin, end) = self.wrapper.param_to_chunk16[holder], self.wrapper.param_to_range[holder]
            gradients[name] = (chunk if self.chunks.reuse_fp16_chunk else chunk.grad_chunk).payload[begin:end]
        return gradients

    def scale_gradients(self, factor: float, step_arguments: dict[str, Any]) -> None:
        # The gradients are still in half. fp16 would underflow, so the kernel divides; for bf16 it would not.
        if self.module.mixed_precision is torch.float16:
            step_arguments["div_scale"] = 1 / factor
        else:
            super().scale_gradients(factor, step_arguments)

    def update(self) -> None:
        before_update(self.optimizer)
        self.wrapper.step()
        # Without master weights Gemini leaves these as views of its shards, which the next pass replaces with copies.
        for holder in self.holders.values():
            holder.data = holder.new_empty(0)

    def discard(self) -> None:
        self.chunks.accumulating_grads = False
        # The gradients may have been written over the working weights.
        self.refresh()

    def refresh(self) -> None:
        if self.module.master_weights:
            for chunk in self.wrapper.chunk16_set:
                self.chunks.move_chunk(chunk, self.module.grads_device[chunk.get_tensors()[0]])
                chunk.optim_update()
