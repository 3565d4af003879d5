"""A cache with the answers to `annotate` filled in, as `probe`, `discover` and `annotate` work on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from embedkit.api.goals import with_goal
from embedkit.catalog.methods import current_method
from embedkit.config import NO_TARGET, Goal
from embedkit.core.features import Features, partition_of
from embedkit.core.head import Head
from embedkit.core.method import make_task
from embedkit.core.rows import Categorical, Rows
from embedkit.core.splits import Partition
from embedkit.core.task import NotApplicable
from embedkit.errors import EmbedkitError, require_choice, some
from embedkit.progress import log
from embedkit.selection.cross_validation import CrossValidation
from embedkit.selection.shift import random_part
from embedkit.selection.stratified import StratifiedSample
from embedkit.store.cache import Cache, open_cache, work_folder

WITHOUT_TARGET = Goal(target=NO_TARGET)


@dataclass(frozen=True, eq=False)
class AnsweredCache:
    """A cache, and the labels that answers add to it.

    Attributes:
        cache: The opened cache.
        features: Its features, with the answers filled in.
        answered: The row numbers that have a class only through the answers.
        samples: The rows that `annotate --attribute` drew, for each attribute.
        at_random: Those of `answered` that are a random sample of the target's unlabelled rows.
        all_attributes: Every attribute, including those that `features` leaves out.
        files: The paths, encoding and digest of the answers. None unless all came from files.
    """

    cache: Cache
    features: Features
    answered: np.ndarray
    samples: Sequence[StratifiedSample]
    at_random: np.ndarray
    all_attributes: Mapping[str, Categorical]
    files: dict[str, Any] | None

    @classmethod
    def open(
        cls,
        cache: str | Path | Cache,
        labels: Any = (),
        encoding: str = "utf-8",
        attributes: Sequence[str] = (),
        goal: Goal = WITHOUT_TARGET,
        data: Any = None,
    ) -> "AnsweredCache":
        """Open a cache and read the answers.

        Args:
            cache: A cache, or its path.
            labels: A file or a table of answers, or a list of them.
            encoding: The files' text encoding.
            attributes: Keep only these. By default, all.
            goal: What heads are judged by.
            data: The cache's manifest, if it has moved and the target is one of its columns.

        Raises:
            EmbedkitError: If the cache or the answers cannot be read, or an attribute or the target is unknown.
        """
        cache = cache if isinstance(cache, Cache) else open_cache(cache)
        if work_folder(cache.path).exists():
            log.warning("A newer extraction into %s is unfinished, so the older cache is used.", cache.path)
        sources = labels if isinstance(labels, list | tuple) else [] if labels is None else [labels]
        attributes, files = [attributes] if isinstance(attributes, str) else attributes, None
        features, none = (
            with_goal(cache.features, goal, partial(_other_columns, cache, data)),
            np.empty(0, int),
        )
        if not sources:
            rows = _with_attributes(features.rows, attributes)
            return cls(cache, replace(features, rows=rows), none, (), none, features.rows.attributes, None)

        from embedkit.store.answers import read_answers  # which loads Pillow

        answers = read_answers(cache, sources, encoding)
        rows = replace(_with_attributes(answers.rows, attributes), target=features.rows.target)
        _announce(cache.about.rows, answers.rows)
        if all(isinstance(source, str | Path) for source in sources):
            paths = [str(Path(source).resolve()) for source in sources]
            files = {"paths": paths, "encoding": encoding, "digest": answers.digest}
        samples = [sample for sample in answers.samples if sample.attribute in rows.attributes]
        pool = unlabelled_target(features.rows)
        drawn = np.intersect1d(
            pool[random_part(rows.ids[pool], np.isin(pool, answers.listed))], answers.answered
        )
        every_attribute = {**features.rows.attributes, **rows.attributes}
        for sample in samples:  # its rows were picked for being hard
            every_attribute.pop(sample.attribute)
        return cls(
            cache, replace(features, rows=rows), answers.answered, samples, drawn, every_attribute, files
        )

    def partition(self, seed: int) -> Partition:
        """The role of each row. It ignores the answers, so that every row with an answered class stays in the pool.

        If the target's rows in the pool have every class, the other rows leave the pool for tune.

        Args:
            seed: Decides the halves of val.
        """
        own, kept = self.cache.features, self.features.rows.attributes
        attributes = {name: column for name, column in own.rows.attributes.items() if name in kept}
        partition, rows = (
            partition_of(replace(own, rows=replace(own.rows, attributes=attributes)), seed),
            self.features.rows,
        )
        if rows.target is None:
            return partition
        inside = rows.related(partition.pool, partition.pool[rows.target[partition.pool]])
        if not np.isin(np.arange(len(rows.classes)), rows.labels.codes[partition.pool[inside]]).all():
            return partition
        return replace(
            partition, pool=partition.pool[inside], tune=np.union1d(partition.tune, partition.pool[~inside])
        )

    def validation(self, seed: int = 0) -> CrossValidation:
        """The cross-validation of val. Answers for rows that were picked for being hard decide no score.

        Args:
            seed: The seed of the partition.
        """
        attributes = dict(self.features.rows.attributes)
        for sample in self.samples:
            attributes[sample.attribute] = attributes[sample.attribute].hide(sample.rows)
        judged = replace(self.features, rows=replace(self.features.rows, attributes=attributes))
        return CrossValidation.of(
            judged, self.partition(seed), excluded=np.setdiff1d(self.answered, self.at_random)
        )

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


def unlabelled_target(rows: Rows) -> np.ndarray:
    """The numbers of the target's unlabelled val rows, from which `annotate` draws. None are, without a target.

    Args:
        rows: The whole data set, before any answers.
    """
    val = rows.in_split("val")
    if rows.target is None:
        return val[:0]
    return val[rows.target[val] & ~rows.labels.known[val] & ~rows.related(val, rows.in_split("train"))]


def _other_columns(cache: Cache, data: Any) -> dict[str, list[str]]:
    from embedkit.store.sources import find_columns  # which loads Pillow

    return find_columns(cache, np.arange(len(cache.about.rows)), data)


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
