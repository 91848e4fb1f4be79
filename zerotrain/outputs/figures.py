"""The one way to draw a picture, in which a frame's or a class's name is shown as it is, and never read as markup."""

import contextlib
import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zerotrain.errors import InputError

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.figure import Figure

# They overrule a user's matplotlibrc, which could have LaTeX run on every name.
_PLAIN_TEXT: dict[Any, bool] = {"text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False}
_LONGEST_TEXT = 300


def require_matplotlib(user: str) -> None:
    """`user` is the flag, key or command that asks for a picture."""
    if importlib.util.find_spec("matplotlib") is None:
        raise InputError(f"{user} draws with matplotlib, which is not installed. Run: pip install 'zerotrain[plot]'")


def check_drawing(owner: Any, method: str, user: str) -> None:
    """Refuse a drawing method of zerotrain's own if matplotlib is missing. A user's may draw with anything."""
    module = getattr(getattr(owner, method, None), "__module__", None) or ""
    if module.startswith("zerotrain."):
        require_matplotlib(user)


@contextlib.contextmanager
def saved_figure(path: Path, dpi: int, **options: Any) -> Iterator["Figure"]:
    """A new figure with these options, which is written to `path` when the block ends."""
    # Matplotlib is slow to import, and most runs draw nothing.
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.text import Text

    with rc_context(_PLAIN_TEXT):
        figure = Figure(**options)
        yield figure
        for text in figure.findobj(Text):
            text.set_text(_drawable(text.get_text()))
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=dpi)


def add_legend(figure: "Figure", handles: Sequence["Artist"], names: Sequence[str], **options: Any) -> None:
    """Matplotlib's own may leave out an entry whose name begins with an underscore, so the names are put in after."""
    legend = figure.legend(handles, ["entry"] * len(handles), **options)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)


def _drawable(text: str) -> str:
    """A file's name may hold bytes that are no UTF-8, which no font takes."""
    return text[:_LONGEST_TEXT].encode(errors="backslashreplace").decode()
