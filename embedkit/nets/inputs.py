"""From pictures and texts to the tensors that a model takes."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from PIL import Image

from embedkit.errors import EmbedkitError
from embedkit.nets.options import ONLY_FOR, BackboneSpec
from embedkit.store.digests import fingerprint
from embedkit.store.pictures import open_picture

Batch = dict[str, torch.Tensor]
T = TypeVar("T")
U = TypeVar("U")

CROP_AREA, CROP_ASPECT = (0.7, 1.0), (3 / 4, 4 / 3)
# A tokenizer needs memory for the whole text, and what lies this far out is cut off anyway.
CHARACTERS_PER_TOKEN = 100
TEXT_WINDOW = 16_384


@dataclass(frozen=True)
class PictureSteps:
    """Resize, crop the centre, normalise. Sizes are (height, width)."""

    kind: ClassVar[str] = "picture"

    resize: tuple[int, int]
    crop: tuple[int, int]
    squash: bool  # resize to exactly `resize`, instead of covering it at the picture's aspect ratio
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    floor_crop: bool = False  # transformers rounds an odd margin down; torchvision to even

    def overridden(self, spec: BackboneSpec) -> "PictureSteps":
        _refuse(spec, "text")
        crop = (spec.image_size,) * 2 if spec.image_size else self.crop
        in_step = (self.resize[0] * crop[0] // self.crop[0], self.resize[1] * crop[1] // self.crop[1])
        resize = (spec.resize, spec.resize) if spec.resize else in_step
        if resize[0] < crop[0] or resize[1] < crop[1]:
            raise EmbedkitError(
                f"--resize {resize[0]} is less than the crop of {crop[0]}. Lower --image-size too."
            )
        return replace(
            self,
            resize=resize,
            crop=crop,
            squash=self.squash if spec.squash is None else spec.squash,
            interpolation=spec.interpolation or self.interpolation,
            mean=tuple(spec.mean or self.mean),
            std=tuple(spec.std or self.std),
        )

    def describe(self) -> dict[str, Any]:
        return asdict(self)

    def fit(self, picture: Image.Image) -> np.ndarray:
        """Height × width × 3 bytes."""
        height, width = self.resize
        if not self.squash:
            if picture.width * height >= picture.height * width:
                width = int(height * picture.width / picture.height)
            else:
                height = int(width * picture.height / picture.width)
        rounded: Callable[[float], int] = int if self.floor_crop else round
        top, left = rounded((height - self.crop[0]) / 2), rounded((width - self.crop[1]) / 2)
        box = (left, top, left + self.crop[1], top + self.crop[0])
        if height * width > 16 * self.crop[0] * self.crop[1]:  # a thin strip would grow without bound
            scales = (picture.width / width, picture.height / height) * 2
            source: Any = tuple(edge * scale for edge, scale in zip(box, scales, strict=True))
            return np.asarray(picture.resize(self.crop[::-1], self._filter, source))
        return np.asarray(picture.resize((width, height), self._filter).crop(box))

    def read(self, path: str, quick: bool = False) -> np.ndarray:
        """With `quick`, a large JPEG is decoded at reduced scale, but at least at twice the size needed."""
        return self.fit(open_picture(path, 2 * max(self.resize) if quick else None))

    def read_augmented(self, path: str, flip: bool, rng: np.random.Generator) -> np.ndarray:
        """A random crop of 70–100% of the area at an aspect of 3/4 to 4/3, mirrored half of the time."""
        picture = open_picture(path, 2 * max(self.resize))
        areas = rng.uniform(*CROP_AREA, 10) * picture.width * picture.height
        aspects = np.exp(rng.uniform(np.log(CROP_ASPECT[0]), np.log(CROP_ASPECT[1]), 10))
        fitting = (
            (w, h) for w, h in zip((areas * aspects) ** 0.5, (areas / aspects) ** 0.5, strict=True)
            if w <= picture.width and h <= picture.height
        )  # fmt: skip
        largest = (
            min(picture.width, picture.height * CROP_ASPECT[1]),
            min(picture.height, picture.width / CROP_ASPECT[0]),
        )
        width, height = next(fitting, largest)
        left, top = rng.uniform(0, picture.width - width), rng.uniform(0, picture.height - height)
        box = (left, top, min(left + width, picture.width), min(top + height, picture.height))
        pixels = np.asarray(picture.resize(self.crop[::-1], self._filter, box))
        return pixels[:, ::-1] if flip and rng.random() < 0.5 else pixels

    def collate(self, pictures: Sequence[np.ndarray]) -> Batch:
        return {"pixels": torch.from_numpy(np.stack(pictures))}

    @property
    def _filter(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]


@dataclass(frozen=True)
class TextSteps:
    kind: ClassVar[str] = "text"

    tokenizer: Any
    max_length: int

    def overridden(self, spec: BackboneSpec) -> "TextSteps":
        _refuse(spec, "picture")
        return replace(self, max_length=spec.max_length or self.max_length)

    def describe(self) -> dict[str, Any]:
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        self.encode([("",)])  # the tokenizer's description includes the settings of its last call
        rules = backend.to_str() if backend else sorted(self.tokenizer.get_vocab().items())
        return {
            "max_length": self.max_length,
            "tokenizer": fingerprint(rules, self.tokenizer.truncation_side),
        }

    def encode(self, texts: Sequence[tuple[str, ...]], spare: int = 0) -> list[dict[str, list[int]]]:
        longest = self.max_length * CHARACTERS_PER_TOKEN
        kept = slice(-longest, None) if self.tokenizer.truncation_side == "left" else slice(longest)
        parts = [[text[kept] for text in part] for part in zip(*texts, strict=True)]
        encoded = self.tokenizer(
            *parts, truncation=True, max_length=self.max_length + spare, return_attention_mask=True
        )
        return [dict(zip(encoded.keys(), row, strict=True)) for row in zip(*encoded.values(), strict=True)]

    def count_truncated(self, texts: Sequence[tuple[str, ...]]) -> int:
        room = self.max_length - self.tokenizer.num_special_tokens_to_add(pair=True) - 2
        long = [parts for parts in texts if sum(len(part.encode()) for part in parts) > room]
        windows = (
            self.encode(long[at : at + TEXT_WINDOW], spare=1) for at in range(0, len(long), TEXT_WINDOW)
        )
        return sum(len(row["input_ids"]) > self.max_length for window in windows for row in window)

    def collate(self, rows: Sequence[dict[str, list[int]]]) -> Batch:
        """Pad on the right, which leaves every real token's position as it is."""
        longest = max(1, *(len(row["input_ids"]) for row in rows))
        batch = {}
        for name in rows[0]:
            values = np.full(
                (len(rows), longest), self.tokenizer.pad_token_id if name == "input_ids" else 0, np.int64
            )
            for line, row in zip(values, rows, strict=True):
                line[: len(row[name])] = row[name]
            batch[name] = torch.from_numpy(values)
        return batch


def _refuse(spec: BackboneSpec, kind: str) -> None:
    for name in ONLY_FOR[kind]:
        if getattr(spec, name) is not None:
            raise EmbedkitError(
                f"--{name.replace('_', '-')} is for {kind}s, which {spec.name} does not take. Leave it out."
            )


def ahead(work: Callable[[T], U], items: Iterable[T], threads: int) -> Iterator[U]:
    """`map`, with the next few results being made in threads. Pillow and the tokenizers let go of the GIL."""
    pool = ThreadPoolExecutor(threads)
    waiting: deque[Future[U]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
