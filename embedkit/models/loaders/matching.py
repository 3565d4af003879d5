"""Finding a model among the tensors of a file, and saying why it does not fit."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from embedkit.errors import EmbedkitError, some
from embedkit.models.loaders.weight_files import State, WeightFile, pickled_module_error

# Counters and constants that only some versions of a library save, and auxiliary heads.
INCIDENTAL = re.compile(r"(num_batches_tracked|position_ids|n_averaged)$|(^|\.)(aux[12]|AuxLogits)\.")
TIMM_AVERAGES = ("state_dict_ema.", "model_ema.")
# What a faulty key says about the cause, and the advice for that cause.
CAUSES = {
    r"lora_[AB]|\.base_layer\.": "It holds a LoRA adapter. Save the state dict of model.merge_and_unload().",
    r"weight_(orig|mask|g|v)$|\.parametrizations\.": (
        "Its weights are pruned or reparametrised. Make them plain with torch.nn.utils, and save again."
    ),
    r"zero_point$|_packed_params|fake_quant": "It is quantised. Give the weights from before quantisation.",
}
RESIZED = {
    r"pos_embed|embeddings\.position_embeddings$|relative_position": (
        "It was trained on pictures of another size. Give that size with --image-size."
    ),
    r"(word_embeddings|embed_tokens|wte|shared)\.weight$": (
        "Its vocabulary has another size. Save the tokenizer and the config with save_pretrained, and give that "
        "folder as the backbone."
    ),
}


@dataclass(frozen=True, eq=False)
class Match:
    """Where a model lies in a file.

    Attributes:
        root: What precedes the model's keys.
        scope: What precedes the keys of the model and of everything that was saved with it alone.
        names: The file's name for each of the model's keys that it holds.
        others: The names of the file's other tensors, except those of further models.
    """

    root: str
    scope: str
    names: Mapping[str, str]
    others: Sequence[str]


def find_model(file: WeightFile, model: nn.Module, keys: Collection[str], prefix: str | None) -> Match:
    """Find a model's tensors, under whatever prefix a wrapper or a container gave them.

    Args:
        file: The tensors.
        model: The model. It may have been saved as a `Sequential` of its children.
        keys: The keys of its state that are looked for.
        prefix: The user's choice among several models.

    Raises:
        EmbedkitError: If the file holds several different models and `prefix` does not choose one.
    """
    places = {name: str(place) for place, (name, _) in enumerate(model.named_children())}
    numbered = {re.sub(r"^[^.]+", lambda top: places.get(top[0], top[0]), key): key for key in keys}
    spelling, counts = max(
        ((spelling, _roots(file, spelling)) for spelling in ({key: key for key in keys}, numbered)),
        key=lambda found: max(found[1].values(), default=0),
    )
    if not counts and file.has_module:
        raise pickled_module_error(file.path)
    # An average of the weights may lack the buffers, so half of the keys make a model.
    roots = [root for root, count in counts.most_common() if 2 * count > len(keys)]
    roots = roots or [root for root, _ in counts.most_common(1)] or [""]
    root = _choose(file, roots, prefix)
    scopes = {each: _scope(each, roots) for each in roots}
    names = {key: root + spelt for spelt, key in spelling.items() if root + spelt in file.tensors}
    taken = set(names.values())

    def owner(name: str) -> str:
        return max((each for each in roots if name.startswith(scopes[each])), key=len, default=root)

    others = [n for n in file.tensors if n not in taken and owner(n) == root and not INCIDENTAL.search(n)]
    return Match(root, scopes[root], names, others)


def _ancestors(name: str) -> list[str]:
    return ["", *(name[: at + 1] for at, letter in enumerate(name) if letter == ".")]


def _roots(file: WeightFile, keys: Collection[str]) -> Counter[str]:
    """How many of the keys follow each prefix."""
    return Counter(root for name in file.tensors for root in _ancestors(name) if name[len(root) :] in keys)


def _scope(root: str, roots: Collection[str]) -> str:
    """The shortest part of a root that no other root starts with."""
    others = [other for other in roots if other != root]
    return next((part for part in _ancestors(root) if not any(o.startswith(part) for o in others)), root)


def _choose(file: WeightFile, roots: list[str], prefix: str | None) -> str:
    scopes, chosen = [_scope(root, roots) for root in roots], roots
    if prefix is not None:
        prefix = prefix and f"{prefix.removesuffix('.')}.".replace("_orig_mod.", "")
        within = {f"{container}{prefix}" for container in file.containers.values()}
        chosen = (
            [root for root, scope in zip(roots, scopes, strict=True) if prefix in (root, scope)]
            or [root for root in roots if root in within]
            or [root for root in roots if f".{prefix}" in f".{root}"]
        )
        if not chosen:
            raise EmbedkitError(
                f"{file.path} has no model under {prefix!r}. Give --checkpoint-prefix one of: "
                f"{some(map(repr, scopes if len(roots) > 1 else roots))}."
            )
    if len(chosen) > 1 and not all(_same(file, _scope(chosen[0], roots), _scope(r, roots)) for r in chosen):
        average = next((scope for scope in scopes if scope.startswith(TIMM_AVERAGES)), None)
        hint = f" timm's create_model takes the moving average, {average!r}." if average else ""
        raise EmbedkitError(
            f"{file.path} holds several models, under {some(map(repr, scopes))}. Choose the one that you use "
            f"with --checkpoint-prefix.{hint}"
        )
    return chosen[0]


def _same(file: WeightFile, *scopes: str) -> bool:
    first, second = ([t for name, t in file.tensors.items() if name.startswith(scope)] for scope in scopes)
    return len(first) == len(second) and all(map(torch.equal, first, second))


def require_fit(file: WeightFile, model: str, expected: State, state: State, extra: Sequence[str]) -> None:
    """Check that a file gives every weight of a model, and nothing that the model has no place for.

    Args:
        file: The file, for the message.
        model: The model's name.
        expected: The model's tensors.
        state: The file's tensors for them, by the model's keys.
        extra: The names of the file's tensors that lie within the model, but are not among its own.

    Raises:
        EmbedkitError: If it does not fit, with advice for the likely cause.
    """
    present = {expected[key].data_ptr() for key in state}  # tied weights are saved once
    missing = [k for k, t in expected.items() if t.data_ptr() not in present and not INCIDENTAL.search(k)]
    shapes = {
        key: (tuple(tensor.shape), tuple(expected[key].shape))
        for key, tensor in state.items()
        if tensor.shape != expected[key].shape and not INCIDENTAL.search(key)
    }
    faults = {
        "missing": missing,
        "not in the model": extra,
        "of another shape": [f"{key} {found} for {wanted}" for key, (found, wanted) in shapes.items()],
    }
    if any(faults.values()):
        listed = "; ".join(f"{kind}: {some(keys, 2)}" for kind, keys in faults.items() if keys)
        advice = _advice(missing, extra if state else list(file.tensors), shapes, bool(state))
        raise EmbedkitError(f"{file.path} does not fit {model}. Keys {listed}. {advice}")


def _advice(missing: Sequence[str], extra: Sequence[str], shapes: Mapping[str, tuple], matched: bool) -> str:
    for pattern, advice in CAUSES.items():
        if any(re.search(pattern, key) for key in extra):
            return advice
    if not matched:
        return (
            f"No key matches; the file has {some(extra, 2)}. Name the library and architecture that made it."
        )
    if shapes and not missing and not extra:
        for pattern, advice in RESIZED.items():
            if all(re.search(pattern, key) for key in shapes):
                return advice
        found, wanted = next(iter(shapes.values()))
        if len(shapes) == 1 and len(found) == 4 and wanted[1] == 3 != found[1]:
            return f"It takes {found[1]} channels, not grey or RGB pictures. Give the module to `extract` in Python."
        return "Its layers have other sizes. Name the variant of the architecture that it was trained as."
    if missing and not extra and not shapes:
        return "It holds only a part of this model. Save the whole state_dict(), or name a shallower variant."
    if extra and not missing and not shapes:
        return "It has further layers. Name a deeper variant, or give your module to `extract` in Python."
    return "Name the architecture that it was trained as."
