"""A model of the Hugging Face Hub as a local folder, so that it loads in the same way online and offline.

The libraries retry every optional file when there is no network, and then take it to be absent. Here the Hub is
asked once for the list of files, and a download that may lack one is refused.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub.errors import RepositoryNotFoundError

from embedkit.errors import EmbedkitError, some
from embedkit.files import write_text
from embedkit.models.backbone import hub_sources

LISTING_SECONDS = 5
SETTINGS = re.compile(r".*\.(json|txt|model|spm|codes|jinja|tiktoken|tokenizer)")
WEIGHTS = (  # in order of preference
    re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors"),
    re.compile(r"(adapter|pytorch)_model(-\d+-of-\d+)?\.bin"),
)
MODULES = "modules.json"

_complete: set[Path] = set()  # the downloads that this process has compared with the Hub's list


def local_folder(name: str) -> Path:
    """The folder with a model's files, downloaded first if the Hub can be reached.

    Args:
        name: A folder or a repository.

    Raises:
        EmbedkitError: If the Hub does not give the model, and it was not wholly downloaded before.
    """
    if Path(name).is_dir():
        return Path(name)
    try:
        info = huggingface_hub.model_info(name, timeout=LISTING_SECONDS)
    except Exception as error:  # the client passes on its HTTP library's errors, whose base is Exception
        return _downloaded(name, error)
    folder = _cache(name) / "snapshots" / str(info.sha)
    listed = [file.rfilename for file in info.siblings or ()]
    _download(name, folder, [file for file in listed if file == MODULES])
    needed = [file for part in {"", *module_folders(folder)} for file in _needed(listed, part)]
    with suppress(OSError, EmbedkitError):  # a shared cache may be read-only
        write_text(_listing(folder), json.dumps(sorted(needed)))
    _download(name, folder, needed)
    _complete.add(folder)
    return folder


def sources_of(name: str) -> tuple[Path, ...]:
    """The folders whose content decides which model a name stands for.

    Args:
        name: A folder or a repository.
    """
    return (Path(name),) if Path(name).is_dir() else hub_sources(name)


def module_folders(folder: Path) -> dict[str, str]:
    """The class name of each sentence-transformers module by its subfolder, in order. Empty for other models.

    Args:
        folder: A model's folder.
    """
    modules = json.loads((folder / MODULES).read_bytes()) if (folder / MODULES).is_file() else []
    return {module["path"]: module["type"].rpartition(".")[2] for module in modules}


def require_known(name: str, folder: Path, files: Sequence[str]) -> None:
    """Check that optional files which change the features are either at hand or known not to exist.

    Args:
        name: A repository, or a folder, which always passes.
        folder: What `local_folder` returned for it.
        files: Paths within the folder.

    Raises:
        EmbedkitError: If another program downloaded part of the model, and the Hub cannot be asked for the rest.
    """
    if Path(name).is_dir() or folder in _complete or _listing(folder).is_file():
        return
    absent = _cache(name) / ".no_exist" / folder.name  # where the Hub's client notes each 404
    if unknown := [file for file in files if not (folder / file).exists() and not (absent / file).exists()]:
        raise EmbedkitError(
            f"The download of {name} may be incomplete: it has no {some(unknown)}, which would change the features, "
            f"and the Hub cannot be asked. Run once with a connection, or take it as it is with --backbone {folder}."
        )


def _cache(name: str) -> Path:
    return hub_sources(name)[0].parent


def _listing(folder: Path) -> Path:
    """The list of a revision's files. It lies in the Hub's cache, so that it is copied and deleted with them."""
    return folder.parents[1] / "embedkit" / f"{folder.name}.json"


def _current(name: str) -> Path | None:
    reference = _cache(name) / "refs" / "main"
    return _cache(name) / "snapshots" / reference.read_text().strip() if reference.is_file() else None


def _needed(listed: Sequence[str], subfolder: str) -> list[str]:
    """The settings in one folder of a repository, and its weights in one format."""
    paths = [path for path in map(PurePosixPath, listed) if path.parent == PurePosixPath(subfolder)]
    weights = next((kind for kind in WEIGHTS if any(kind.fullmatch(path.name) for path in paths)), SETTINGS)
    return [str(path) for path in paths if SETTINGS.fullmatch(path.name) or weights.fullmatch(path.name)]


def _download(name: str, folder: Path, files: Sequence[str]) -> None:
    for file in files:
        if _current(name) != folder or not (folder / file).is_file():
            try:
                huggingface_hub.hf_hub_download(name, file)
            except Exception as error:
                raise EmbedkitError(
                    f"Cannot download {file} of {name} ({type(error).__name__}). Check the connection, the disk "
                    "and, for a gated model, `hf auth login`."
                ) from error


def _downloaded(name: str, error: Exception) -> Path:
    if (folder := _current(name)) is None or not folder.is_dir():
        reason = (
            "the Hub has no such model, or it is private"
            if isinstance(error, RepositoryNotFoundError)
            else f"it has not been downloaded, and the Hub does not give it ({type(error).__name__})"
        )
        raise EmbedkitError(
            f"Cannot load {name}: {reason}. Check the name and the connection, or give a model folder."
        ) from error
    needed = json.loads(_listing(folder).read_bytes()) if _listing(folder).is_file() else []
    if lacking := [file for file in needed if not (folder / file).is_file()]:
        raise EmbedkitError(
            f"The download of {name} is incomplete: it has no {some(lacking)}. Run again with a connection."
        ) from error
    return folder
