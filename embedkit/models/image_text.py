"""An image-text model, such as SigLIP or CLIP, which embeds pictures and words in one space."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from embedkit.errors import EmbedkitError
from embedkit.inputs.base import Unreadable
from embedkit.inputs.image import open_picture
from embedkit.models.devices import find_device, native_precisions
from embedkit.models.loaders.hub import local_folder
from embedkit.models.loaders.pretrained import quietly

DECODED_SIDE = 448  # a large JPEG need not be decoded in full


class ImageTextModel:
    """Embeds pictures and phrases as vectors of length one."""

    @quietly()
    def __init__(self, name: str, device: str) -> None:
        """Load the model, in 16 bits where the device has them natively.

        Args:
            name: hf:REPOSITORY, or a folder in the format of transformers.
            device: auto, cpu, cuda or cuda:N.

        Raises:
            EmbedkitError: If it cannot be loaded, or does not embed both pictures and texts.
        """
        self.device = find_device(device)
        self.dtype = getattr(torch, (*native_precisions(self.device), "float32")[0])
        try:
            source = local_folder(str(Path(name.removeprefix("hf:")).expanduser()))
            self.model = transformers.AutoModel.from_pretrained(
                source, dtype=self.dtype, trust_remote_code=False
            )
            if not all(hasattr(self.model, f"get_{kind}_features") for kind in ("image", "text")):
                raise ValueError("it is not an image-text model such as SigLIP or CLIP")
            self.processor = transformers.AutoProcessor.from_pretrained(source, trust_remote_code=False)
        except (OSError, ValueError, RuntimeError) as error:
            reason = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
            reason = reason.removeprefix(f"Cannot load {name.removeprefix('hf:')}: ")
            raise EmbedkitError(
                f"Cannot load {name}: {reason}. Give --describe-with another model or its folder, or none."
            ) from error
        self.model.to(self.device).eval()

    def pictures(self, paths: Sequence[Any]) -> np.ndarray:
        """Embed one batch of pictures.

        Args:
            paths: Their files, or references to their bytes.

        Raises:
            EmbedkitError: If one cannot be read.
        """
        pictures = []
        for path in paths:
            try:
                pictures.append(open_picture(path, DECODED_SIDE))
            except Unreadable as error:
                raise EmbedkitError(
                    f"{path} cannot be read: {error}. Replace it and repeat `extract`."
                ) from None
        return self._embed(
            self.model.get_image_features, self.processor(images=pictures, return_tensors="pt")
        )

    def phrases(self, texts: Sequence[str]) -> np.ndarray:
        """Embed one batch of phrases.

        Args:
            texts: The phrases.
        """
        # SigLIP was trained on texts that are padded to its full length, and needs them so.
        length = self.model.config.text_config.max_position_embeddings
        tokens = self.processor.tokenizer(
            list(texts), padding="max_length", max_length=length, truncation=True, return_tensors="pt"
        )
        return self._embed(self.model.get_text_features, tokens)

    @torch.inference_mode()
    def _embed(self, encoder: Any, inputs: Any) -> np.ndarray:
        moved = {
            name: tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)
            for name, tensor in inputs.items()
        }
        return torch.nn.functional.normalize(encoder(**moved).pooler_output.float()).cpu().numpy()
