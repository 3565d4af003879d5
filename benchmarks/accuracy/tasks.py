"""The tasks. Those set aside are for reporting only: no method is ever tuned on them."""

from dataclasses import dataclass

import numpy as np

Names = tuple[str, ...]
Sizes = tuple[int, int] | tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Drawn:
    """Pictures of a public set, each drawn under one value of a cue, or of two as in `tint*size`."""

    name: str
    dataset: str
    classes: Names
    cue: str
    per_group: int


@dataclass(frozen=True)
class Cut:
    """Which rows a task takes. `a+b` merges two of the source's classes or values into one.

    A split's sizes are a table of classes × values, or else a pair. With a pair, class i goes with value i
    (counting round), and the sizes are (each such group, each other group).
    """

    classes: Names
    values: Names
    train: Sizes
    val: Sizes
    test: int  # rows of each group that train has
    subclasses: bool = False  # value j stands for the jth part of each class, and the source's cue is ignored
    wrong_labels: float = 0.0  # in train and val

    def sizes(self, split: str) -> np.ndarray:
        if split == "test":
            return self.test * (self.sizes("train") > 0)
        if (sizes := np.array(getattr(self, split))).ndim == 2:
            return sizes
        labels, values = np.ogrid[: len(self.classes), : len(self.values)]
        return sizes[(values != labels % len(self.values)).astype(int)]


@dataclass(frozen=True)
class Source:
    """One run of a backbone over `data`, after `epochs` of fine-tuning on the train rows or on those of `cut`."""

    name: str
    data: str | Drawn
    backbone: str
    epochs: int = 0
    image_size: int | None = None
    cut: Cut | None = None


@dataclass(frozen=True)
class AccuracyTask:
    name: str
    source: Source
    cut: Cut | None = None  # None takes the manifest as it is
    aside: bool = False

    @property
    def has_cue(self) -> bool:
        return self.cut is None or bool(np.ptp(self.cut.sizes("train")))

    @property
    def skewed(self) -> bool:
        """Whether val is as lopsided as train."""
        return (
            self.source.data in (MNLI, WATERBIRDS)
            if self.cut is None
            else bool(np.ptp(self.cut.sizes("val")))
        )


PACS, MNLI, WATERBIRDS = "pacs-skewed", "mnli-dev", "waterbirds"
R18, R50 = "timm:resnet18.tv_in1k", "timm:resnet50.tv_in1k"
MINILM = "hf:sentence-transformers/all-MiniLM-L6-v2"

TINTED = Drawn("tinted", "fashion", ("t-shirt", "pullover", "coat", "shirt"), "tint", 900)
SCENES = Drawn("scenes", "fashion", ("t-shirt", "dress", "pullover", "coat"), "backdrop", 900)
SIZED = Drawn("sized", "fashion", ("coat", "shirt"), "size", 1500)
SHOES = Drawn("shoes", "fashion", ("sandal", "sneaker", "boot"), "tilt", 900)
BAGS = Drawn("bags", "fashion", ("trouser", "dress", "bag"), "tint", 900)
GRAINY = Drawn("grainy", "fashion", ("t-shirt", "shirt"), "grain", 1800)
DIGITS = Drawn("digits", "digits", tuple("0123456789"), "backdrop", 174)
TINTED_SIZED = Drawn("tinted-sized", "fashion", ("pullover", "coat"), "tint*size", 900)
TINTED_SCENES = Drawn("tinted-scenes", "fashion", ("t-shirt", "dress"), "tint*backdrop", 900)
TILTED_GRAINY = Drawn("tilted-grainy", "fashion", ("sneaker", "boot"), "tilt*grain", 900)

STYLES, BACKDROPS = ("photo+art_painting", "cartoon"), ("china", "flower")
TINTS, TILTS, GRAINS = ("red", "green", "blue"), ("left", "upright", "right"), ("clean", "grainy")
BUILDS, OUTFITS = ("dog+elephant", "giraffe+horse"), ("t-shirt+coat", "dress+pullover")

SCENES_CUT = Cut(OUTFITS, BACKDROPS, (1000, 50), (400, 20), 400)
GRAINY_CUT = Cut(GRAINY.classes, GRAINS, (1000, 50), (400, 25), 400)
DIGITS_CUT = Cut(("0+1+2+3+4", "5+6+7+8+9"), BACKDROPS, (400, 20), (50, 50), 170)
ONE_SIDED_CUT = Cut(OUTFITS, BACKDROPS, ((700, 700), (30, 570)), ((350, 350), (15, 285)), 400)
PARTS, TRIPLES = ("common", "rare"), ("0+4+7", "1+5+8", "2+3+9")


