"""Pictures: decoding them as a person sees them, and preparing them for a model."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
import xxhash
from PIL import Image, ImageOps
from typing_extensions import override

from embedkit.config import BackboneSpec
from embedkit.core.threads import prefetch, row_slices
from embedkit.digests import DIGEST, file_digest, value_digests
from embedkit.errors import EmbedkitError
from embedkit.inputs import embedded
from embedkit.inputs.base import Batch, Example, Faults, InputKind, Transform, Unreadable
from embedkit.inputs.embedded import Picture
from embedkit.inputs.paths import NO_FILE, SUFFIX, on_disk, picture_files

T = TypeVar("T")

FILES_PER_JOB, READERS = 128, 4
# On a CPU, a batch whose activations stay in the cache is far faster than a large one.
PIXELS_PER_THREAD, MOST_PER_BATCH = 4 * 224 * 224, 512
MOST_PIXELS = 250_000_000
# Named one by one, because Pillow would hand an EPS file to Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")
CROP_AREA, CROP_ASPECT = (0.7, 1.0), (3 / 4, 4 / 3)


def open_picture(source: Picture, at_least: int | None = None) -> Image.Image:
    """Decode a picture as upright 8-bit RGB, on white where it is transparent.

    Args:
        source: A file or a reference to bytes, in one of `FORMATS`.
        at_least: If given, a large JPEG may be decoded at reduced scale, down to this many pixels a side.

    Raises:
        Unreadable: If the file is missing, damaged, too large or not a picture.
    """
    try:
        with _opened(
            on_disk(source) if isinstance(source, str) else bytes(embedded.content_of(source))
        ) as picture:
            if picture.width * picture.height > MOST_PIXELS:
                raise Unreadable(f"over the limit of {MOST_PIXELS:,} pixels; scale it down")
            if at_least:
                picture.draft(None, (at_least, at_least))
            picture.load()
            ImageOps.exif_transpose(picture, in_place=True)
            return _as_rgb(picture)
    except Image.DecompressionBombError:  # the TIFF and GIF readers apply Pillow's limit themselves
        raise Unreadable("over Pillow's limit on pixels; scale it down") from None
    except Image.UnidentifiedImageError:
        raise Unreadable("not a picture in a known format") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise Unreadable(getattr(error, "strerror", None) or str(error)) from None


def _opened(source: str | Path | bytes) -> Image.Image:
    """`Image.open` without its limit on pixels, which belongs to the whole process and is lower than ours."""
    Image.init()
    if isinstance(source, bytes):
        start = source[:16]
    else:
        with open(source, "rb", buffering=0) as file:  # noqa: PTH123 - building a Path costs as much as this read
            start = file.read(16)
    for read, accepts in (Image.OPEN[name] for name in FORMATS if name in Image.OPEN):
        if accepts and accepts(start) is True:
            with suppress(SyntaxError):  # a plugin raises this for a file that is not in its format
                return read(io.BytesIO(source) if isinstance(source, bytes) else source, None)  # type: ignore[arg-type]
    raise Image.UnidentifiedImageError


def _has_picture_header(path: Path) -> bool:
    try:
        _opened(path).close()
    except Image.UnidentifiedImageError:
        return False
    except Image.DecompressionBombError:
        pass  # still a picture; `open_picture` reports it as too large
    return True


def _as_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode == "F" or picture.mode.startswith("I"):
        picture = _as_8_bits(picture)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _as_8_bits(picture: Image.Image) -> Image.Image:
    """Scale to 8 bits, where Pillow would clip. White is 65535 for 16 bits, or else the least usual maximum."""
    values = np.nan_to_num(np.asarray(picture, np.float32), posinf=0).clip(min=0)
    whites = (65535,) if picture.mode.startswith("I;16") else (1, 255, 65535)
    white = next((white for white in whites if values.max() <= white), values.max())
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))


class Pictures(InputKind):
    """An input is the path of a picture file, or a reference to a picture in a shard or a table.

    Attributes:
        name: The key in `KINDS`.
        columns: The path, which is also the row's default id.
        options: Those for resizing, cropping and normalising.
        training: SGD with a cosine schedule.
        hub_task: The pipeline tag of a model card.
        folder_weight: Above 1, so that a caption beside each picture does not make a data set of texts.
    """

    name = "picture"
    columns = ("path",)
    options = ("image_size", "resize", "squash", "interpolation", "mean", "std")
    training: ClassVar = {"epochs": 10, "optimizer": "sgd", "schedule": "cosine"}
    hub_task = "image-classification"
    folder_weight = 2.0

    @override
    def parse(
        self, cells: Sequence[list[Any]], root: Path, where: Callable[[int], str]
    ) -> tuple[list[Picture], list[str]]:
        paths = [cell.strip().replace("\\", "/") if isinstance(cell, str) else cell for cell in cells[0]]
        if "" in paths:
            raise EmbedkitError(
                f"{where(paths.index(''))}: the path is empty. Fill it in, or delete the row."
            )
        return picture_files(paths, root, where), [path if isinstance(path, str) else "" for path in paths]

    @override
    def owns_file(self, path: Path) -> bool:
        # By its extension, so that a damaged picture is reported later; by its content if it has none.
        return bool(SUFFIX.fullmatch(path.suffix)) if path.suffix else _has_picture_header(path)

    @override
    def digests(self, inputs: Sequence[Picture]) -> tuple[np.ndarray, Faults]:
        faults = {}

        def digest(row: int, picture: Picture) -> bytes:
            try:
                if isinstance(picture, str):
                    return file_digest(on_disk(picture))
                return xxhash.xxh3_128_digest(embedded.content_of(picture))
            except (OSError, Unreadable) as error:
                faults[row] = getattr(error, "strerror", None) or str(error)
                return xxhash.xxh3_128_digest(f"unreadable row {row}".encode())

        return np.array(_for_each(digest, inputs), DIGEST), faults

    @override
    def table_digests(self, inputs: Sequence[Picture], ids: Sequence[str]) -> np.ndarray:
        return value_digests(ids)

    @override
    def missing(self, inputs: Sequence[Picture]) -> Faults:
        files = ((row, path) for row, path in enumerate(inputs) if isinstance(path, str))
        return {row: NO_FILE for row, path in files if not os.path.isfile(on_disk(path))}  # noqa: PTH113 - never raises

    @override
    def undecodable(self, inputs: Sequence[Picture]) -> Faults:
        def reason(_: int, picture: Picture) -> str | None:
            try:
                open_picture(picture, at_least=8)
            except Unreadable as error:
                return str(error)
            return None

        return {row: why for row, why in enumerate(_for_each(reason, inputs)) if why}

    @override
    def fetched(self, inputs: Sequence[Picture]) -> list[Picture]:
        return embedded.fetched(inputs)

    @override
    def in_batches(
        self, inputs: Sequence[Picture], batches: Iterable[np.ndarray]
    ) -> Iterator[tuple[np.ndarray, Sequence[Picture]]]:
        return embedded.fetched_batches(inputs, batches)

    @override
    def write_copy(self, inputs: Sequence[Picture], path: Path) -> None:
        embedded.write_copy(inputs, path)

    @override
    def in_copy(self, inputs: Sequence[Picture], path: Path) -> list[Picture]:
        return embedded.in_copy(inputs, path)

    @override
    def preview(self, name: str, value: Picture) -> Example:
        return Example(name, picture=value)

    @override
    def in_words(self, described: Mapping[str, Any]) -> str | None:
        if "crop" not in described:
            return None
        resize, crop = ("×".join(map(str, described[name])) for name in ("resize", "crop"))
        resized = (
            f"resize to {resize}" if described["squash"] else f"shorter side to {min(described['resize'])}"
        )
        mean, std = (",".join(f"{value:.3g}" for value in described[name]) for name in ("mean", "std"))
        colours = "grey" if len(described["mean"]) == 1 else "RGB"
        start = f"upright {colours} on white, {resized} ({described['interpolation']})"
        return f"{start}, crop {crop}, mean {mean}, std {std}"


PICTURE = Pictures()


def _for_each(work: Callable[[int, Picture], T], pictures: Sequence[Picture]) -> list[T]:
    size = embedded.ROWS_PER_FETCH if any(map(embedded.is_streamed, pictures)) else FILES_PER_JOB
    rows = np.arange(len(pictures))
    jobs = embedded.fetched_batches(pictures, (rows[part] for part in row_slices(len(rows), size)))
    done = prefetch(lambda job: list(map(work, job[0].tolist(), job[1])), jobs, READERS)
    return [result for results in done for result in results]


@dataclass(frozen=True)
class ImageTransform(Transform):
    """Resize, crop the centre, and normalise.

    Attributes:
        kind: Pictures.
        resize: The (height, width) before the crop.
        crop: The (height, width) that the model sees.
        squash: Resize to exactly `resize`, instead of covering it at the picture's aspect ratio.
        interpolation: The name of a Pillow filter, such as "bicubic".
        mean: The normalising mean of red, green and blue, on a scale of 0 to 1.
        std: The normalising standard deviation, on the same scale.
        floor_crop: Round half of an odd margin down, as transformers does. torchvision rounds to even.
    """

    kind: ClassVar = PICTURE

    resize: tuple[int, int]
    crop: tuple[int, int]
    squash: bool
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    floor_crop: bool = False

    def overridden(self, spec: BackboneSpec) -> "ImageTransform":
        """Return this transform with the user's options applied.

        Args:
            spec: The options. A new `image_size` scales the resize with it, unless `resize` is given too.

        Raises:
            EmbedkitError: If the resize would be smaller than the crop.
        """
        crop = (spec.image_size,) * 2 if spec.image_size else self.crop
        scaled_resize = (self.resize[0] * crop[0] // self.crop[0], self.resize[1] * crop[1] // self.crop[1])
        resize = (spec.resize, spec.resize) if spec.resize else scaled_resize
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

    @override
    def describe(self) -> dict[str, Any]:
        return asdict(self)

    def fit(self, picture: Image.Image) -> np.ndarray:
        """Resize and crop a picture, and return it as height × width × 3 bytes.

        Args:
            picture: An RGB picture of any size.
        """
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

    @override
    def load(self, values: Sequence[Picture], quick: bool = False) -> tuple[list[np.ndarray], Faults]:
        # With `quick`, a large JPEG is decoded at reduced scale, but at least at twice the size needed.
        pictures, faults = [], {}
        for place, path in enumerate(embedded.fetched(values)):
            try:
                pictures.append(self.fit(open_picture(path, 2 * max(self.resize) if quick else None)))
            except Unreadable as error:
                faults[place] = str(error)
        return pictures, faults

    @override
    def load_for_training(
        self, values: Sequence[Picture], augment: str | None, random: Callable[[int], np.random.Generator]
    ) -> list[np.ndarray]:
        if augment == "none":
            return [self.fit(open_picture(path)) for path in values]
        return [
            self.read_augmented(path, augment == "crop-flip", random(at)) for at, path in enumerate(values)
        ]

    def read_augmented(self, path: Picture, flip: bool, rng: np.random.Generator) -> np.ndarray:
        """Return a random crop of 70–100% of the area, at an aspect ratio of 3/4 to 4/3, resized to `crop`.

        Args:
            path: The picture's file, or a reference to its bytes.
            flip: Whether to mirror it half of the time.
            rng: Decides the crop and the mirroring.
        """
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

    @override
    def collate(self, loaded: Sequence[np.ndarray]) -> Batch:
        import torch

        return {"pixels": torch.from_numpy(np.stack(loaded))}

    @override
    def constants(self) -> Mapping[str, Any]:
        import torch

        return {"mean": torch.tensor(self.mean) * 255, "std": torch.tensor(self.std) * 255}

    @override
    def model_inputs(self, batch: Batch, constants: Mapping[str, Any], dtype: Any) -> Batch:
        # Pictures are copied to the device as bytes, and normalised there.
        pixels = ((batch["pixels"] - constants["mean"]) / constants["std"]).to(dtype)
        return {"pixel_values": pixels.permute(0, 3, 1, 2)}  # which is channels-last already

    @override
    def placeholder(self) -> np.ndarray:
        return np.full((*self.crop, 3), 128, np.uint8)

    @override
    def rows_per_batch(self, scale: int) -> int:
        return min(max(1, scale * PIXELS_PER_THREAD // (self.crop[0] * self.crop[1])), MOST_PER_BATCH)

    @property
    def _filter(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]
