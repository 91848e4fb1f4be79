"""Lets an engine hold the layers that bitsandbytes has quantised. Import it only for a model that has some.

Such a layer keeps its scales beside its parameter, and its codes in the autograd graph, both out of an engine's sight.
So the codes and the scales become two plain frozen parameters, which the backward pass asks for again. The arithmetic
stays the library's own.
"""

import copy
from typing import Any

import bitsandbytes as bnb
import torch
from torch import Tensor, nn

from zerotrain.engine.gating.proxy import ParameterProxy
from zerotrain.engine.model.checks import SCALES, is_quantised
from zerotrain.errors import InputError
from zerotrain.runtime import devices
from zerotrain.torch_internals import SAVE_TO_STATE_DICT, never_compiled


def hold_codes(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if any(getattr(module, "use_dora", {}).values()) and any(map(is_quantised, module.parameters())):
            raise InputError(f"{name} is DoRA on a quantised layer, which is not supported. Set use_dora=False.")
        if any(map(is_quantised, module.parameters(recurse=False))):
            _convert(name, module)


def give_back(model: nn.Module) -> None:
    """Once the engine has closed. A layer whose codes have gone with it stays as it is."""
    for module in model.modules():
        if isinstance(module, _Coded) and not isinstance(module.weight, ParameterProxy):
            module.give_back()


def _convert(name: str, layer: Any) -> None:
    kinds: tuple[type[_Coded], ...] = (_FourBits, _EightBits)
    coded = next((kind for kind in kinds if kind.library_class is type(layer)), None)
    if coded is None:
        raise InputError(
            f"{name} is a {type(layer).__name__}. Of the layers of bitsandbytes, Linear4bit and Linear8bitLt are "
            "supported. Leave this one unquantised."
        )
    if layer.weight.requires_grad or coded.scales_of(layer) is None:
        raise InputError(
            f"{name} has not been quantised yet. Call .to(device) on the model before you hand it over, and give "
            "Linear8bitLt has_fp16_weights=False."
        )
    layer.__class__ = coded
    layer.take()


class _Coded(nn.Module):
    """What the two kinds share. The scales are kept as bytes, so that no engine rounds them."""

    weight: Any
    bias: Any
    library_class: type

    @staticmethod
    def scales_of(layer: Any) -> Tensor | None:
        raise NotImplementedError

    def set_scales(self, scales: Tensor | None) -> None:
        """Where the library looks for them."""
        raise NotImplementedError

    def product(self, inputs: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    def decoded(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    def take(self) -> None:
        scales = self.scales_of(self)
        assert scales is not None
        self.set_scales(None)
        codes = self.weight
        self._as_built = type(codes), dict(vars(codes)), codes.dtype, scales.dtype
        codes.__class__ = nn.Parameter
        vars(codes).clear()
        if codes.is_floating_point():
            codes.data = codes.data.view(torch.uint8)
        self.register_parameter(SCALES, nn.Parameter(scales.view(torch.uint8), requires_grad=False))

    def give_back(self) -> None:
        codes_class, attributes, dtype, _ = self._as_built
        codes = self.weight
        codes.data = codes.data.view(dtype)
        codes.__class__ = codes_class
        vars(codes).update(attributes)
        self.set_scales(self._as_numbers(getattr(self, SCALES)))
        delattr(self, SCALES)
        del self._as_built
        self.__class__ = self.library_class

    def _as_numbers(self, scales: Tensor) -> Tensor:
        # In an engine's buffer they may begin at any byte.
        return torch.detach(scales).clone().view(self._as_built[-1])

    @never_compiled
    def _multiply(self, inputs: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(inputs.dtype)
        return _CodedProduct.apply(inputs, self.weight, getattr(self, SCALES), bias, self)


# The library's own would add entries that are no parameters.
setattr(_Coded, SAVE_TO_STATE_DICT, getattr(nn.Module, SAVE_TO_STATE_DICT))


class _FourBits(_Coded, bnb.nn.Linear4bit):
    library_class = bnb.nn.Linear4bit

    @staticmethod
    def scales_of(layer: Any) -> Tensor | None:
        layer.quant_state = layer.weight.quant_state or layer.quant_state
        return layer.quant_state and layer.quant_state.absmax

    def set_scales(self, scales: Tensor | None) -> None:
        if scales is None:
            self.quant_state.to(devices.current())
        self.quant_state.absmax = scales

    def forward(self, x: Tensor) -> Tensor:
        if not self.compute_type_is_set:
            self.set_compute_type(x)
            self.compute_type_is_set = True
        return self._multiply(x.to(self.compute_dtype or x.dtype)).to(x.dtype)

    def product(self, inputs: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
        return bnb.matmul_4bit(inputs, codes.t(), bias=bias, quant_state=self._state_with(scales))

    def decoded(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        return bnb.functional.dequantize_4bit(codes, self._state_with(scales)).to(dtype)

    def _state_with(self, scales: Tensor) -> Any:
        state = copy.copy(self.quant_state)
        state.absmax = self._as_numbers(scales)
        return state


class _EightBits(_Coded, bnb.nn.Linear8bitLt):
    library_class = bnb.nn.Linear8bitLt

    @staticmethod
    def scales_of(layer: Any) -> Tensor | None:
        return layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB

    def set_scales(self, scales: Tensor | None) -> None:
        self.state.CB = None
        self.state.SCB = None
        self.weight.CB = None if scales is None else self.weight.data
        self.weight.SCB = scales

    def forward(self, x: Tensor) -> Tensor:
        return self._multiply(x)

    def product(self, inputs: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
        state = copy.copy(self.state)
        state.is_training = self.training
        state.CB = codes
        state.SCB = self._as_numbers(scales)
        return bnb.matmul(inputs, codes, bias=bias, state=state)

    def decoded(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        # Each row's largest weight has the code 127.
        return codes.to(dtype).mul_(self._as_numbers(scales)[:, None] * (1 / 127))


class _CodedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, layer: _Coded) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(codes, scales)
        # A view that is made in here could not be written to afterwards.
        return layer.product(inputs, torch.detach(codes), scales, bias).detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        of_inputs = None
        of_bias = None
        if ctx.needs_input_grad[0]:
            of_inputs = upstream @ ctx.layer.decoded(*ctx.saved_tensors, upstream.dtype)
        if ctx.needs_input_grad[3]:
            of_bias = upstream.reshape(-1, upstream.shape[-1]).sum(0)
        return of_inputs, None, None, of_bias, None
