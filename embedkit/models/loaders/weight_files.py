"""Reading the tensors of a user's file without running its code, and copying the file with some replaced."""

import pickle
import re
import shutil
import struct
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile, is_zipfile

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from embedkit.errors import EmbedkitError

State = dict[str, torch.Tensor]

UNREADABLE = (SafetensorError, pickle.UnpicklingError, RuntimeError, ValueError, EOFError, LookupError)
MAPPINGS = re.compile(r"\.(defaultdict|AttributeDict|EasyDict)$")
MOST_DEPTH = 8  # containers may hold themselves
PICKLE_HEAD_BYTES = 1 << 16
# Where a zip archive keeps a member's checksum and name, from the start of each kind of header.
LOCAL_CRC, CENTRAL_CRC, CENTRAL_NAME, HAS_DESCRIPTOR = 14, 16, 46, 0x08


@dataclass(frozen=True, eq=False)
class WeightFile:
    """The tensors of a file, in its order.

    Attributes:
        path: The file.
        tensors: By name, which joins the keys of the containers around a tensor and its own with dots.
        containers: For each name, the part that the containers make up, such as "state_dict.".
        has_module: Whether the file also holds a pickled module, which is not read.
    """

    path: Path
    tensors: State
    containers: Mapping[str, str]
    has_module: bool


class _Inert:
    """Stands in for every class and function that a checkpoint names, such as its hyperparameters' types."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


class _PlainDict:
    """Stands in for a subclass of dict, since torch's restricted reader fills only plain ones."""

    def __new__(cls, *_: Any) -> Any:
        return {}


def read_weights(path: Path) -> WeightFile:
    """Read every tensor of a file, however it is nested, except an optimiser's.

    Args:
        path: Safetensors, or a file from `torch.save`.

    Raises:
        EmbedkitError: If the file is damaged, or holds no tensor that can be read without running code.
    """
    try:
        found = list(_named_tensors(_content(path)))
    except (*UNREADABLE, TypeError, AttributeError, OSError):
        found = []
    has_module = _has_module(path)
    if not found and has_module:
        raise pickled_module_error(path)
    if not found:
        raise EmbedkitError(
            f"{path} is damaged, or holds no weights that can be read without running code. "
            "Save it with torch.save(model.state_dict(), FILE), or as safetensors."
        )
    tensors = {name: tensor for _, name, tensor in found}
    return WeightFile(path, tensors, {name: container for container, name, _ in found}, has_module)


def pickled_module_error(path: Path) -> EmbedkitError:
    """Return the error for a file that holds a whole module, with the code that converts it.

    Args:
        path: The file.
    """
    scripted = any(name.endswith("/constants.pkl") for name in _members(path))
    load = f"jit.load({str(path)!r})" if scripted else f"load({str(path)!r}, weights_only=False)"
    return EmbedkitError(
        f"{path} holds a whole {'TorchScript' if scripted else 'pickled'} module. Loading that would run its code, "
        "which embedkit never does. If you trust the file, convert it where its classes can be imported:\n"
        f"  model = torch.{load}  # or the entry of it that is the model\n"
        "  torch.save(model.state_dict(), 'weights.pt')"
    )


def copy_with(path: Path, changes: State, target: Path) -> None:
    """Copy a file with new values in some tensors. Everything else, and each shape and type, stays as it is.

    Args:
        path: A file that `read_weights` reads.
        changes: The new values, by the tensors' names.
        target: The file to write.
    """
    content = _content(path)
    tensors = {name: tensor for _, name, tensor in _named_tensors(content)}
    for name, values in changes.items():
        tensors[name].detach().copy_(values)
    if _is_safetensors(path):
        with safe_open(path, "pt") as file:
            save_file(content, target, file.metadata())
    elif not is_zipfile(path):  # torch's old format, which is read without stand-ins
        torch.save(content, target)
    else:  # the stand-ins cannot be pickled again, so the tensors' bytes are overwritten
        shutil.copyfile(path, target)
        # On the meta device, torch notes where each storage lies instead of reading it.
        places: dict[str, Any] = {name: t for _, name, t in _named_tensors(_content(path, "meta"))}
        for name in changes:
            data = torch.empty(0, dtype=torch.uint8).set_(tensors[name].untyped_storage()).numpy().tobytes()
            _overwrite_member(target, places[name].untyped_storage()._checkpoint_offset, data)


def _is_safetensors(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors"


def _content(path: Path, device: str = "cpu") -> Any:
    if _is_safetensors(path):  # which sorts its keys as text, so that layer 10 precedes layer 2
        return dict(sorted(load_file(path).items(), key=lambda item: _padded_numbers(item[0])))
    named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zipfile(path) else []
    with torch.serialization.safe_globals([(_PlainDict if MAPPINGS.search(n) else _Inert, n) for n in named]):
        return torch.load(path, map_location=device, weights_only=True)


def _padded_numbers(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(8), name)


def _named_tensors(content: Any, container: str = "", depth: int = 0) -> Iterator[tuple[str, str, Any]]:
    """Each tensor's container and name, without the prefix that torch.compile adds, and the tensor."""
    if isinstance(content, list | tuple):
        content = dict(enumerate(content))
    if not isinstance(content, dict) or "param_groups" in content or depth > MOST_DEPTH:
        return
    for key, value in content.items():
        if isinstance(value, torch.Tensor):
            yield container, f"{container}{key}".replace("_orig_mod.", ""), value
        else:
            yield from _named_tensors(value, f"{container}{key}.", depth + 1)


def _members(path: Path) -> list[str]:
    try:
        with ZipFile(path) as archive:
            return archive.namelist()
    except (BadZipFile, ValueError, OSError, NotImplementedError):
        return []


def _has_module(path: Path) -> bool:
    """Whether the start of the file's pickle names torch's layers, or TorchScript's."""
    try:
        with path.open("rb") as file:
            start = file.read(PICKLE_HEAD_BYTES)  # torch stores the pickle first, and uncompressed
    except OSError as error:
        raise EmbedkitError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    return b"torch.nn.modules." in start or any(name.endswith("/constants.pkl") for name in _members(path))


def _overwrite_member(path: Path, offset: int, data: bytes) -> None:
    """Replace the bytes of the uncompressed member at an offset, and both copies of its checksum."""
    with ZipFile(path) as archive:
        before = (member for member in archive.infolist() if member.header_offset < offset)
        member, directory = max(before, key=lambda member: member.header_offset), archive.start_dir
    with path.open("r+b") as file:
        file.seek(directory)
        old, name = struct.pack("<I", member.CRC), re.escape(member.filename.encode())
        between = b".{%d}" % (CENTRAL_NAME - CENTRAL_CRC - len(old))
        entry = re.search(re.escape(old) + between + name, file.read(), re.DOTALL)
        if entry is None or member.compress_size != len(data):
            raise EmbedkitError(
                "The checkpoint was compressed after torch wrote it. Save it with torch.save."
            )
        # A descriptor follows the data, and starts with a signature of four bytes.
        local = (
            offset + len(data) + 4 if member.flag_bits & HAS_DESCRIPTOR else member.header_offset + LOCAL_CRC
        )
        checksum = struct.pack("<I", zlib.crc32(data))
        for place, written in ((offset, data), (local, checksum), (directory + entry.start(), checksum)):
            file.seek(place)
            file.write(written)
