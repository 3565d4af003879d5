"""Texts and pairs of texts: reading them from a manifest, tokenising them, and batching them by length."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from typing_extensions import override

from embedkit.config import BackboneSpec
from embedkit.core.threads import prefetch, row_slices
from embedkit.digests import fingerprint
from embedkit.errors import EmbedkitError
from embedkit.inputs.base import Batch, Batching, Example, Faults, InputKind, LoadedBatch, Transform

# A tokenizer needs memory for the whole text, so text is first cut to this many characters per token.
# What lies beyond would be truncated anyway.
CHARACTERS_PER_TOKEN = 100
TEXT_WINDOW = 16_384  # rows that are tokenised, and sorted by length, together
TOKENS_PER_THREAD = 512
TRAINING_PIECE_ROWS = 8


class Texts(InputKind):
    """An input is a tuple of one or two strings.

    Attributes:
        name: The key in `KINDS`.
        columns: The text and, optionally, the second text of a pair.
        options: The limit on tokens.
        training: AdamW with a linear schedule.
        hub_task: The pipeline tag of a model card.
    """

    name = "text"
    columns = ("text", "text_pair")
    options = ("max_length",)
    training: ClassVar = {"epochs": 3, "optimizer": "adamw", "schedule": "linear"}
    hub_task = "text-classification"

    @override
    def parse(
        self, cells: Sequence[list[str]], root: Path, where: Callable[[int], str]
    ) -> tuple[list[tuple[str, ...]], None]:
        parts = cells if any(cells[-1]) else cells[:1]
        columns = ([cell.replace("\r\n", "\n") for cell in part] for part in parts)
        return list(zip(*columns, strict=True)), None

    @override
    def owns_file(self, path: Path) -> bool:
        return path.suffix.lower() == ".txt"

    @override
    def cell_for_file(self, root: Path, name: str, encoding: str) -> str:
        try:
            return (root / name).read_text(encoding).removeprefix("\ufeff")
        except UnicodeDecodeError:
            raise EmbedkitError(
                f"{root / name} is not {encoding} text. Save it as UTF-8, or give --encoding."
            ) from None

    @override
    def is_blank(self, value: tuple[str, ...]) -> bool:
        return not any(value)

    @override
    def is_pair(self, value: tuple[str, ...]) -> bool:
        return len(value) == 2

    @override
    def preview(self, name: str, value: tuple[str, ...]) -> Example:
        return Example(name, texts=value)

    @override
    def in_words(self, described: Mapping[str, Any]) -> str | None:
        return f"up to {described['max_length']} tokens" if "max_length" in described else None


TEXT = Texts()


@dataclass(frozen=True)
class TextTransform(Transform):
    """Tokenise, truncate and pad.

    Attributes:
        kind: Texts.
        fixed_shape: False, since each batch is padded only to its longest text.
        tokenizer: A Hugging Face tokenizer.
        max_length: The most tokens per input, including special tokens.
        prompt: Is put before each text, or before the first of a pair.
        pads: False for a model whose features change with padding, so that a batch holds texts of one length.
    """

    kind: ClassVar = TEXT
    fixed_shape: ClassVar = False

    tokenizer: Any
    max_length: int
    prompt: str = ""
    pads: bool = True

    def overridden(self, spec: BackboneSpec) -> "TextTransform":
        """Return this transform with the user's options applied.

        Args:
            spec: The options, of which only `max_length` is read.
        """
        return replace(self, max_length=spec.max_length or self.max_length)

    @override
    def describe(self) -> dict[str, Any]:
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        self.encode([("",)])  # the tokenizer's description includes the settings of its last call
        rules = backend.to_str() if backend else sorted(self.tokenizer.get_vocab().items())
        return {
            "max_length": self.max_length,
            "tokenizer": fingerprint(rules, self.tokenizer.truncation_side),
            **({"prompt": self.prompt} if self.prompt else {}),
            **({} if self.pads else {"pads": False}),
        }

    def encode(self, texts: Sequence[tuple[str, ...]], spare: int = 0) -> list[dict[str, list[int]]]:
        """Tokenise and truncate, and return each input's unpadded token ids and masks, by the model's names.

        Args:
            texts: Inputs that are all single texts or all pairs.
            spare: Tokens to allow beyond `max_length`, to find out which inputs exceed it.
        """
        longest = self.max_length * CHARACTERS_PER_TOKEN
        kept = slice(-longest, None) if self.tokenizer.truncation_side == "left" else slice(longest)
        parts = [[text[kept] for text in part] for part in zip(*texts, strict=True)]
        if self.prompt:
            parts[0] = [self.prompt + text for text in parts[0]]
        encoded = self.tokenizer(
            *parts, truncation=True, max_length=self.max_length + spare, return_attention_mask=True
        )
        return [dict(zip(encoded.keys(), row, strict=True)) for row in zip(*encoded.values(), strict=True)]

    @override
    def load(self, values: Sequence[tuple[str, ...]], quick: bool = False) -> tuple[list[Any], Faults]:
        return self.encode(values), {}

    @override
    def batches(self, inputs: Sequence[Any], wanted: np.ndarray, batching: Batching) -> Iterator[LoadedBatch]:
        # Batch texts of similar length, so that hardly any padding is computed.
        windows = [part for part in row_slices(len(inputs), TEXT_WINDOW) if wanted[part].any()]
        for window, encoded in zip(
            windows, prefetch(lambda part: self.encode(inputs[part]), windows, 1), strict=True
        ):
            lengths = np.array([max(1, len(row["input_ids"])) for row in encoded])
            order = np.argsort(-lengths, kind="stable")
            while len(order):
                size = batching.rows or max(1, batching.scale * TOKENS_PER_THREAD // lengths[order[0]])
                if not self.pads:
                    size = np.count_nonzero(lengths[order[:size]] == lengths[order[0]])
                rows, order = order[:size], order[size:]
                if len(rows := rows[wanted[window.start + rows]]):
                    tensors = batching.stage(self.collate([encoded[row] for row in rows]))
                    yield LoadedBatch(window.start + rows, tensors, {})

    @override
    def training_pieces(self, loaded: Sequence[Any]) -> list[np.ndarray]:
        # Micro-batches of similar length give the same gradient with far less padding.
        order = np.argsort([len(row["input_ids"]) for row in loaded], kind="stable")
        return np.array_split(order, -(-len(order) // TRAINING_PIECE_ROWS))

    @override
    def loader_threads(self, available: int) -> int:
        return 1  # a tokenizer keeps the settings of its last call, and has threads of its own

    @override
    def truncation(self, inputs: Sequence[tuple[str, ...]]) -> tuple[int, str]:
        room = self.max_length - self.tokenizer.num_special_tokens_to_add(pair=True) - 2
        room -= len(self.prompt.encode())
        long = [parts for parts in inputs if sum(len(part.encode()) for part in parts) > room]
        windows = (
            self.encode(long[at : at + TEXT_WINDOW], spare=1) for at in range(0, len(long), TEXT_WINDOW)
        )
        count = sum(len(row["input_ids"]) > self.max_length for window in windows for row in window)
        return count, f"{count} of {len(inputs)} texts are cut to {self.max_length} tokens"

    @override
    def collate(self, loaded: Sequence[dict[str, list[int]]]) -> Batch:
        # Pad on the right, which leaves every real token's position as it is.
        import torch

        longest = max(1, *(len(row["input_ids"]) for row in loaded))
        batch = {}
        for name in loaded[0]:
            values = np.full(
                (len(loaded), longest), self.tokenizer.pad_token_id if name == "input_ids" else 0, np.int64
            )
            for line, row in zip(values, loaded, strict=True):
                line[: len(row[name])] = row[name]
            batch[name] = torch.from_numpy(values)
        return batch
