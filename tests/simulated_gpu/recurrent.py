"""What torch's recurrent layers do on a GPU alone: cuDNN's moving of their weights, and the fused cells."""

import torch

_library = torch.library.Library("aten", "IMPL")


def _flatten_parameters(layer):
    weights = layer._flat_weights
    if all(weight is not None and weight.is_cuda for weight in weights):
        with torch.no_grad(), torch._C._AutoDispatchBelowAutograd():
            parts = torch.cat([weight.flatten() for weight in weights]).split([weight.numel() for weight in weights])
            for weight, part in zip(weights, parts, strict=True):
                weight.set_(part.view_as(weight))


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    take, keep, new, give = (_biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)).chunk(4, 1)
    cell = keep.sigmoid() * cell + take.sigmoid() * new.tanh()
    return give.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    reset, keep, new = _biased(from_input, input_bias).chunk(3, 1)
    reset_by_state, keep_by_state, new_by_state = _biased(from_hidden, hidden_bias).chunk(3, 1)
    new = (new + (reset + reset_by_state).sigmoid() * new_by_state).tanh()
    return new + (keep + keep_by_state).sigmoid() * (hidden - new), hidden.new_empty(0)


def install():
    torch.nn.RNNBase.flatten_parameters = _flatten_parameters
    # Above autograd, so that they need no backward kernels.
    _library.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradCUDA")
    _library.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradCUDA")
