"""Picture files, as a person sees them."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from embedkit.store.digests import on_disk

MOST_PIXELS = 250_000_000
# Named one by one, because Pillow would hand an EPS file to Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")

Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MOST_PIXELS)
warnings.filterwarnings(
    "ignore", category=Image.DecompressionBombWarning
)  # `open_picture` refuses these itself


class Unreadable(Exception):
    """Why a file is not a usable picture."""


def open_picture(path: str, at_least: int | None = None) -> Image.Image:
    """Upright 8-bit RGB, on white where transparent. A large JPEG may be decoded at `at_least` pixels a side."""
    try:
        with Image.open(on_disk(path), formats=FORMATS) as picture:
            if picture.width * picture.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            if at_least:
                picture.draft(None, (at_least, at_least))
            picture.load()
            ImageOps.exif_transpose(picture, in_place=True)
            return _as_rgb(picture)
    except Image.DecompressionBombError:
        raise Unreadable(f"over the limit of {MOST_PIXELS:,} pixels; scale it down") from None
    except Image.UnidentifiedImageError:
        raise Unreadable("not a picture in a known format") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise Unreadable(getattr(error, "strerror", None) or str(error)) from None


def has_picture_header(path: Path) -> bool:
    try:
        Image.open(path, formats=FORMATS).close()
    except Image.UnidentifiedImageError:
        return False
    except Image.DecompressionBombError:
        pass  # a picture all the same, which `open_picture` will refuse by name
    return True


def _as_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode == "F" or picture.mode.startswith("I"):
        picture = _as_8_bits(picture)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _as_8_bits(picture: Image.Image) -> Image.Image:
    """Pillow's own conversion clips. 16-bit values have a fixed white; others take the smallest usual one."""
    values = np.nan_to_num(np.asarray(picture, np.float32), posinf=0).clip(min=0)
    whites = (65535,) if picture.mode.startswith("I;16") else (1, 255, 65535)
    white = next((white for white in whites if values.max() <= white), values.max())
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
