"""What the labelling page and the report share. Each page is one self-contained file."""

import base64
import io
from pathlib import Path
from typing import Any

from embedkit import __version__
from embedkit.errors import EmbedkitError
from embedkit.files import require_writable

GENERATOR_TAG = '<meta name="generator" content="embedkit'
JPEG_QUALITY = 85


def render(template: str, **values: Any) -> str:
    """Fill in a Jinja template, with HTML escaping, and return the page.

    Args:
        template: A file name in `templates/`.
        **values: The template's variables. `version` is added.
    """
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("embedkit.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(version=__version__, **values)


def embedded_picture(source: Any, side: int) -> str:
    """Return a picture as a JPEG `data:` URL, upright and without metadata.

    Args:
        source: The picture, as an `Example` holds it.
        side: The most pixels on its longer side.

    Raises:
        EmbedkitError: If the picture cannot be read.
    """
    from embedkit.inputs.base import Unreadable
    from embedkit.inputs.image import open_picture

    try:
        picture = open_picture(source, side)
    except Unreadable as error:
        raise EmbedkitError(f"{source} cannot be shown: {error}. Replace it and repeat `extract`.") from None
    picture.thumbnail((side, side))
    picture.info.clear()  # a comment in the file is no part of the picture
    picture.save(saved := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
    return f"data:image/jpeg;base64,{base64.b64encode(saved.getvalue()).decode()}"


def require_own_page(path: Path) -> None:
    """Check that a page can be written without replacing a file that embedkit did not write.

    Args:
        path: The destination. It need not exist.

    Raises:
        EmbedkitError: If it is not writable, or holds another kind of file.
    """
    require_writable(path)
    if not path.exists():
        return
    with path.open("rb") as file:
        if GENERATOR_TAG.encode() not in file.read(1024):
            raise EmbedkitError(f"{path} exists, and is not a page that embedkit wrote. Choose another -o.")
