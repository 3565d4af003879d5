"""What the two HTML pages share. Each is one file that loads nothing, and users' text in it stays text."""

import base64
import io
from pathlib import Path
from typing import Any

from embedkit import __version__
from embedkit.errors import EmbedkitError
from embedkit.store.files import require_writable

MARK = '<meta name="generator" content="embedkit'
JPEG_QUALITY = 85


def render(template: str, **values: Any) -> str:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("embedkit.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(version=__version__, **values)


def embedded_picture(path: str, side: int) -> str:
    """The picture as a person sees it, at most `side` pixels long, as a data address."""
    from embedkit.store.pictures import Unreadable, open_picture

    try:
        picture = open_picture(path, side)
    except Unreadable as error:
        raise EmbedkitError(f"{path} cannot be shown: {error}. Replace it and repeat `extract`.") from None
    picture.thumbnail((side, side))
    picture.info.clear()  # a comment in the file is no part of the picture
    picture.save(saved := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
    return f"data:image/jpeg;base64,{base64.b64encode(saved.getvalue()).decode()}"


def require_own_page(path: Path) -> None:
    require_writable(path)
    if not path.exists():
        return
    with path.open("rb") as file:
        if MARK.encode() not in file.read(1024):
            raise EmbedkitError(f"{path} exists, and is not a page that embedkit wrote. Choose another -o.")
