"""The tasks. Those set aside are for reporting only: no method is ever tuned on them."""

from dataclasses import dataclass

Names = tuple[str, ...]


@dataclass(frozen=True)
class Drawn:
    """Pictures of a public set, each drawn under one value of a cue."""

    name: str
    dataset: str
    classes: Names
    cue: str
    per_group: int


@dataclass(frozen=True)
class Cut:
    """Which rows a task takes. `a+b` merges two of the source's classes or values into one.

    Class i goes with value i (counting round). A split's sizes are (each such group, each other group).
    """

    classes: Names
    values: Names
    train: tuple[int, int]
    val: tuple[int, int]
    test: int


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
        return self.cut is None or self.cut.train[0] != self.cut.train[1]

    @property
    def skewed(self) -> bool:
        """Whether val is as lopsided as train."""
        return self.source.data == MNLI if self.cut is None else self.cut.val[0] != self.cut.val[1]


PACS, MNLI = "pacs-skewed", "mnli-dev"
R18, R50 = "timm:resnet18.tv_in1k", "timm:resnet50.tv_in1k"
MINILM = "hf:sentence-transformers/all-MiniLM-L6-v2"

TINTED = Drawn("tinted", "fashion", ("t-shirt", "pullover", "coat", "shirt"), "tint", 900)
SCENES = Drawn("scenes", "fashion", ("t-shirt", "dress", "pullover", "coat"), "backdrop", 900)
SIZED = Drawn("sized", "fashion", ("coat", "shirt"), "size", 1500)
SHOES = Drawn("shoes", "fashion", ("sandal", "sneaker", "boot"), "tilt", 900)
GRAINY = Drawn("grainy", "fashion", ("t-shirt", "shirt"), "grain", 1800)
DIGITS = Drawn("digits", "digits", tuple("0123456789"), "backdrop", 174)

STYLES, BACKDROPS = ("photo+art_painting", "cartoon"), ("china", "flower")
TINTS, TILTS, GRAINS = ("red", "green", "blue"), ("left", "upright", "right"), ("clean", "grainy")
BUILDS, OUTFITS = ("dog+elephant", "giraffe+horse"), ("t-shirt+coat", "dress+pullover")

SCENES_CUT = Cut(OUTFITS, BACKDROPS, (1000, 50), (400, 20), 400)
GRAINY_CUT = Cut(GRAINY.classes, GRAINS, (1000, 50), (400, 25), 400)
DIGITS_CUT = Cut(("0+1+2+3+4", "5+6+7+8+9"), BACKDROPS, (400, 20), (50, 50), 170)

PACS_18, PACS_50 = Source("pacs-r18", PACS, R18), Source("pacs-r50", PACS, R50)
PACS_ERM = Source("pacs-erm1", PACS, R18, epochs=10, image_size=128)
MNLI_ERM = Source("mnli-erm", MNLI, MINILM, epochs=3)
TINTED_18, SCENES_18, SIZED_18, SHOES_18, GRAINY_18, DIGITS_18 = (
    Source(f"{data.name}-r18", data, R18, image_size=64)
    for data in (TINTED, SCENES, SIZED, SHOES, GRAINY, DIGITS)
)
SCENES_ERM = Source("scenes-erm", SCENES, R18, 3, 64, SCENES_CUT)
GRAINY_ERM = Source("grainy-erm", GRAINY, R18, 3, 64, GRAINY_CUT)
DIGITS_ERM = Source("digits-erm", DIGITS, R18, 5, 64, DIGITS_CUT)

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
)
_SET_ASIDE = (
    ("pacs-mixed", PACS_50, Cut(("dog+giraffe", "elephant+horse"), STYLES, (220, 11), (120, 8), 150)),
    ("shoes", SHOES_18, Cut(SHOES.classes, TILTS, (400, 12), (200, 10), 300)),
    ("shoes-no-cue", SHOES_18, Cut(SHOES.classes, TILTS, (250, 250), (80, 80), 300)),
    ("grainy-large", GRAINY_18, Cut(GRAINY.classes, GRAINS, (1100, 55), (250, 250), 400)),
    ("grainy-tuned-skewed", GRAINY_ERM, GRAINY_CUT),
    ("digits-parity", DIGITS_18, Cut(("0+2+4+6+8", "1+3+5+7+9"), BACKDROPS, (330, 17), (170, 10), 170)),
    ("digits-no-cue", DIGITS_18, Cut(DIGITS.classes, BACKDROPS, (35, 35), (15, 15), 36)),
    ("digits-tuned", DIGITS_ERM, DIGITS_CUT),
)
TASKS = (*(AccuracyTask(*task) for task in _TUNING), *(AccuracyTask(*task, True) for task in _SET_ASIDE))
