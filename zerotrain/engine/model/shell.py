"""Gives another framework's model zerotrain's `forward(batch)`, and leaves every tensor's name as it is."""

from typing import Any, Self

from torch import nn

from zerotrain.torch_internals import BUFFERS_KEY, CHILDREN_KEY, NON_PERSISTENT_KEY, PARAMETERS_KEY, parameter_table


class Shell(nn.Module):
    """Shares the model's children, parameters and buffers. As a child, the model would put a prefix on each name."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        shared = (CHILDREN_KEY, PARAMETERS_KEY, BUFFERS_KEY, NON_PERSISTENT_KEY)
        for key in shared:
            self.__dict__[key] = model.__dict__[key]
        # An ordinary assignment would register it as a child.
        self.__dict__["_model"] = model
        self.__dict__["training"] = model.training

    @property
    def original(self) -> Any:
        """The model itself, ready to be called."""
        model = self.__dict__["_model"]
        # The engines set these two directly, on the modules that they can see.
        model.__dict__.update({PARAMETERS_KEY: parameter_table(self), "training": self.training})
        return model

    def release(self) -> None:
        """Once an engine has closed, leave the model a plain one."""
        self.original.__dict__[PARAMETERS_KEY] = parameter_table(self)

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        # Its own `train` may keep frozen parts in eval mode.
        self.original.train(mode)
        return self


def original_of(model: nn.Module) -> Any:
    """The user's or the library's model, which may stand behind a shell."""
    return model.original if isinstance(model, Shell) else model