def _two_cues(data: Drawn, first: Names, second: Names) -> tuple[Source, Cut]:
    values = tuple(f"{a}&{b}" for a in first for b in second)
    train, val = ((500, 25, 25, 1), (1, 25, 25, 500)), ((200, 10, 10, 1), (1, 10, 10, 200))
    return Source(f"{data.name}-r18", data, R18, image_size=64), Cut(data.classes, values, train, val, 200)


def _noisy(classes: Names, values: Names, train: int, val: int, test: int) -> Cut:
    return Cut(classes, values, (train, train), (val, val), test, wrong_labels=0.1)


PACS_18, PACS_50 = Source("pacs-r18", PACS, R18), Source("pacs-r50", PACS, R50)
PACS_ERM = Source("pacs-erm1", PACS, R18, epochs=10, image_size=128)
MNLI_ERM = Source("mnli-erm", MNLI, MINILM, epochs=3)
TINTED_18, SCENES_18, SIZED_18, SHOES_18, BAGS_18, GRAINY_18, DIGITS_18 = (
    Source(f"{data.name}-r18", data, R18, image_size=64)
    for data in (TINTED, SCENES, SIZED, SHOES, BAGS, GRAINY, DIGITS)
)
SCENES_ERM = Source("scenes-erm", SCENES, R18, 3, 64, SCENES_CUT)
GRAINY_ERM = Source("grainy-erm", GRAINY, R18, 3, 64, GRAINY_CUT)
DIGITS_ERM = Source("digits-erm", DIGITS, R18, 5, 64, DIGITS_CUT)
ONE_SIDED_ERM = Source("one-sided-erm", SCENES, R18, 3, 64, ONE_SIDED_CUT)

