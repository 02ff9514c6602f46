"""Images, from files and from memory, as (H, W, 3) uint8 RGB arrays."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps

from adaptdet_runtime.errors import InputError

MAX_FRAME_PIXELS = 80_000_000  # An 8K frame has 33 million.
IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm"})
CHANNEL_COUNTS = (1, 3, 4)
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM", "GIF")  # Not EPS, which Pillow hands to Ghostscript to run.


def check_frame_size(width: int, height: int, name: object) -> None:
    """Raise `InputError` for an image of more than `MAX_FRAME_PIXELS`."""
    if width * height > MAX_FRAME_PIXELS:
        raise InputError(f"{name} is {width}x{height}, past the limit of {MAX_FRAME_PIXELS // 10**6} megapixels.")


def read_image(path: Path | str) -> np.ndarray:
    """Return the upright image in a file, or raise `InputError`."""
    return decode_image(path, str(path))


def decode_image(file: Path | str | BinaryIO, name: str) -> np.ndarray:
    """Return the upright (H, W, 3) uint8 RGB pixels of an image file, or raise `InputError` with its `name`."""
    with _open_image(file, name) as image:
        return as_array(image)


def read_stored_size(path: Path) -> tuple[int, int]:
    """Return the width and height from the header alone, so before any EXIF rotation."""
    with _open_image(path, str(path)) as image:
        return image.size


def read_upright_size(path: Path) -> tuple[int, int]:
    """Return the width and height that `decode_image` would give, from the header alone."""
    with _open_image(path, str(path)) as image:
        is_transposed = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if is_transposed else image.size


@contextmanager
def _open_image(file: Path | str | BinaryIO, name: str) -> Iterator[Image.Image]:
    try:
        with Image.open(file, formats=_FORMATS) as image:
            check_frame_size(*image.size, name)
            yield image
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"The image {name} does not exist.") from None
    except Image.UnidentifiedImageError:
        raise InputError(f"{name} is not an image, or is damaged.") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{name} cannot be read: {error}") from None


def as_array(image: Any) -> np.ndarray:
    """Convert a grey, RGB or RGBA array or PIL image to a contiguous (H, W, 3) uint8 array, or raise `InputError`."""
    image = _convert_pil_image(image) if isinstance(image, Image.Image) else image
    if not hasattr(image, "__array__"):
        raise InputError(f"A frame must be an array, a tensor or a PIL image, but is a {type(image).__name__}.")
    image = np.asarray(image)
    check_frame(image.shape, str(image.dtype))
    planes = image.reshape(*image.shape[:2], -1)
    return np.ascontiguousarray(planes[..., :3] if planes.shape[2] > 1 else planes.repeat(3, 2))


def check_frame(shape: tuple[int, ...], dtype: str) -> None:
    """Raise `InputError` unless `shape` and `dtype` are those of one uint8 grey, RGB or RGBA image."""
    if not dtype.endswith("uint8"):
        raise InputError(f"A frame must be uint8, from 0 to 255, but is {dtype}. Scale and convert it first.")
    if 0 in shape or not (len(shape) == 2 or (len(shape) == 3 and shape[2] in CHANNEL_COUNTS)):
        hint = " Move the channels last." if len(shape) == 3 and shape[0] in CHANNEL_COUNTS else ""
        raise InputError(f"A frame must have shape (height, width) or (height, width, 1, 3 or 4), not {shape}.{hint}")
    check_frame_size(shape[1], shape[0], "A frame")


def _convert_pil_image(image: Image.Image) -> np.ndarray:
    image = ImageOps.exif_transpose(image)
    if image.mode == "F":
        raise InputError("An image of floating-point pixels has no fixed range. Save it with 8 or 16 bits.")
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit grey to white.
        return (np.asarray(image) >> 8).clip(0, 255).astype(np.uint8)
    return np.array(image if image.mode == "RGB" else image.convert("RGBA"))
