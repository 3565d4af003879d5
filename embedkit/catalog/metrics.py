"""What the columns of a recipe's table can show."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    title: str
    counts: bool = False  # rows or labels; all others are in percent


METRICS = {
    "worst_group_accuracy": Metric("Worst-group accuracy"),
    "mean_accuracy": Metric("Mean accuracy"),
    "train_weighted_accuracy": Metric("Train-weighted accuracy"),
    "selected_rows_accuracy": Metric("Accuracy on the selected rows"),
    "worst_group_share": Metric("Worst groups' share of the rows"),
    "share_of_gain": Metric("Share of the largest gain"),
    "class_labels": Metric("Class labels read", counts=True),
    "attribute_labels": Metric("Attribute labels read", counts=True),
}

# The kinds of recipe that run no method, with their columns.
FIXED_METRICS = {
    "counts": {
        "class_share": Metric("Class's share"),
        "group_share": Metric("Group's share"),
        "class_given_attribute": Metric("Class given attribute"),
        "train": Metric("Train", counts=True),
        "val": Metric("Val", counts=True),
        "test": Metric("Test", counts=True),
    },
    "history": {"val_accuracy": Metric("Val accuracy")},
}

ALL_METRICS = METRICS | FIXED_METRICS["counts"] | FIXED_METRICS["history"]
