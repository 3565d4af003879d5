"""The papers' benchmarks: what they hold, where they come from, and LaBonte et al.'s settings for them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from embedkit.errors import require_choice

Counts = tuple[int, int, int]  # train, val, test
Options = Mapping[str, Any]


@dataclass(frozen=True)
class Download:
    """One file that a benchmark needs.

    Attributes:
        file: Its name in the benchmark's folder.
        size: In bytes; None if none is recorded.
        checksum: As ALGORITHM:HEX.
        sources: URLs, which are tried in order. Empty if users must fetch the file themselves.
        contents: For an archive, the names of the files or folders to keep.
        mirror_checksum: The checksum of a later source's copy, if that is known to differ.
    """

    file: str
    size: int | None
    checksum: str
    sources: tuple[str, ...]
    contents: tuple[str, ...] = ()
    mirror_checksum: str | None = None


@dataclass(frozen=True)
class Benchmark:
    """A published data set, with LaBonte et al.'s model and settings for it.

    The model and settings come from their table 11 and, where the two differ, from their code.

    Attributes:
        name: Its name on the command line.
        title: Its name in prose.
        kind: picture or text.
        reader: The key of the function in `data.benchmarks` that reads its layouts.
        folder: The name of the folder that `download` writes.
        classes: In the official order.
        attributes: Each attribute's values, in the official order.
        class_counts: The rows of each class in train, val and test.
        group_counts: The same for each group, by embedkit's name for it.
        worst_groups: The groups that LaBonte et al. name as the worst, in section 4.1.
        credit: Who made it.
        homepage: Its URL.
        licence: A summary of its terms.
        downloads: The files that it needs.
        backbone: The pretrained model to fine-tune.
        preprocessing: Fields of `BackboneSpec`.
        training: Fields of `Training`.
        method_settings: Settings for methods, by a method's `paper_settings`.
        firm_groups: Whether the group counts are confirmed. If not, a difference from them only gives a warning.
    """

    name: str
    title: str
    kind: str
    reader: str
    folder: str
    classes: tuple[str, ...]
    attributes: Mapping[str, tuple[str, ...]]
    class_counts: Mapping[str, Counts]
    group_counts: Mapping[str, Counts]
    worst_groups: tuple[str, ...]
    credit: str
    homepage: str
    licence: str
    downloads: tuple[Download, ...]
    backbone: str
    preprocessing: Options
    training: Options
    method_settings: Mapping[str, Options]
    firm_groups: bool = True

    @property
    def rows(self) -> int:
        """The number of rows in all splits together."""
        return sum(map(sum, self.class_counts.values()))

    @property
    def terms(self) -> str:
        """A sentence that gives the credit and the licence."""
        return f"Terms of {self.title} ({self.credit}): {self.licence}."


_RESNET = "torchvision:resnet50.IMAGENET1K_V1"
_BERT = "hf:google-bert/bert-base-uncased"
_PICTURES = {
    "image_size": 224,
    "resize": 256,
    "squash": True,
    "interpolation": "bilinear",
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}


def _settings(
    optimizer: str,
    rate: float,
    schedule: str,
    batch_size: int,
    epochs: int,
    retraining_epochs: int,
    self_rates: tuple[float, ...],
    self_steps: int,
) -> dict[str, Any]:
    # The authors' code never passes its momentum to SGD, and keeps the rate constant after ERM.
    always = {"optimizer": optimizer, "batch_size": batch_size, "momentum": 0.0}
    last_layer = {**always, "decays": (1e-4,), "schedule": "constant", "rescale": False}
    return {
        "training": {**always, "rate": rate, "decay": 1e-4, "schedule": schedule, "epochs": epochs},
        "method_settings": {
            "retraining": {**last_layer, "rates": (rate,), "epochs": retraining_epochs},
            "selection": {**last_layer, "rates": self_rates, "steps": self_steps, "sizes": (20, 100, 500)},
        },
    }


def _for_pictures(batch_size: int, epochs: int) -> dict[str, Any]:
    settings = _settings("sgd", 3e-3, "cosine", batch_size, epochs, 100, (1e-4, 1e-3, 1e-2), 250)
    return {"kind": "picture", "backbone": _RESNET, "preprocessing": _PICTURES, **settings}


def _for_texts(max_length: int) -> dict[str, Any]:
    settings = _settings("adamw", 1e-5, "linear", 16, 10, 10, (1e-6, 1e-5, 1e-4), 500)
    return {"kind": "text", "backbone": _BERT, "preprocessing": {"max_length": max_length}, **settings}


_WATERBIRDS_ARCHIVE = "waterbird_complete95_forest2water2.tar.gz"
_WATERBIRDS = Benchmark(
    name="waterbirds",
    title="Waterbirds",
    reader="waterbirds",
    folder="waterbirds",
    classes=("landbird", "waterbird"),
    attributes={"place": ("land", "water")},
    class_counts={"landbird": (3682, 933, 4510), "waterbird": (1113, 266, 1284)},
    group_counts={
        "landbird, place=land": (3498, 467, 2255),
        "landbird, place=water": (184, 466, 2255),
        "waterbird, place=land": (56, 133, 642),
        "waterbird, place=water": (1057, 133, 642),
    },
    worst_groups=("landbird, place=water", "waterbird, place=land"),
    credit="Sagawa et al. 2020",
    homepage="https://github.com/kohpangwei/group_DRO",
    licence="non-commercial research and education only",
    downloads=(
        Download(
            _WATERBIRDS_ARCHIVE,
            489_698_023,
            "sha256:56c51b77f7d17283ac97003d973e9107e8af9ceebffcb0c8be14d024f846f951",
            (
                f"https://nlp.stanford.edu/data/dro/{_WATERBIRDS_ARCHIVE}",
                f"https://downloads.cs.stanford.edu/nlp/data/dro/{_WATERBIRDS_ARCHIVE}",
            ),
            ("waterbird_complete95_forest2water2",),
        ),
    ),
    **_for_pictures(batch_size=32, epochs=100),
)

_CELEBA = Benchmark(
    name="celeba",
    title="CelebA",
    reader="celeba",
    folder="celeba",
    classes=("not blond", "blond"),
    attributes={"gender": ("female", "male")},
    class_counts={"not blond": (138503, 16811, 17302), "blond": (24267, 3056, 2660)},
    group_counts={
        "not blond, gender=female": (71629, 8535, 9767),
        "not blond, gender=male": (66874, 8276, 7535),
        "blond, gender=female": (22880, 2874, 2480),
        "blond, gender=male": (1387, 182, 180),
    },
    worst_groups=("blond, gender=male",),
    credit="Liu et al. 2015",
    homepage="https://mmlab.ie.cuhk.edu.hk/projects/CelebA.html",
    licence="non-commercial research only, derived data included; no redistribution",
    # Its terms rule out mirrors, and its makers' Google Drive blocks scripts.
    downloads=(
        Download(
            "img_align_celeba.zip",
            1_443_490_838,
            "md5:00d2c5bc6d35e252742224ab0c1e8fcb",
            (),
            ("img_align_celeba",),
        ),
        Download("list_attr_celeba.txt", 26_721_026, "md5:75e246fa4810816ffd6ee81facbd244c", ()),
        Download("list_eval_partition.txt", 2_836_386, "md5:d32c9cbf5e040fd4025c592c306e6668", ()),
    ),
    **_for_pictures(batch_size=100, epochs=20),
)

# For each identity that WILDS scores: the counts of non-toxic and of toxic comments that mention it.
_MENTIONS = {
    "male": ((25373, 4050, 12092), (4437, 715, 2203)),
    "female": ((31282, 5120, 14179), (4962, 771, 2270)),
    "LGBTQ": ((6155, 1099, 3210), (2265, 358, 1216)),
    "christian": ((24292, 4166, 12101), (2446, 384, 1260)),
    "muslim": ((10829, 1598, 5355), (3125, 512, 1627)),
    "other_religions": ((5541, 824, 2980), (1003, 162, 520)),
    "black": ((6785, 1119, 3335), (3111, 533, 1537)),
    "white": ((12016, 2015, 5723), (4682, 852, 2246)),
}
IDENTITIES = tuple(_MENTIONS)
CIVILCOMMENTS_TABLE = "all_data_with_identities.csv"

_CIVILCOMMENTS = Benchmark(
    name="civilcomments",
    title="CivilComments",
    reader="civilcomments",
    folder="civilcomments",
    classes=("non-toxic", "toxic"),
    attributes={"identity": ("no", "yes")},
    class_counts={"non-toxic": (238523, 40125, 118558), "toxic": (30515, 5055, 15224)},
    group_counts={
        "non-toxic, identity=no": (148186, 25159, 74780),
        "non-toxic, identity=yes": (90337, 14966, 43778),
        "toxic, identity=no": (12731, 2111, 6455),
        "toxic, identity=yes": (17784, 2944, 8769),
    },
    # The paper's counts may stem from the file's 24 identities, whereas its code uses eight.
    firm_groups=False,
    worst_groups=("toxic, identity=yes",),
    credit="Borkan et al. 2019; Koh et al. 2021",
    homepage="https://wilds.stanford.edu/datasets/",
    licence="CC0",
    downloads=(
        # The table itself, since CodaLab rebuilds its archive, which therefore has no stable checksum.
        Download(
            CIVILCOMMENTS_TABLE,
            272_774_548,
            "sha256:5fbf41b9903e6a8f78a3c2e5ea3a659621336538a48c1be8d051d50082b5af79",
            (
                "https://worksheets.codalab.org/rest/bundles/0x8cd3de0634154aeaad2ee6eb96723c6e/contents/blob/"
                + CIVILCOMMENTS_TABLE,
                "https://huggingface.co/datasets/shlomihod/civil-comments-wilds/resolve/"
                f"3fbfeca80bad0f3aec37e72fa07eff222b6e752f/{CIVILCOMMENTS_TABLE}",
            ),
            mirror_checksum="sha256:403e638c83a225d738a937ff98b61fd0631e30f710d57928c7766d413526b77f",
        ),
    ),
    **_for_texts(max_length=220),
)

_CIVILCOMMENTS_WILDS = replace(
    _CIVILCOMMENTS,
    name="civilcomments-wilds",
    title="CivilComments-WILDS",
    attributes=dict.fromkeys(IDENTITIES, ("mentioned",)),
    group_counts={
        f"{label}, {identity}=mentioned": counts
        for identity, by_class in _MENTIONS.items()
        for label, counts in zip(_CIVILCOMMENTS.classes, by_class, strict=True)
    },
    worst_groups=tuple(f"toxic, {identity}=mentioned" for identity in IDENTITIES),
)

_MULTINLI_SPLIT = "f7eae929bf4f9b3c381fae6b1b53ab4c6c911a0e/dataset_metadata/multinli/metadata_random.csv"
MULTINLI_TEXTS = tuple(f"multinli_1.0_{part}.jsonl" for part in ("train", "dev_matched", "dev_mismatched"))
_MULTINLI = Benchmark(
    name="multinli",
    title="MultiNLI",
    reader="multinli",
    folder="multinli",
    classes=("contradiction", "entailment", "neutral"),
    attributes={"negation": ("no", "yes")},
    class_counts={
        "contradiction": (68656, 27448, 41252),
        "entailment": (68897, 27562, 41382),
        "neutral": (68622, 27452, 41078),
    },
    group_counts={
        "contradiction, negation=no": (57498, 22814, 34597),
        "contradiction, negation=yes": (11158, 4634, 6655),
        "entailment, negation=no": (67376, 26949, 40496),
        "entailment, negation=yes": (1521, 613, 886),
        "neutral, negation=no": (66630, 26655, 39930),
        "neutral, negation=yes": (1992, 797, 1148),
    },
    worst_groups=("entailment, negation=yes", "neutral, negation=yes"),
    credit="Williams et al. 2018; split by Sagawa et al. 2020",
    homepage="https://cims.nyu.edu/~sbowman/multinli/",
    licence="mostly the OANC licence; fiction is CC BY 3.0, CC BY-SA 3.0 or US public domain",
    downloads=(
        Download(
            "multinli_1.0.zip",
            226_850_426,
            "sha256:049f507b9e36b1fcb756cfd5aeb3b7a0cfcb84bf023793652987f7e7e0957822",
            (
                "https://cims.nyu.edu/~sbowman/multinli/multinli_1.0.zip",
                "https://www.nyu.edu/projects/bowman/multinli/multinli_1.0.zip",
            ),
            MULTINLI_TEXTS,
        ),
        Download(
            "metadata_random.csv",
            None,
            "git-blob:dd501d956c5a25f3ecb64ccc721ac1e085168357",
            (
                f"https://github.com/kohpangwei/group_DRO/raw/{_MULTINLI_SPLIT}",
                f"https://raw.githubusercontent.com/kohpangwei/group_DRO/{_MULTINLI_SPLIT}",
            ),
        ),
    ),
    **_for_texts(max_length=128),
)

BENCHMARKS: dict[str, Benchmark] = {
    benchmark.name: benchmark
    for benchmark in (_WATERBIRDS, _CELEBA, _CIVILCOMMENTS, _CIVILCOMMENTS_WILDS, _MULTINLI)
}


def find_benchmark(name: str) -> Benchmark:
    """Look up a benchmark.

    Args:
        name: A key of `BENCHMARKS`.

    Raises:
        EmbedkitError: If there is none of that name.
    """
    require_choice("benchmark", name, BENCHMARKS)
    return BENCHMARKS[name]
