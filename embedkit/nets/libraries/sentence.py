"""The folder layout of sentence-transformers, for a text model whose head acts on pooled tokens."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import nn

HEAD_FOLDER = "Classifier"
UNIT_LENGTH = ", unit length"  # ends the name of a pooling that normalises
MODES = {"cls": "cls_token", "mean": "mean_tokens", "max": "max_tokens", "last": "lasttoken"}


def write_modules(folder: Path, pooling: str, max_length: int, head: nn.Linear) -> None:
    """Add pooling and the head to a saved transformer, under the names that old and new releases both read."""
    how = pooling.removesuffix(UNIT_LENGTH)
    normalize = {"Normalize": "2_Normalize"} if how != pooling else {}
    paths = {"Transformer": "", "Pooling": "1_Pooling", **normalize, "Dense": HEAD_FOLDER}
    files: dict[str, Any] = {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(paths.items())
        ],
        "sentence_bert_config.json": {"max_seq_length": max_length, "do_lower_case": False},
        "1_Pooling/config.json": {
            "word_embedding_dimension": head.in_features,
            **{f"pooling_mode_{mode}": name == how for name, mode in MODES.items()},
        },
        f"{HEAD_FOLDER}/config.json": {
            "in_features": head.in_features,
            "out_features": head.out_features,
            "bias": True,
            "activation_function": "torch.nn.modules.linear.Identity",
        },
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=1))
    save_file(head.state_dict(prefix="linear."), folder / HEAD_FOLDER / "model.safetensors")


def read_head(path: str) -> nn.Linear:
    state = {key.removeprefix("linear."): tensor for key, tensor in load_file(path).items()}
    classes, width = state["weight"].shape
    head = nn.Linear(width, classes)
    head.load_state_dict(state)
    return head