_TUNING = (
    ("pacs-r18", PACS_18, None),
    ("pacs-r50", PACS_50, None),
    ("pacs-tuned", PACS_ERM, None),
    ("pacs-tuned-skewed", PACS_ERM, Cut(BUILDS, STYLES, (680, 36), (100, 8), 190)),
    ("pacs-dog-horse", PACS_18, Cut(("dog", "horse"), STYLES, (130, 7), (75, 5), 90)),
    ("pacs-animals", PACS_50, Cut(("dog", "giraffe", "elephant", "horse"), STYLES, (130, 7), (75, 6), 90)),
    ("pacs-no-cue", PACS_18, Cut(BUILDS, STYLES, (100, 100), (50, 50), 150)),
    ("mnli-tuned", MNLI_ERM, None),
    ("tinted-two", TINTED_18, Cut(("pullover", "coat"), TINTS[:2], (400, 15), (200, 10), 300)),
    ("tinted-three", TINTED_18, Cut(("t-shirt", "pullover", "shirt"), TINTS, (400, 12), (200, 8), 300)),
    (
        "tinted-large",
        TINTED_18,
        Cut(("t-shirt+coat", "pullover+shirt"), TINTS[1:], (1100, 55), (250, 250), 400),
    ),
    ("tinted-no-cue", TINTED_18, Cut(TINTED.classes, TINTS, (200, 200), (60, 60), 300)),
    ("sized", SIZED_18, Cut(SIZED.classes, ("large", "small"), (900, 100), (200, 22), 400)),
    ("scenes", SCENES_18, SCENES_CUT),
    ("scenes-tuned", SCENES_ERM, Cut(OUTFITS, BACKDROPS, SCENES_CUT.train, (60, 60), 400)),
    ("scenes-tuned-skewed", SCENES_ERM, SCENES_CUT),
    ("pacs-one-sided", PACS_50, Cut(BUILDS, STYLES, ((170, 170), (14, 280)), ((80, 80), (7, 140)), 120)),
    (
        "tinted-one-sided",
        TINTED_18,
        Cut(("pullover", "coat"), TINTS[:2], ((450, 450), (20, 450)), ((200, 200), (10, 200)), 240),
    ),
    ("scenes-one-sided", SCENES_18, ONE_SIDED_CUT),
    ("scenes-one-sided-tuned", ONE_SIDED_ERM, ONE_SIDED_CUT),
    ("tinted-and-sized", *_two_cues(TINTED_SIZED, TINTS[:2], ("large", "small"))),
    ("tinted-and-scenes", *_two_cues(TINTED_SCENES, TINTS[:2], BACKDROPS)),
    (
        "pacs-subclass",
        PACS_50,
        Cut(("dog+giraffe", "horse"), PARTS, ((250, 12), (200, 0)), ((120, 8), (100, 0)), 100, True),
    ),
    (
        "scenes-subclass",
        SCENES_18,
        Cut(("t-shirt+coat", "pullover"), PARTS, ((900, 40), (900, 0)), ((400, 20), (400, 0)), 400, True),
    ),
    ("pacs-noisy", PACS_50, _noisy(BUILDS, STYLES, 100, 50, 150)),
    ("pacs-pair-noisy", PACS_50, _noisy(("dog", "giraffe"), STYLES, 70, 30, 50)),
    ("tinted-noisy", TINTED_18, _noisy(TINTED.classes, TINTS, 200, 60, 300)),
    ("scenes-noisy", SCENES_18, _noisy(("dress", "pullover"), BACKDROPS, 400, 150, 300)),
    ("shoes", SHOES_18, Cut(SHOES.classes, TILTS, (400, 12), (200, 10), 300)),
    ("shoes-no-cue", SHOES_18, Cut(SHOES.classes, TILTS, (250, 250), (80, 80), 300)),
    (
        "shoes-subclass",
        SHOES_18,
        Cut(("sneaker+boot", "sandal"), PARTS, ((900, 40), (900, 0)), ((400, 20), (400, 0)), 400, True),
    ),
    ("shoes-noisy", SHOES_18, _noisy(SHOES.classes, TILTS, 250, 80, 300)),
    ("bags", BAGS_18, Cut(BAGS.classes, TINTS, (400, 12), (200, 10), 300)),
    ("bags-no-cue", BAGS_18, Cut(BAGS.classes, TINTS, (250, 250), (80, 80), 300)),
    ("bags-noisy", BAGS_18, _noisy(BAGS.classes, TINTS, 250, 80, 300)),
    (
        "bags-subclass",
        BAGS_18,
        Cut(("bag+trouser", "dress"), PARTS, ((900, 40), (900, 0)), ((400, 20), (400, 0)), 400, True),
    ),
)
_SET_ASIDE = (
    ("pacs-mixed", PACS_50, Cut(("dog+giraffe", "elephant+horse"), STYLES, (220, 11), (120, 8), 150)),
    ("grainy-large", GRAINY_18, Cut(GRAINY.classes, GRAINS, (1100, 55), (250, 250), 400)),
    ("grainy-tuned-skewed", GRAINY_ERM, GRAINY_CUT),
    ("digits-parity", DIGITS_18, Cut(("0+2+4+6+8", "1+3+5+7+9"), BACKDROPS, (330, 17), (170, 10), 170)),
    ("digits-no-cue", DIGITS_18, Cut(DIGITS.classes, BACKDROPS, (35, 35), (15, 15), 36)),
    ("digits-tuned", DIGITS_ERM, DIGITS_CUT),
    (
        "grainy-one-sided",
        GRAINY_18,
        Cut(GRAINY.classes, GRAINS, ((800, 800), (35, 700)), ((400, 400), (17, 350)), 400),
    ),
    (
        "digits-one-sided",
        DIGITS_18,
        Cut(DIGITS_CUT.classes, BACKDROPS, ((220, 220), (18, 330)), ((100, 100), (9, 160)), 120),
    ),
    ("tilted-and-grainy", *_two_cues(TILTED_GRAINY, TILTS[::2], GRAINS)),
    ("digits-noisy", DIGITS_18, _noisy(("0+1+2", "3+4+5"), BACKDROPS, 130, 60, 70)),
    ("grainy-no-cue", GRAINY_18, Cut(GRAINY.classes, GRAINS, (600, 600), (200, 200), 400)),
    ("grainy-noisy", GRAINY_18, _noisy(GRAINY.classes, GRAINS, 600, 200, 400)),
    ("digits-three", DIGITS_18, Cut(TRIPLES, BACKDROPS, (220, 11), (110, 7), 80)),
    ("digits-three-no-cue", DIGITS_18, Cut(TRIPLES, BACKDROPS, (120, 120), (50, 50), 70)),
    ("digits-three-noisy", DIGITS_18, _noisy(TRIPLES, BACKDROPS, 120, 50, 70)),
    (
        "digits-subclass",
        DIGITS_18,
        Cut(("3+7", "1"), PARTS, ((85, 8), (85, 0)), ((40, 4), (40, 0)), 40, True),
    ),
    ("pacs-animals-noisy", PACS_18, _noisy(("elephant", "giraffe", "horse"), STYLES, 60, 30, 38)),
    ("waterbirds", Source("waterbirds-r50", WATERBIRDS, R50), None),
)
TASKS = (*(AccuracyTask(*task) for task in _TUNING), *(AccuracyTask(*task, True) for task in _SET_ASIDE))
