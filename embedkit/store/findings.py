"""What `discover` found, and the folder beside a cache that keeps it. The folder can always be made again."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from embedkit.digests import fingerprint
from embedkit.errors import EmbedkitError
from embedkit.files import write_text
from embedkit.store.cache import Cache

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Slice:
    """A coherent part of one class, on which the model does worse than on the rest.

    Attributes:
        label: The class.
        ids: Its members among train and val, the clearest first.
        definition: The column value or word that defines it. None if it was inferred from the features.
        lacking: Whether `words` are what it has less of, and not more.
        words: What its pictures or texts have more of than the rest of the class, the best first.
        columns: Column values that are common in it, such as "site=north".
        measured: The number of val rows behind `accuracy`. None of them served to find it.
        accuracy: The model's accuracy on those rows.
        interval: Wilson's 95% interval for it.
        rest_accuracy: The model's accuracy on the rest of the class.
        words_in: For pairs of texts, the column that `words` are from.
    """

    label: str
    ids: tuple[str, ...]
    definition: str | None
    lacking: bool
    words: tuple[str, ...]
    columns: tuple[str, ...]
    measured: int
    accuracy: float
    interval: tuple[float, float]
    rest_accuracy: float
    words_in: str | None = None


@dataclass(frozen=True)
class Findings:
    """Where a model fails, and on what.

    Attributes:
        slices: The worst first. Empty if nothing was found.
        method: Whose head was judged: erm, or logistic for a frozen backbone.
        rows: The number of labelled val rows.
        accuracy: The head's accuracy on all of them.
        described_by: The image-text model that chose the words, if one did.
    """

    slices: tuple[Slice, ...]
    method: str
    rows: int
    accuracy: float
    described_by: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the document that `discover --json` prints."""
        document = msgspec.to_builtins(self)
        slices = [{"class": own.pop("label"), "size": len(own["ids"]), **own} for own in document["slices"]]
        return {**document, "slices": slices}


def discovery_folder(cache: Cache) -> Path:
    """Return the folder that keeps a cache's findings, and the embeddings that named them.

    Args:
        cache: The cache.
    """
    return cache.path.with_name(f"{cache.path.name}.discovery")


def _key(cache: Cache) -> str:
    return fingerprint(FORMAT_VERSION, cache.identity, cache.labels_digest)


def keep_findings(cache: Cache, findings: Findings) -> None:
    """Keep findings for the report, unless the cache's folder is read-only.

    Args:
        cache: The cache that they are about.
        findings: They replace earlier ones.
    """
    with suppress(EmbedkitError):
        write_text(
            discovery_folder(cache) / "findings.json", msgspec.json.encode([_key(cache), findings]).decode()
        )


def kept_findings(cache: Cache) -> Findings | None:
    """Return the last findings about a cache, or None if there are none or its features or labels have changed.

    Args:
        cache: The cache.
    """
    try:
        saved = (discovery_folder(cache) / "findings.json").read_bytes()
        key, findings = msgspec.json.decode(saved, type=tuple[str, Findings])
    except (OSError, msgspec.DecodeError):
        return None
    return findings if key == _key(cache) else None
