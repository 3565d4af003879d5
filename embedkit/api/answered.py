"""A cache with the answers to `annotate` filled in, as `probe`, `discover` and `annotate` work on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from embedkit.catalog.methods import current_method
from embedkit.core.head import Head
from embedkit.core.rows import Rows
from embedkit.core.splits import Partition
from embedkit.core.task import Features, NotApplicable, make_task, partition_of
from embedkit.errors import EmbedkitError, require_choice, some
from embedkit.progress import log
from embedkit.selection.cross_validation import CrossValidation
from embedkit.selection.stratified import StratifiedSample
from embedkit.store.cache import Cache, open_cache, work_folder


@dataclass(frozen=True, eq=False)
class AnsweredCache:
    """A cache, and the labels that answers add to it.

    Attributes:
        cache: The opened cache.
        features: Its features, with the answers filled in.
        answered: The row numbers that have a class only through the answers.
        samples: The rows that `annotate --attribute` drew, for each attribute.
        files: The paths, encoding and digest of the answers. None unless all came from files.
    """

    cache: Cache
    features: Features
    answered: np.ndarray
    samples: Sequence[StratifiedSample]
    files: dict[str, Any] | None

    @classmethod
    def open(
        cls,
        cache: str | Path | Cache,
        labels: Any = (),
        encoding: str = "utf-8",
        attributes: Sequence[str] = (),
    ) -> "AnsweredCache":
        """Open a cache and read the answers.

        Args:
            cache: A cache, or its path.
            labels: A file or a table of answers, or a list of them.
            encoding: The files' text encoding.
            attributes: Keep only these. By default, all.

        Raises:
            EmbedkitError: If the cache or the answers cannot be read, or an attribute is unknown.
        """
        cache = cache if isinstance(cache, Cache) else open_cache(cache)
        if work_folder(cache.path).exists():
            log.warning("A newer extraction into %s is unfinished, so the older cache is used.", cache.path)
        sources = labels if isinstance(labels, list | tuple) else [] if labels is None else [labels]
        attributes, files = [attributes] if isinstance(attributes, str) else attributes, None
        if not sources:
            features = replace(cache.features, rows=_with_attributes(cache.features.rows, attributes))
            return cls(cache, features, np.empty(0, int), (), None)

        from embedkit.store.answers import read_answers  # which loads Pillow

        answers = read_answers(cache, sources, encoding)
        rows = _with_attributes(answers.rows, attributes)
        _announce(cache.about.rows, answers.rows)
        if all(isinstance(source, str | Path) for source in sources):
            paths = [str(Path(source).resolve()) for source in sources]
            files = {"paths": paths, "encoding": encoding, "digest": answers.digest}
        samples = [sample for sample in answers.samples if sample.attribute in rows.attributes]
        return cls(cache, replace(cache.features, rows=rows), answers.answered, samples, files)

    def partition(self, seed: int) -> Partition:
        """The role of each row. It ignores the answers, so that every row with an answered class stays in the pool.

        Args:
            seed: Decides the halves of val.
        """
        own, kept = self.cache.features, self.features.rows.attributes
        attributes = {name: column for name, column in own.rows.attributes.items() if name in kept}
        return partition_of(replace(own, rows=replace(own.rows, attributes=attributes)), seed)

    def validation(self, seed: int = 0) -> CrossValidation:
        """The cross-validation of val. Answers decide no score, because their rows were picked for being hard.

        Args:
            seed: The seed of the partition.
        """
        attributes = dict(self.features.rows.attributes)
        for sample in self.samples:
            attributes[sample.attribute] = attributes[sample.attribute].hide(sample.rows)
        judged = replace(self.features, rows=replace(self.features.rows, attributes=attributes))
        return CrossValidation.of(judged, self.partition(seed), excluded=self.answered)

    def current_head(self) -> Head:
        """The model's own head, or for a frozen backbone a logistic regression on train.

        Raises:
            EmbedkitError: If there is neither.
        """
        method = current_method(self.features)
        try:
            return method.run(make_task(method, self.features, self.partition(0), 0)).head
        except NotApplicable as error:
            raise EmbedkitError(
                f"{self.cache.path} holds no head, and none can be fitted, since {error}"
            ) from None


def _with_attributes(rows: Rows, names: Sequence[str]) -> Rows:
    """Keep only the named attributes, or all if none is named."""
    for name in names:
        if not rows.attributes:
            raise EmbedkitError(
                f"The cache has no attributes. Repeat `extract` with --attribute {name}; no row is computed again."
            )
        require_choice("attribute", name, rows.attributes)
    return replace(rows, attributes={name: rows.attributes[name] for name in names or rows.attributes})


def _announce(before: Rows, after: Rows) -> None:
    """Log what the answers add."""
    gained = after.labels.known & ~before.labels.known
    for name, column in after.attributes.items():
        gained |= column.known & ~(before.attributes[name].known if name in before.attributes else np.False_)
    if gained.any():
        log.info("The answers add labels to %d rows.", gained.sum())
    if after.inferred:
        log.info(
            "The groups of %s were inferred by a model; they do not count as labels.", some(after.inferred)
        )
    elif not gained.any():
        log.warning("The answers add no new labels. Were they saved?")
