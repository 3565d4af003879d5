"""Building a transformers model from its files, and finding out which weights they lack."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from embedkit.errors import EmbedkitError, some

LOCAL = {"trust_remote_code": False, "local_files_only": True}
CONFIG = "config.json"

State = dict[str, torch.Tensor]


@contextmanager
def quietly() -> Iterator[None]:
    """Hide the library's progress bars, and its report of missing weights, which the loader checks itself."""
    logging = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def read_config(folder: Path) -> Any:
    """The config in a model's folder.

    Args:
        folder: It holds a config.json.
    """
    return transformers.AutoConfig.from_pretrained(folder, **LOCAL)


def is_classifier(config: Any) -> bool:
    """Whether a model was saved with a classification head.

    Args:
        config: Its config.
    """
    tasks = ("SequenceClassification", "ImageClassification")
    return any(task in name for name in config.architectures or () for task in tasks)


def output_layer(model: Any) -> str:
    """The name of a classifier's last linear layer. Some, such as XLM-RoBERTa, register it before their trunk.

    Args:
        model: A model of transformers.
    """
    layers = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    outside = [name for name in layers if not name.startswith(f"{model.base_model_prefix}.")]
    return (outside or layers or [""])[-1]


def model_class(kind: Any, config: Any) -> Any:
    """The class that builds a model. Where an auto class has several, it is the one that the config names.

    Args:
        kind: An auto class, or a model's own class.
        config: The model's config.

    Raises:
        EmbedkitError: If the auto class does not cover this architecture.
    """
    if not hasattr(kind, "_model_mapping"):
        return kind
    if type(config) not in kind._model_mapping:
        raise EmbedkitError(
            f"transformers has no {kind.__name__} for {config.model_type} models. Choose another backbone."
        )
    found = kind._model_mapping[type(config)]
    classes = found if isinstance(found, tuple | list) else (found,)
    return next((each for each in classes if each.__name__ in (config.architectures or ())), classes[0])


def read_model(
    kind: Any, weights: Path | Mapping[str, torch.Tensor], config: Any, **options: Any
) -> tuple[Any, dict[str, Any]]:
    """Load a model in float32, and return it with the library's report of missing and unexpected keys.

    Args:
        kind: An auto class, or the model's own class.
        weights: A folder, or tensors under the names of any release of transformers.
        config: The model's config.
        **options: Passed to `from_pretrained`.
    """
    folder, state = (weights, None) if isinstance(weights, Path) else (None, dict(weights))
    return model_class(kind, config).from_pretrained(
        folder,
        config=config,
        state_dict=state,
        dtype=torch.float32,
        output_loading_info=True,
        **LOCAL,
        **options,
    )


def require_loaded(name: str, missing: Iterable[str]) -> None:
    """Check that no weight is missing.

    Args:
        name: The model, for the message.
        missing: The weights that the features need and the files lack.

    Raises:
        EmbedkitError: If there are any.
    """
    if keys := sorted(missing):
        raise EmbedkitError(
            f"{name} has no weights for {some(keys)}, so its features would be random. "
            "Check the files, or choose a --pooling that does not need them."
        )


def drop_untrained_pooler(name: str, model: Any, missing: Iterable[str], needed: bool = False) -> None:
    """Remove a pooler that was not loaded, since its random weights would change the fingerprint.

    Args:
        name: The model's name, for the message.
        model: The model, which is changed in place.
        missing: Those of its keys that the files lack.
        needed: Whether the features are the pooler's output.

    Raises:
        EmbedkitError: If a weight is missing that the features need.
    """
    missing = set(missing)
    require_loaded(name, {key for key in missing if needed or "pooler" not in key})
    for layer in {key.rpartition(".")[0] for key in missing}:
        model.set_submodule(layer, torch.nn.Identity())


def part_of(model: Any, part: Any, missing: Iterable[str]) -> set[str]:
    """Those of a model's missing keys that lie in one of its parts, as that part names them.

    Args:
        model: The whole model.
        part: A submodule, or the model itself.
        missing: Keys of the whole model.
    """
    prefix = next(f"{name}.".lstrip(".") for name, module in model.named_modules() if module is part)
    return {key.removeprefix(prefix) for key in missing if key.startswith(prefix)}
