"""What the schema's annotations are made of."""

import dataclasses
from typing import Annotated, Any, ClassVar

# A dict whose `type` names what to build, or from Python the built object itself.
Spec = Annotated[Any, "spec"]
# One spec, or several by name.
Specs = Annotated[Any, "specs"]
ClassName = Annotated[str, "module:Class"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Bounds:
    """Of a number. pydantic's `Field` would say the same, but --help imports the schema and must stay quick."""

    at_least: float | None = None
    above: float | None = None
    below: float | None = None


# Text, for which a Python config may also give a `pathlib.Path`.
PathText = Annotated[str, "path"]
Count = Annotated[int, Bounds(at_least=1)]
Natural = Annotated[int, Bounds(at_least=0)]
Positive = Annotated[float, Bounds(above=0)]
NonNegative = Annotated[float, Bounds(at_least=0)]
Fraction = Annotated[float, Bounds(at_least=0, below=1)]
PositiveFraction = Annotated[float, Bounds(above=0, below=1)]

# For a field that is not a key of the config.
NO_KEY = {"is_key": False}


@dataclasses.dataclass(frozen=True)
class Typed:
    """A section whose `type` may be a "module:Class". Its keys beyond `COMMON` are then that class's `arguments`."""

    COMMON: ClassVar[tuple[str, ...]]
    type: str
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict, kw_only=True, metadata=NO_KEY)

    @property
    def names_a_class(self) -> bool:
        return ":" in self.type

    @classmethod
    def of_object(cls, built: Any) -> Any:
        """The section that an object built in Python stands for, or None."""
        return None


def keys_of(section: Any) -> list[dataclasses.Field[Any]]:
    return [item for item in dataclasses.fields(section) if item.metadata != NO_KEY]


def are_named(specs: Any) -> bool:
    """Whether these are several specs by name, and not one."""
    if type(specs) is not dict or not specs or "type" in specs:
        return False
    return not any(isinstance(value, str | int | float) for value in specs.values())
