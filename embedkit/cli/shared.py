"""Options that several verbs share, and printing."""

import functools
import inspect
import json
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Argument, Option

from embedkit.errors import EmbedkitError

if TYPE_CHECKING:
    from embedkit.store.manifest import Data

T = TypeVar("T")
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

Json = Annotated[bool, Option("--json", help="Print one JSON document instead of tables.")]
Ray = Annotated[str | None, Option(help="Run on Ray: local, auto or a cluster's HOST:PORT.")]
BackboneName = Annotated[
    str,
    Option("--backbone", "-b", help="timm:NAME, torchvision:NAME, hf:REPOSITORY, a model folder or a run."),
]


def with_options(**groups: Callable[..., Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Replace each named parameter of a command by the parameters of the function that builds its value."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        members = {name: inspect.signature(build).parameters for name, build in groups.items()}

        @functools.wraps(command)
        def wrapper(**given: Any) -> None:
            built = {name: groups[name](**{key: given.pop(key) for key in members[name]}) for name in groups}
            command(**given, **built)

        own = [p for name, p in inspect.signature(command).parameters.items() if name not in groups]
        parameters = [
            p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *(p for m in members.values() for p in m.values()))
        ]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
        return wrapper

    return decorate


def data_options(
    source: Annotated[
        str, Argument(metavar="DATA", help="A manifest, a folder of class folders, or BENCHMARK:DIR.")
    ],
    attribute: Annotated[list[str] | None, Option(help="A column that makes groups; repeatable.")] = None,
    path_column: Annotated[str | None, Option(help="The column of picture paths, if not 'path'.")] = None,
    text_column: Annotated[str | None, Option(help="The column of texts, if not 'text'.")] = None,
    text_pair_column: Annotated[
        str | None, Option(help="The column of second texts, if not 'text_pair'.")
    ] = None,
    label_column: Annotated[str | None, Option(help="The column of classes, if not 'label'.")] = None,
    split_column: Annotated[str | None, Option(help="The column of splits, if not 'split'.")] = None,
    id_column: Annotated[str | None, Option(help="The column of ids, if not 'id'.")] = None,
    root: Annotated[
        str | None, Option(help="The folder that paths are relative to, if not the manifest's.")
    ] = None,
    encoding: Annotated[str, Option(help="The manifest's text encoding.")] = "utf-8",
    split_seed: Annotated[int, Option(help="The seed of the split that is made where there is none.")] = 0,
    allow_overlap: Annotated[
        bool, Option("--allow-overlap", help="Accept test inputs that also occur outside test.")
    ] = False,
    check_counts: Annotated[
        bool, Option(help="Refuse a benchmark whose counts differ from the published ones.")
    ] = True,
    subject: Annotated[
        str | None, Option(help="The column of patients, videos or authors, whose rows must stay together.")
    ] = None,
    held_out: Annotated[
        bool, Option("--held-out", help="With no split column: your model saw none of these rows.")
    ] = False,
) -> "Data":
    from embedkit.store.manifest import COLUMNS, Data

    names = (path_column, text_column, text_pair_column, label_column, split_column, id_column)
    columns = {role: name for role, name in zip(COLUMNS, names, strict=True) if name}
    return Data(
        source,
        attribute or (),
        columns,
        encoding,
        root,
        split_seed,
        allow_overlap,
        check_counts,
        subject,
        held_out,
    )


def backbone_options(
    checkpoint: Annotated[
        str | None, Option(help="Your weights: safetensors, a state dict or a Lightning file.")
    ] = None,
    checkpoint_prefix: Annotated[
        str | None, Option(help="Which model, if the file holds several, as in 'ema.'.")
    ] = None,
    image_size: Annotated[int | None, Option(help="The side of the crop that the model sees.")] = None,
    resize: Annotated[int | None, Option(help="The shorter side before that crop.")] = None,
    squash: Annotated[bool | None, Option(help="Resize both sides, ignoring the aspect ratio.")] = None,
    interpolation: Annotated[str | None, Option(help="bilinear, bicubic, nearest or lanczos.")] = None,
    mean: Annotated[str | None, Option(help="The normalising mean, as R,G,B.")] = None,
    std: Annotated[str | None, Option(help="The normalising deviation, as R,G,B.")] = None,
    max_length: Annotated[int | None, Option(help="The most tokens read of a text.")] = None,
) -> dict[str, Any]:
    return locals() | {"mean": listed("--mean", mean, float), "std": listed("--std", std, float)}


def compute_options(
    precision: Annotated[str, Option(help="auto, float32, bfloat16 or float16.")] = "auto",
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    batch_size: Annotated[int | None, Option(help="Rows per batch. By default it suits the job.")] = None,
) -> dict[str, Any]:
    return {name: value for name, value in locals().items() if value is not None}


def listed(option: str, text: str | None, kind: Callable[[str], T]) -> list[T] | None:
    try:
        return None if text is None else [kind(part.strip()) for part in text.split(",") if part.strip()]
    except ValueError:
        raise EmbedkitError(f"{option} takes numbers with commas between them, not {text!r}.") from None


def printable(text: str) -> str:
    """`text` without the control characters by which a class name could drive the terminal."""
    return CONTROL.sub("\ufffd", text)


def show(view: Any) -> None:
    from rich.console import Console
    from rich.segment import Segments

    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 160
    console.print(
        Segments(part._replace(text=printable(part.text)) for part in console.render(view)), crop=False
    )


def show_json(document: Any) -> None:
    print(json.dumps(document, indent=1, default=str))
