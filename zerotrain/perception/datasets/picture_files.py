"""Opens a picture's file, within the limits."""

import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

from zerotrain.errors import InputError
from zerotrain.inputs.untrusted import check_file
from zerotrain.perception.limits import MAX_COORDINATE, MAX_PIXELS, PICTURE

SIZE_LIMIT = f"the limit is {MAX_PIXELS:,} pixels, and {MAX_COORDINATE:,} to a side"


def is_too_large(width: int, height: int) -> bool:
    return width * height > MAX_PIXELS or max(width, height) > MAX_COORDINATE


@contextmanager
def open_picture(path: Path) -> Iterator[Image.Image]:
    """Only its header has been read. A fault in decoding it is also an error that names the file."""
    try:
        check_file(path, PICTURE)
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            stored = Image.open(path)
        with stored:
            # Whatever its name ends in, Pillow would have Ghostscript run it.
            if stored.format == "EPS":
                raise InputError(f"The image {path} is a PostScript program. Convert it to PNG or JPEG.")
            if is_too_large(*stored.size):
                raise _too_large(path)
            yield stored
    except Image.DecompressionBombError:
        raise _too_large(path) from None
    except MemoryError:
        raise InputError(f"The image {path} asks for more memory than is free. Replace it if it is damaged.") from None
    # Pillow raises these for some damaged files.
    except (OSError, SyntaxError, ValueError, struct.error) as error:
        raise InputError(f"Cannot read the image {path}: {error}. Replace it with a whole PNG or JPEG.") from None


def _too_large(path: Path) -> InputError:
    return InputError(f"The image {path} is too large: {SIZE_LIMIT}. Scale it down, or cut it into tiles.")
