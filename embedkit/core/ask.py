"""Which unlabelled rows are the most useful to label."""

from contextlib import suppress

import numpy as np

from embedkit.core.methods.selective import Selective
from embedkit.core.pick import highest_first
from embedkit.core.task import Task, Unsuited


def most_useful_first(task: Task, rows: np.ndarray) -> tuple[np.ndarray, str]:
    """`rows` in the order of SELF's disagreement with the task's head, and what it is that disagrees.

    No label is there yet to choose a checkpoint or a dropout rate, so all of them take turns.
    """
    variants, source = Selective(pair=("dropout", "erm")).scores(task, rows), "dropout"
    with suppress(Unsuited):
        variants = [*Selective(pair=("early", "erm")).scores(task, rows), *variants]
        source = "an early checkpoint or dropout"
    turns = np.column_stack([highest_first(scores) for _, scores in variants]).ravel()
    return rows[turns[np.sort(np.unique(turns, return_index=True)[1])]], source
