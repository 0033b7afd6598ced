"""What each paper's experiments are made of."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from klink_fast.errors import InputError
from klink_fast.estimators.runs import TODYNET_ABLATIONS
from klink_fast.models.alignment import ALIGNMENTS
from klink_fast.reproduce.published import uea_accuracy
from klink_fast.reproduce.splits import source_of

BASELINE = "default"
Variants = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Study:
    """Variants of a model, each trained on each data set.

    Attributes:
        title: the heading of its tables.
        datasets: those of the paper.
        variants: the estimator's keywords, by the variant's name. A sweep's are SETTING=VALUE.
        share: how much of the training data is used.
    """

    title: str
    datasets: Sequence[str]
    variants: Variants
    share: float = 1.0


class Trial(NamedTuple):
    """One fit."""

    paper: str
    study: str
    dataset: str
    variant: str
    seed: int


def _single(variants: Variants) -> Variants:
    """Comparisons are between single networks, as in the papers."""
    return {name: {**keywords, "members": 1} for name, keywords in variants.items()}


def _sweep(keyword: str, setting: str, values: Iterable[float]) -> Variants:
    return {f"{setting}={value:g}": {keyword: {setting: value}} for value in values}


_UEA = list(uea_accuracy().index)
_SWEPT = """
    ArticularyWordRecognition AtrialFibrillation BasicMotions Cricket ERing FingerMovements
    HandMovementDirection Heartbeat NATOPS SelfRegulationSCP1 SelfRegulationSCP2 StandWalkJump
""".split()  # noqa: SIM905
# "no-graph" also drops each slot's own map and the previous slot's term; "no-edges" keeps them.
_GRAPHS = {BASELINE: {}, **TODYNET_ABLATIONS, "no-edges": {"edges": 0}}
_TODYNET_SWEEPS = (
    _sweep("backbone_options", "slots", range(2, 17, 2))
    | _sweep("backbone_options", "pool_ratio", (0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.5))
    | _sweep("recipe_options", "rate", (1e-5, 1e-4, 1e-3, 1e-2, 1e-1))
)

_ABLATED = ["FD002", "FD004", "UCI-HAR", "UCI-HAR-random", "ISRUC", "ISRUC-random"]
_ELSEWHERE = ["WISDM", "WISDM-random", "CharacterTrajectories", "SelfRegulationSCP1"]
_ALIGNED = {name: {"alignment": name} for name in ALIGNMENTS}
_BACKBONES = {
    backbone + suffix: {"backbone": backbone, "alignment": alignment}
    for backbone in ("hiercorrpool", "hagcn", "todynet")
    for suffix, alignment in (("", BASELINE), ("-alone", "none"))
}
_KLINK_SWEEPS = {
    name: keywords
    for loss in ("sensor", "label", "edge")
    for name, keywords in _sweep(
        "alignment", f"{loss}_weight", (0, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)
    ).items()
}

STUDIES = {
    "todynet": {
        "main": Study("TodyNet", _UEA, {BASELINE: {}}),
        "ablations": Study(
            "TodyNet's ablations",
            _UEA,
            _single({name: {"backbone_options": each} for name, each in _GRAPHS.items()}),
        ),
        "sweeps": Study("TodyNet's sweeps", _SWEPT, _single(_TODYNET_SWEEPS)),
    },
    "klink": {
        "main": Study("K-Link", [*_ABLATED, *_ELSEWHERE, "FingerMovements"], {BASELINE: {}}),
        "ablations": Study("K-Link's ablations", _ABLATED, _single(_ALIGNED)),
        "tenth": Study("K-Link on a tenth of the data", _ABLATED, _single(_ALIGNED), share=0.1),
        "backbones": Study("K-Link on other backbones", _ABLATED, _single(_BACKBONES)),
        "sweeps": Study("K-Link's sweeps", _ABLATED, _single(_KLINK_SWEEPS)),
    },
}


def plan_trials(
    paper: str,
    present: Collection[str],
    *,
    studies: Sequence[str] = ("main",),
    datasets: Sequence[str] = (),
    variants: Sequence[str] = (),
    seeds: Sequence[int] = range(10),
) -> list[Trial]:
    """The fits to run, a data set at a time.

    Args:
        paper: "todynet" or "klink".
        present: the names of the data sets at hand.
        studies: names in `STUDIES[paper]`, or "all".
        datasets: by default, those of each study that are present.
        variants: by default, all. A swept setting's name stands for all its values.
        seeds: each variant gets the same ones, so that differences can be paired.
    """
    _check("paper", [paper], STUDIES)
    known = STUDIES[paper]
    _check("study", studies, [*known, "all"])
    chosen = {name: known[name] for name in (known if "all" in studies else studies)}
    names = [name for study in chosen.values() for name in study.variants]
    _check("variant", variants, dict.fromkeys([*names, *map(swept_setting, names)]))
    _check("dataset", [source_of(name) for name in datasets], sorted(present))
    if not seeds or min(seeds) < 0:
        raise InputError(
            f"The seeds are {list(seeds)}, but must be one or more, counted from 0 up."
        )
    trials = [
        Trial(paper, name, dataset, variant, seed)
        for name, study in chosen.items()
        for dataset in dict.fromkeys(datasets or study.datasets)
        if source_of(dataset) in present
        for seed in seeds
        for variant in study.variants
        if not variants or {variant, swept_setting(variant)} & {*variants}
    ]
    if not trials:
        wanted = {source_of(name) for study in chosen.values() for name in study.datasets}
        raise InputError(f"The data folder holds none of {', '.join(sorted(wanted))}.")
    return trials


def swept_setting(variant: str) -> str:
    """ "slots" for "slots=4"."""
    return variant.partition("=")[0]


def _check(what: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            choice = f"must be one of {', '.join(known)}" if known else "there is none to choose"
            raise InputError(f"{what} is {name!r}, but {choice}.")
