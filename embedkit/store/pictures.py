"""Picture files, as a person sees them."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from embedkit.store.digests import on_disk

MOST_PIXELS = 250_000_000
# Named one by one, because Pillow would hand an EPS file to Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")


class Unreadable(Exception):
    """Why a file is not a usable picture."""


def open_picture(path: str, at_least: int | None = None) -> Image.Image:
    """Upright 8-bit RGB, on white where transparent. A large JPEG may be decoded at `at_least` pixels a side."""
    try:
        with _opened(on_disk(path)) as picture:
            if picture.width * picture.height > MOST_PIXELS:
                raise Unreadable(f"over the limit of {MOST_PIXELS:,} pixels; scale it down")
            if at_least:
                picture.draft(None, (at_least, at_least))
            picture.load()
            ImageOps.exif_transpose(picture, in_place=True)
            return _as_rgb(picture)
    except Image.DecompressionBombError:  # the TIFF and GIF readers apply Pillow's limit themselves
        raise Unreadable("over Pillow's limit on pixels; scale it down") from None
    except Image.UnidentifiedImageError:
        raise Unreadable("not a picture in a known format") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise Unreadable(getattr(error, "strerror", None) or str(error)) from None


def _opened(path: str | Path) -> Image.Image:
    """`Image.open` without its limit on pixels, which belongs to the whole process and is lower than ours."""
    Image.init()
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 - building a Path costs as much as this read
        start = file.read(16)
    for read, accepts in (Image.OPEN[name] for name in FORMATS if name in Image.OPEN):
        if accepts and accepts(start) is True:
            with suppress(SyntaxError):  # how a plugin turns a file down
                return read(path, None)  # type: ignore[arg-type]
    raise Image.UnidentifiedImageError


def has_picture_header(path: Path) -> bool:
    try:
        _opened(path).close()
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
