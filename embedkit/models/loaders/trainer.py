"""Checkpoints as transformers and peft write them: folders, shards and adapters."""

from collections.abc import Callable
from pathlib import Path

import torch

from embedkit.errors import EmbedkitError
from embedkit.models.backbone import Backbone
from embedkit.models.loaders.hub import WEIGHTS

Reader = Callable[[Path], dict[str, torch.Tensor]]


def stored_weights(backbone: Backbone, path: Path, read: Reader) -> dict[str, torch.Tensor]:
    """The tensors of a checkpoint, under the names that the model has in memory. An adapter is merged first.

    Args:
        backbone: The model that they are for.
        path: A weights file, an adapter, or a folder that `save_pretrained` wrote.
        read: Reads one file.

    Raises:
        EmbedkitError: If a folder holds no weights, or an adapter cannot be merged.
    """
    if backbone.library != "transformers":
        return _read(path, read)
    # Imported here, so that the other libraries' models never import transformers.
    from embedkit.models.loaders.adapters import find_adapter
    from embedkit.models.loaders.pretrained import quietly
    from embedkit.models.loaders.renaming import renamed

    own = getattr(backbone, "adapter", None)
    with quietly():
        adapter = find_adapter(path, own and own.base)
        return renamed(backbone.model, adapter.merged()[1] if adapter else _read(path, read))


def _read(path: Path, read: Reader) -> dict[str, torch.Tensor]:
    if not path.is_dir():
        return read(path)
    for kind in WEIGHTS:
        if files := [file for file in sorted(path.iterdir()) if kind.fullmatch(file.name)]:
            return {key: tensor for file in files for key, tensor in read(file).items()}
    raise EmbedkitError(
        f"{path} has no model.safetensors or pytorch_model.bin. Name one checkpoint's folder, or a weights file."
    )
