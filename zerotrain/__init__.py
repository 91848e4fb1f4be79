"""zerotrain: one config, any engine, the same result."""

from zerotrain.errors import InputError
from zerotrain.version import __version__

__all__ = ["InputError", "__version__"]
