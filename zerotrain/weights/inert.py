"""What stands in for each object of a pickle that is not built."""

from typing import Any


class Inert(dict[Any, Any]):
    """`state` is what the real object would have been restored from, which is usually its attributes."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any, **_named: Any) -> None:
        super().__init__()
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def _ignore(self, *_arguments: Any) -> None:
        return None

    __call__ = append = extend = add = _ignore
