"""Naming slices of pictures: the words that an image-text model finds more in a slice than in the rest of its class."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from embedkit.core.sampling import highest_first
from embedkit.core.threads import row_slices
from embedkit.data.tables import read_text
from embedkit.digests import DIGEST, find, fingerprint, paths_digest, value_digests
from embedkit.errors import EmbedkitError
from embedkit.inputs.image import PICTURE
from embedkit.progress import log, progress
from embedkit.store.cache_builder import read_shards, write_shard

if TYPE_CHECKING:
    from embedkit.models.image_text import ImageTextModel

DEFAULT_MODEL = "hf:google/siglip-base-patch16-224"
PROMPT = "a photo of {}."
BATCH_ROWS = 16
MOST_WORDS = 5
LEAST_SCORE = 2.0  # in standard errors
FITTING_WORDS = 40


def read_words(words: str | Path | Sequence[str] | None, encoding: str) -> list[str]:
    """Return the distinct words to choose from.

    Args:
        words: A list, or a file with words on separate lines or between commas. None for the built-in vocabulary.
        encoding: The file's text encoding.

    Raises:
        EmbedkitError: If the file cannot be read, or there is no word.
    """
    name = str(words) if isinstance(words, str | Path) else "The list of words"
    if words is None or isinstance(words, str | Path):
        text = (
            read_text(Path(words), encoding)
            if words
            else (files("embedkit.discovery") / "vocabulary.txt").read_text()
        )
        lines = [line for line in text.splitlines() if not line.lstrip().startswith("#")]
        words = [word for line in lines for word in re.split(r"[,;\t]", line)]
    distinct = {
        word.casefold(): word
        for word in (" ".join(own.strip().strip('"').split()) for own in reversed(words))
        if word
    }
    if not distinct:
        raise EmbedkitError(f"{name} holds no word. Write one word or phrase on each line.")
    return list(distinct.values())[::-1]


class Namer:
    """Chooses words for sets of pictures. It keeps every embedding, and loads the model only for new ones."""

    def __init__(self, name: str, words: Sequence[str], folder: Path, device: str) -> None:
        """Keep the settings.

        Args:
            name: The image-text model: hf:REPOSITORY or a folder.
            words: Those to choose from.
            folder: Where embeddings are kept.
            device: Where the model runs.
        """
        self.name, self.words, self.device = name, words, device
        self.folder = folder / fingerprint(name, paths_digest([Path(name).expanduser()]))

    @cached_property
    def _model(self) -> "ImageTextModel":
        from embedkit.models.image_text import ImageTextModel

        log.info("Naming the slices with %s.", self.name)
        return ImageTextModel(self.name, self.device)

    def name_all(self, contrasts: Sequence[tuple[Sequence[Any], Sequence[Any]]]) -> list[tuple[str, ...]]:
        """For each pair of sets, the words whose similarity separates the first from the second best.

        Args:
            contrasts: A slice's pictures, and others of its class.

        Raises:
            EmbedkitError: If the model cannot be loaded.
        """
        paths = list(dict.fromkeys(path for pair in contrasts for side in pair for path in side))
        digests, prompts = PICTURE.digests(paths)[0], list(map(PROMPT.format, self.words))
        pictures = self._embeddings("pictures", paths, digests, lambda part: self._model.pictures(part))
        phrases = self._embeddings(
            "words", prompts, value_digests(prompts), lambda part: self._model.phrases(part)
        )
        similarities = dict(zip(paths, pictures @ phrases.T, strict=True))
        return [
            self._best(*(np.array([similarities[path] for path in side]) for side in pair))
            for pair in contrasts
        ]

    def _best(self, inside: np.ndarray, outside: np.ndarray) -> tuple[str, ...]:
        if min(len(inside), len(outside)) < 2:
            return ()
        gaps = inside.mean(axis=0) - outside.mean(axis=0)
        errors = np.sqrt(sum(side.var(axis=0, ddof=1) / len(side) for side in (inside, outside)))
        # A word can fit the slice better than the rest and still fit neither, so only those that fit it best count.
        fitting = highest_first(inside.mean(axis=0))[:FITTING_WORDS]
        ranked = fitting[highest_first(gaps[fitting])]
        return tuple(self.words[index] for index in ranked if gaps[index] > LEAST_SCORE * errors[index])[
            :MOST_WORDS
        ]

    def _embeddings(
        self, kind: str, inputs: Sequence[Any], digests: np.ndarray, embed: Callable[[Any], np.ndarray]
    ) -> np.ndarray:
        shards = list(read_shards(self.folder / kind))

        def places() -> np.ndarray:
            return find(digests, np.concatenate([np.empty(0, DIGEST), *(keys for keys, _ in shards)]))

        if len(new := np.flatnonzero(places() < 0)):
            with progress(f"Embedding {kind}", len(new), kind) as advance:
                for batch in (new[part] for part in row_slices(len(new), BATCH_ROWS)):
                    shards.append((digests[batch], embed([inputs[place] for place in batch])))
                    with suppress(EmbedkitError):  # the cache's folder may be read-only
                        write_shard(self.folder / kind, *shards[-1])
                    advance(len(batch))
        return np.concatenate([values for _, values in shards])[places()]
