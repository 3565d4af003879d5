"""`extract`: run a backbone over a manifest, and cache the features."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from embedkit.errors import EmbedkitError
from embedkit.nets.options import BackboneSpec, Compute, share_out
from embedkit.runs.filling import MEND, Request, fill_cache
from embedkit.runs.unreadable import unreadable_error
from embedkit.store.cache import Cache
from embedkit.store.data import as_data, describe, read_manifest
from embedkit.store.digests import (
    arrays_digest,
    input_digests,
)
from embedkit.store.run import is_run, open_run
from embedkit.store.seen import seen_by

if TYPE_CHECKING:
    from torch.nn import Module

    from embedkit.nets.extractor import Extractor


def extract(
    data: Any,
    backbone: "str | Path | Module",
    output: str | Path,
    *,
    attributes: Sequence[str] = (),
    subject: str | None = None,
    held_out: bool = False,
    skip_unreadable: bool = False,
    ray: str | None = None,
    **options: Any,
) -> Cache:
    """Run `backbone` over `data` and cache the features at `output`.

    `options` are the fields of `BackboneSpec` (such as `checkpoint` or `image_size`) and of `Compute`
    (such as `precision` or `device`). Rows that an earlier run finished are not computed again.
    `ray` is "local", "auto" or a cluster's address, to share the rows among Ray's workers.

    `backbone` may also be a `torch.nn.Module`, with a `Dataset` as `data`; `extract_module` has those options.
    """
    if not isinstance(backbone, str | Path):
        from embedkit.runs.extract_module import extract_module

        if ray or skip_unreadable:
            raise EmbedkitError(
                "A module runs in this process, on every item. Leave out ray and skip_unreadable."
            )
        return extract_module(
            data, backbone, output, attributes=attributes, subject=subject, held_out=held_out, **options
        )
    spec_options, compute_options = share_out(options, BackboneSpec, Compute)
    folder = Path(backbone).expanduser()
    spec = BackboneSpec(str(folder.resolve() if folder.is_dir() else backbone), **spec_options)
    compute, output = Compute(**compute_options), Path(output)
    data = as_data(data, attributes, subject, held_out)
    manifest = read_manifest(data)
    manifest.require_inputs()
    if not (spec.classes or spec.checkpoint or folder.is_dir()):  # a model may bring the classes itself
        manifest.require_classes()
    digests, unreadable = input_digests(manifest)
    if unreadable and (not skip_unreadable or len(unreadable) == len(manifest)):
        raise unreadable_error(manifest, unreadable, MEND)
    run, seen = (
        open_run(folder) if is_run(folder) else None,
        seen_by(folder, spec.checkpoint, manifest, digests),
    )
    asked: dict[str, Any] = {
        "spec": _plain(spec),
        "precision": compute.precision,
        "run": run and dict(run.record),
    }
    asked["seen"] = seen and arrays_digest({"digests": seen.digests})

    def load() -> "Extractor":
        from embedkit.nets.cluster import ray_workers
        from embedkit.nets.extractor import Extractor
        from embedkit.nets.remote import RayRunner

        runner = RayRunner(compute, stack.enter_context(ray_workers(ray, compute.device))) if ray else None
        return Extractor(spec, compute, manifest, run, runner)

    request = Request(manifest, digests, asked, describe(data), seen, unreadable, skip_unreadable)
    with ExitStack() as stack:
        return fill_cache(output, request, load)


def _plain(spec: BackboneSpec) -> dict[str, Any]:
    """The spec as JSON, from which `BackboneSpec(**values)` finds the same files from any working folder."""
    checkpoint = spec.checkpoint and str(Path(spec.checkpoint).resolve())
    return asdict(spec) | {
        "checkpoint": checkpoint,
        "early": [str(Path(path).resolve()) for path in spec.early],
    }
