"""The registry of methods."""

from functools import partial

from embedkit.core.features import Features
from embedkit.core.method import Method
from embedkit.errors import require_choice
from embedkit.methods.adapt import adapt
from embedkit.methods.auto import auto
from embedkit.methods.dfr import Dfr
from embedkit.methods.jtt import Jtt
from embedkit.methods.logit_adjustment import LogitAdjust
from embedkit.methods.retrain import Logistic, Retrain, keep_head
from embedkit.methods.reweighting import Afr, GroupDro
from embedkit.methods.selective import Selective
from embedkit.methods.xrm import Xrm

# Sets of labels, for `Method.reads`.
TRAIN_CLASSES = frozenset({"erm.class"})
POOL_CLASSES = frozenset({"pool.class"})
POOL_GROUPS = POOL_CLASSES | {"pool.attribute"}
VAL_GROUPS = POOL_GROUPS | {"tune.class", "tune.attribute"}

_TRAIN_RATES = (1e-2, 1e-3, 1e-4)

_method = partial(Method, parallel=True)
_retraining = partial(_method, gpu_flop=Retrain.flop)
_on_pool = partial(_retraining, default=True, paper_settings="retraining")
_selective = partial(_method, reads=POOL_CLASSES, paper_settings="selection")

ERM = _method("erm", "The model's own head", keep_head, train_only=True, default=True)
LOGISTIC = _method(
    "logistic",
    "Logistic regression on train, as scikit-learn fits it",
    Logistic(),
    TRAIN_CLASSES,
    seeds=(1,),
    train_only=True,
)

_ALL = (
    ERM,
    LOGISTIC,
    _retraining(
        "linear",
        "Mehta's linear probe on train, chosen on val",
        Retrain(rates=_TRAIN_RATES, decays=(1e-4, 1e-5, 1e-6), role="erm", balance="none", usual_epochs=20),
        TRAIN_CLASSES,
        seeds=(0, 100, 200),
        default=True,
    ),
    _on_pool(
        "retrain",
        "A fresh head on the held-out pool",
        Retrain(role="pool", balance="none", usual_epochs=100),
        POOL_CLASSES,
    ),
    _on_pool(
        "class-balanced",
        "A fresh head on the pool, with the classes balanced",
        Retrain(role="pool", balance="class", usual_epochs=100),
        POOL_CLASSES,
    ),
    _on_pool(
        "dfr-sgd",
        "LaBonte's DFR: a fresh head on the pool, with the groups balanced",
        Retrain(role="pool", balance="group", usual_epochs=100),
        POOL_GROUPS,
    ),
    _method(
        "dfr",
        "The original DFR: 20 L1 fits on group-balanced subsets of val",
        Dfr(),
        VAL_GROUPS,
        default=True,
    ),
    _selective(
        "self",
        "SELF on the rows where an early checkpoint disagrees with the model",
        Selective(pair=("early", "erm")),
        default=True,
    ),
    _selective(
        "self-dropout",
        "SELF on the rows where dropout changes the prediction",
        Selective(pair=("dropout", "erm")),
        default=True,
    ),
    _selective(
        "self-misclassified",
        "SELF on the rows that the model gets most wrong",
        Selective(pair=("label", "erm")),
    ),
    _selective(
        "self-early-misclassified",
        "SELF on the rows that an early checkpoint gets most wrong",
        Selective(pair=("label", "early")),
    ),
    _selective("self-random", "SELF on random rows", Selective(pair=None)),
    _method(
        "auto",
        "Cross-fitted heads for the worst group, from whatever labels there are",
        auto,
        TRAIN_CLASSES | {"erm.attribute"} | VAL_GROUPS,
        default=True,
        preferred=True,
    ),
    _method(
        "adapt",
        "A head for the target, from its few labels and its unlabelled rows",
        adapt,
        TRAIN_CLASSES | POOL_CLASSES | {"tune.class"},
        seeds=(1,),
        default=True,
        preferred=True,
        needs_target=True,
    ),
    _method(
        "afr",
        "AFR: the ERM head, refitted on the pool rows where its confidence is low",
        Afr(),
        TRAIN_CLASSES | POOL_CLASSES,
    ),
    _method("group-dro", "Group DRO on a fresh head, on the pool", GroupDro(), POOL_GROUPS),
    _method(
        "jtt", "JTT: a second head that upweights a first one's mistakes", Jtt(), TRAIN_CLASSES | POOL_CLASSES
    ),
    _method(
        "xrm",
        "XRM: a head balanced over the groups that two twin heads infer",
        Xrm(),
        TRAIN_CLASSES | POOL_CLASSES | {"tune.class"},
    ),
    _method("logit-adjust", "The ERM head, minus the log of the class prior", LogitAdjust(), TRAIN_CLASSES),
    _retraining(
        "subg",
        "A fresh head on train, with each group cut to the smallest",
        Retrain(rates=_TRAIN_RATES, by="subset", role="erm", balance="group", usual_epochs=20),
        TRAIN_CLASSES | {"erm.attribute"},
    ),
    _retraining(
        "rwy",
        "A fresh head on train, with the classes balanced",
        Retrain(rates=_TRAIN_RATES, role="erm", balance="class", usual_epochs=20),
        TRAIN_CLASSES,
    ),
)

METHODS = {method.name: method for method in _ALL}


def find_method(method: str | Method) -> Method:
    """Look up a method.

    Args:
        method: A key of `METHODS`, or a `Method`, which is returned as it is.

    Raises:
        EmbedkitError: If there is none of that name.
    """
    if isinstance(method, Method):
        return method
    require_choice("method", method, METHODS)
    return METHODS[method]


def current_method(features: Features) -> Method:
    """The baseline of a repair: the model's own head, or else the logistic regression that a user would fit.

    Args:
        features: Says whether the model has a head.
    """
    return LOGISTIC if features.head is None else ERM
