"""LoRA and similar adapters: merging one into its base model through peft, and writing it with a new head."""

import json
import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from embedkit.errors import EmbedkitError, some
from embedkit.files import remove
from embedkit.models.loaders.hub import local_folder
from embedkit.models.loaders.pretrained import (
    State,
    is_classifier,
    model_class,
    output_layer,
    read_config,
    read_model,
)
from embedkit.models.loaders.renaming import current_names

SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."  # peft puts this before the model's own keys
TASKS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}


@dataclass(frozen=True)
class Adapter:
    """An adapter and the model that it changes.

    Attributes:
        folder: The adapter's files.
        base: The base model, as a folder or a repository.
    """

    folder: Path
    base: str

    @cached_property
    def base_folder(self) -> Path:
        """The base model's files, which are downloaded if need be."""
        return local_folder(self.base)

    def merged(self) -> tuple[Any, State]:
        """The config and the weights of the adapted model, without any weight that neither folder holds.

        Raises:
            EmbedkitError: If peft is missing, or the adapter does not fit its base or cannot be merged.
        """
        peft = require_peft(self.folder)
        settings, config = peft.PeftConfig.from_pretrained(str(self.folder)), read_config(self.base_folder)
        if settings.is_prompt_learning:
            raise EmbedkitError(
                f"{self.folder} adds virtual tokens, which cannot be merged into the weights. Use a LoRA adapter."
            )
        named = (settings.auto_mapping or {}).get("base_model_class", "")
        auto = getattr(transformers, TASKS.get(settings.task_type, "AutoModel"))
        kind = model_class(getattr(transformers, named, auto), config)
        config.architectures, stored = [kind.__name__], self._tensors()
        model, report = read_model(kind, self.base_folder, config)
        last = output_layer(model)
        if is_classifier(config) and (head := stored.get(f"{last}.weight")) is not None:
            old, model.config.num_labels = model.get_submodule(last), len(head)
            model.set_submodule(last, torch.nn.Linear(old.in_features, len(head), bias=old.bias is not None))
        untrained = set(report["missing_keys"]) - stored.keys()
        if is_classifier(config) and (needed := [key for key in untrained if not key.startswith(f"{last}.")]):
            raise EmbedkitError(
                f"Neither {self.folder} nor {self.base} holds {some(sorted(needed))}, so the model's output would be "
                "random. Save the adapter with those layers in `modules_to_save`."
            )
        model = self._applied(peft, model, settings, _retargeted(model, settings, stored))
        return model.config, {key: value for key, value in model.state_dict().items() if key not in untrained}

    def save_with_head(self, model: Any, last: str, folder: Path) -> bool:
        """Write this adapter with a model's last layer, and return whether it then gives that model.

        If it does not, as after training all weights, nothing is left.

        Args:
            model: The merged model.
            last: The name of its last layer.
            folder: A new folder.
        """
        settings, stored = _settings(self.folder), self._tensors()
        if f"{last}.weight" not in stored:
            settings["modules_to_save"] = [*(settings.get("modules_to_save") or ()), last]
        stored = {key: value for key, value in stored.items() if not key.startswith(f"{last}.")}
        stored |= model.get_submodule(last).state_dict(prefix=f"{last}.")
        folder.mkdir()
        (folder / SETTINGS).write_text(json.dumps(settings, indent=1))
        tensors = {PREFIX + key: value.cpu().contiguous() for key, value in stored.items()}
        save_file(tensors, folder / WEIGHTS, {"format": "pt"})
        try:
            found = Adapter(folder, str(self.base_folder)).merged()[1]
            torch.testing.assert_close(found, dict(model.state_dict()), check_device=False)
        except (AssertionError, EmbedkitError):
            remove(folder)
        return folder.exists()

    def _tensors(self) -> State:
        stored = require_peft(self.folder).load_peft_weights(str(self.folder), device="cpu")
        return {key.removeprefix(PREFIX): value for key, value in stored.items()}

    def _applied(self, peft: Any, model: Any, settings: Any, stored: State) -> Any:
        try:
            with warnings.catch_warnings(action="ignore"):  # they name keys that are checked here
                adapted = peft.get_peft_model(model, settings)
                report = peft.set_peft_model_state_dict(
                    adapted, {PREFIX + key: stored[key] for key in stored}
                )
                missing = [
                    key for key in report.missing_keys if "default" in key.split(".")
                ]  # the adapter's name
                if keys := [*missing, *report.unexpected_keys]:
                    raise ValueError(f"only one of them has {some(keys, 2)}")
                return adapted.merge_and_unload()
        except (ValueError, RuntimeError, KeyError, AttributeError, NotImplementedError) as error:
            reason = " ".join(str(error).split())[:200].rstrip(".")
            raise EmbedkitError(
                f"The adapter {self.folder} cannot be merged into {self.base}: {reason}. Give the model that it was "
                "trained on as --backbone, and the adapter after --checkpoint."
            ) from error


def find_adapter(path: Path, base: str | None = None) -> Adapter | None:
    """The adapter at a path, or None if something else is there.

    Args:
        path: A folder, or a weights file in one.
        base: The base model. By default, the one that the adapter names.

    Raises:
        EmbedkitError: If the adapter's settings or its base model are not to be found.
    """
    folder = path.parent if path.stem == Path(WEIGHTS).stem and path.is_file() else path
    if not (folder / SETTINGS).is_file():
        if folder != path:
            raise EmbedkitError(f"{path} is an adapter, but its {SETTINGS} is not beside it. Put it there.")
        return None
    if not any(folder.glob("adapter_model.*")):  # peft would look for a repository of that name
        raise EmbedkitError(f"{folder} has no {WEIGHTS}. Save the adapter again.")
    return Adapter(folder, base or _named_base(folder))


def require_peft(folder: Path) -> Any:
    """Import and return peft.

    Args:
        folder: The adapter that needs it, for the message.

    Raises:
        EmbedkitError: If it is not installed.
    """
    try:
        import peft
    except ImportError:
        raise EmbedkitError(
            f"{folder} is an adapter, which needs peft. Install the extra: pip install '.[peft]'."
        ) from None
    return peft


def _retargeted(model: Any, settings: Any, stored: State) -> State:
    """Point a LoRA adapter and its settings at layers that transformers has renamed since it was trained."""
    present = dict(model.named_modules()).keys()
    if _lora_layers(stored) <= present or settings.rank_pattern or settings.alpha_pattern:
        return stored
    renamed = {new: stored[old] for old, new in current_names(model, stored).items()}
    if not _lora_layers(renamed) <= present:
        return stored
    settings.target_modules, settings.layers_to_transform = _lora_layers(renamed), None
    return renamed


def _lora_layers(stored: State) -> set[str]:
    return {key.partition(".lora_")[0] for key in stored if ".lora_" in key}


def _settings(folder: Path) -> dict[str, Any]:
    return json.loads((folder / SETTINGS).read_bytes())


def _named_base(folder: Path) -> str:
    name = _settings(folder).get("base_model_name_or_path") or ""
    # A relative path starts where the training ran, which is usually above the adapter.
    for start in (*folder.resolve().parents, Path.cwd()) if name else ():
        if (start / name / "config.json").is_file():
            return str((start / name).resolve())
    if not name or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise EmbedkitError(
            f"The base model of the adapter {folder} is not at {name!r}. Give it as --backbone, and the adapter "
            "after --checkpoint."
        )
    return name
