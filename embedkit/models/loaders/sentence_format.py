"""A pooled model with a head, written as sentence-transformers modules. The head is the last of them."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import nn

from embedkit.models.loaders.hub import MODULES, module_folders

HEAD_FOLDER = "Classifier"  # tells an export's head from a dense layer of the embedding
SETTINGS = "sentence_bert_config.json"
OWN_SETTINGS = "config_sentence_transformers.json"  # written only by the library itself
MODES = {"cls": "cls_token", "mean": "mean_tokens", "max": "max_tokens", "last": "lasttoken"}


def write_text_modules(folder: Path, how: str, max_length: int, width: int) -> None:
    """Declare a saved text model and its pooling, under names that old and new releases read.

    Args:
        folder: The saved model.
        how: A key of `MODES`.
        max_length: The most tokens per input.
        width: The width of a token's vector.
    """
    _append(folder, "Transformer", "", SETTINGS, {"max_seq_length": max_length, "do_lower_case": False})
    modes = {f"pooling_mode_{mode}": name == how for name, mode in MODES.items()}
    _append(folder, "Pooling", "1_Pooling", "config.json", {"word_embedding_dimension": width, **modes})


def write_picture_modules(folder: Path) -> None:
    """Declare a saved vision tower, whose pooler gives the embedding.

    Args:
        folder: The saved model.
    """
    settings = {
        "transformer_task": "feature-extraction",
        "modality_config": {"image": {"method": "forward", "method_output_name": "pooler_output"}},
        "module_output_name": "sentence_embedding",
    }
    _append(folder, "Transformer", "", SETTINGS, settings)


def write_head(folder: Path, head: nn.Linear) -> None:
    """Add a head as the last module.

    Args:
        folder: A sentence-transformers model.
        head: A layer with a bias.
    """
    settings = {
        "in_features": head.in_features,
        "out_features": head.out_features,
        "bias": True,
        "activation_function": "torch.nn.modules.linear.Identity",
    }
    _append(folder, "Dense", HEAD_FOLDER, "config.json", settings)
    save_file(head.state_dict(prefix="linear."), folder / HEAD_FOLDER / "model.safetensors")


def has_head(folder: Path) -> bool:
    """Whether `write_head` has added a head to a model.

    Args:
        folder: Any model's folder.
    """
    return list(module_folders(folder).items())[-1:] == [(HEAD_FOLDER, "Dense")]


def read_head(folder: Path) -> nn.Linear:
    """The head that `write_head` wrote.

    Args:
        folder: A model for which `has_head` holds.
    """
    stored = load_file(folder / HEAD_FOLDER / "model.safetensors")
    classes, width = stored["linear.weight"].shape
    head = nn.Linear(width, classes)
    head.load_state_dict({key.removeprefix("linear."): tensor for key, tensor in stored.items()})
    return head


def declared_length(folder: Path) -> int | None:
    """The most tokens that a sentence-transformers model declares, for use without its modules.

    Args:
        folder: Any model's folder.
    """
    path = folder / SETTINGS
    return json.loads(path.read_bytes()).get("max_seq_length") if path.is_file() else None


def _append(folder: Path, kind: str, path: str, file: str, settings: dict[str, Any]) -> None:
    modules = json.loads((folder / MODULES).read_bytes()) if (folder / MODULES).is_file() else []
    index = len(modules)
    modules.append(
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
    )
    (folder / MODULES).write_text(json.dumps(modules, indent=1))
    (folder / path).mkdir(exist_ok=True)
    (folder / path / file).write_text(json.dumps(settings, indent=1))
