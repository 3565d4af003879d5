"""The methods by name."""

from embedkit.core.methods.adjust import LogitAdjust
from embedkit.core.methods.auto import auto
from embedkit.core.methods.dfr import Dfr
from embedkit.core.methods.logistic import Logistic
from embedkit.core.methods.mistakes import Jtt, Xrm
from embedkit.core.methods.retrain import Retrain, keep_head
from embedkit.core.methods.reweight import Afr, GroupDro
from embedkit.core.methods.selective import Selective
from embedkit.core.result import Features
from embedkit.core.task import Method
from embedkit.errors import require_choice

TRAIN_CLASSES = frozenset({"erm.class"})
POOL_CLASSES = frozenset({"pool.class"})
POOL_GROUPS = POOL_CLASSES | {"pool.attribute"}
VAL_GROUPS = POOL_GROUPS | {"tune.class", "tune.attribute"}

_PAPERS = (
    Method("erm", "The model's own head", keep_head, train_only=True),
    Method(
        "logistic",
        "Logistic regression on train, as scikit-learn fits it",
        Logistic(),
        TRAIN_CLASSES,
        seeds=(1,),
        train_only=True,
    ),
    Method(
        "linear",
        "Mehta's linear probe on train, chosen on val",
        Retrain(
            rates=(1e-2, 1e-3, 1e-4), decays=(1e-4, 1e-5, 1e-6), role="erm", balance="none", usual_epochs=20
        ),
        TRAIN_CLASSES,
        seeds=(0, 100, 200),
    ),
    Method(
        "retrain",
        "A fresh head on the held-out pool",
        Retrain(role="pool", balance="none", usual_epochs=100),
        POOL_CLASSES,
    ),
    Method(
        "class-balanced",
        "A fresh head on the pool, with the classes balanced",
        Retrain(role="pool", balance="class", usual_epochs=100),
        POOL_CLASSES,
    ),
    Method(
        "dfr-sgd",
        "LaBonte's DFR: a fresh head on the pool, with the groups balanced",
        Retrain(role="pool", balance="group", usual_epochs=100),
        POOL_GROUPS,
    ),
    Method("dfr", "The original DFR: 20 L1 fits on group-balanced subsets of val", Dfr(), VAL_GROUPS),
    Method(
        "self",
        "SELF on the rows where an early checkpoint disagrees with the model",
        Selective(pair=("early", "erm")),
        POOL_CLASSES,
    ),
    Method(
        "self-dropout",
        "SELF on the rows where dropout changes the prediction",
        Selective(pair=("dropout", "erm")),
        POOL_CLASSES,
    ),
    Method(
        "self-misclassified",
        "SELF on the rows that the model gets most wrong",
        Selective(pair=("label", "erm")),
        POOL_CLASSES,
    ),
    Method(
        "self-early-misclassified",
        "SELF on the rows that an early checkpoint gets most wrong",
        Selective(pair=("label", "early")),
        POOL_CLASSES,
    ),
    Method("self-random", "SELF on random rows", Selective(pair=None), POOL_CLASSES),
)

_TRAIN_RATES = (1e-2, 1e-3, 1e-4)
_FURTHER = (
    Method(
        "afr",
        "AFR: the ERM head, refitted on the pool rows that it doubts",
        Afr(),
        TRAIN_CLASSES | POOL_CLASSES,
    ),
    Method("group-dro", "Group DRO on a fresh head, on the pool", GroupDro(), POOL_GROUPS),
    Method(
        "jtt", "JTT: a second head that repeats a first one's mistakes", Jtt(), TRAIN_CLASSES | POOL_CLASSES
    ),
    Method(
        "xrm",
        "XRM: a head balanced over the groups that two twin heads infer",
        Xrm(),
        TRAIN_CLASSES | POOL_CLASSES | {"tune.class"},
    ),
    Method("logit-adjust", "The ERM head, less the log of the class prior", LogitAdjust(), TRAIN_CLASSES),
    Method(
        "subg",
        "A fresh head on train, with each group cut to the smallest",
        Retrain(rates=_TRAIN_RATES, by="subset", role="erm", balance="group", usual_epochs=20),
        TRAIN_CLASSES | {"erm.attribute"},
    ),
    Method(
        "rwy",
        "A fresh head on train, with the classes balanced",
        Retrain(rates=_TRAIN_RATES, role="erm", balance="class", usual_epochs=20),
        TRAIN_CLASSES,
    ),
)

_AUTO = Method(
    "auto",
    "Cross-fitted heads for the worst group, from whatever labels there are",
    auto,
    TRAIN_CLASSES | {"erm.attribute"} | VAL_GROUPS,
)

METHODS = {method.name: method for method in (*_PAPERS, _AUTO, *_FURTHER)}

# What `probe` compares when no method is named, as far as the cache and its labels allow.
COMPARED = ("erm", "linear", "retrain", "class-balanced", "dfr-sgd", "dfr", "self", "self-dropout", "auto")


def find_method(method: str | Method) -> Method:
    if isinstance(method, Method):
        return method
    require_choice("method", method, METHODS)
    return METHODS[method]


def current_method(features: Features) -> Method:
    """What a repair is compared with: the model's own head, or else the logistic regression a user would fit."""
    return METHODS["logistic" if features.head is None else "erm"]
