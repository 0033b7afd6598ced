"""A study's rows as Markdown tables."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from klink_fast.reproduce.published import PEERS, paper_figures, uea_accuracy
from klink_fast.reproduce.results import METRICS
from klink_fast.reproduce.statistics import paired_interval
from klink_fast.reproduce.studies import BASELINE

NAMES = {"accuracy": "accuracy", "macro_f1": "macro-F1", "rmse": "RMSE", "score": "Score"}
_DIGITS = {"accuracy": 3, "macro_f1": 3, "rmse": 2, "score": 0}


def headline(rows: pd.DataFrame, metric: str) -> pd.Series:
    """The honest figure; for a random split, which has none, the authors'."""
    return rows[f"honest_{metric}"].fillna(rows[f"authors_{metric}"])


def metrics_of(rows: pd.DataFrame, among: Iterable[str] = METRICS) -> list[str]:
    """The metrics that any of the rows has."""
    return [metric for metric in among if headline(rows, metric).notna().any()]


def main_table(paper: str, rows: pd.DataFrame) -> str:
    """Each data set's mean ± deviation over the seeds, under both protocols and as published."""
    published = paper_figures(paper).xs(BASELINE, level="variant")
    peers = uea_accuracy()[PEERS[:2] if paper == "todynet" else []]
    lines = []
    for dataset, runs in rows.groupby("dataset", sort=False):
        for metric in metrics_of(runs, published.columns):
            ours = [_spread(runs[f"{p}_{metric}"], metric) for p in ("honest", "authors")]
            theirs = [published[metric].get(dataset), *(peers[p].get(dataset) for p in peers)]
            cells = [_number(figure, metric) for figure in theirs]
            lines.append([dataset, NAMES[metric], str(len(runs)), *ours, *cells])
    if paper == "todynet":
        lines += _means(rows, pd.concat([published, peers], axis=1))
    heads = ["Data set", "Figure", "Seeds", "Honest", "Authors' protocol", "Published", *peers]
    return markdown(heads, lines)


def _means(rows: pd.DataFrame, theirs: pd.DataFrame) -> list[list[str]]:
    """Over the sets that the paper has, and again over those that every peer has too."""
    lines, sizes = [], {0, 1}
    for known in (theirs, theirs.dropna()):
        runs = rows[rows.dataset.isin(known.index)]
        datasets = runs.dataset.unique()
        if len(datasets) in sizes:
            continue
        sizes.add(len(datasets))
        ours = [
            runs.pivot(index="seed", columns="dataset", values=f"{p}_accuracy")
            .dropna()
            .mean(axis=1)
            for p in ("honest", "authors")
        ]
        means = [_number(mean, "accuracy") for mean in known.loc[datasets].mean(skipna=False)]
        cells = [_spread(by_seed, "accuracy") for by_seed in ours]
        lines.append(
            [f"**Mean of {len(datasets)}**", "accuracy", str(len(ours[0])), *cells, *means]
        )
    return lines


def variants_table(rows: pd.DataFrame, published: pd.DataFrame) -> str:
    """Each variant's mean ± deviation, and how it differs from the default seed for seed."""
    lines = []
    for dataset, runs in rows.groupby("dataset", sort=False):
        for metric in metrics_of(runs, ("accuracy", "rmse", "score")):
            for variant, own in runs.groupby("variant", sort=False):
                figures = headline(own, metric)
                theirs = published.get(metric, {}).get((dataset, variant))
                cells = [_spread(figures, metric), _difference(runs, variant, metric)]
                cells.append(_number(theirs, metric))
                lines.append([dataset, NAMES[metric], variant, str(figures.count()), *cells])
    classified = rows[rows.honest_accuracy.notna()]
    for variant, own in classified.groupby("variant", sort=False):
        if variant != BASELINE and (sets := len(_pairs(classified, variant, "accuracy"))) > 1:
            mean = _number(own.groupby("dataset").honest_accuracy.mean().mean(), "accuracy")
            difference = _difference(classified, variant, "accuracy")
            lines.append([f"**Mean of {sets}**", "accuracy", variant, "", mean, difference, ""])
    heads = ["Data set", "Figure", "Variant", "Seeds", "Mean", "Less the default", "Published"]
    return markdown(heads, lines)


def _pairs(rows: pd.DataFrame, variant: str, metric: str) -> list[np.ndarray]:
    """For each data set, the variant's figure less the default's, for the seeds that both have."""
    figures = rows.assign(figure=headline(rows, metric))
    table = figures.pivot(index=["dataset", "seed"], columns="variant", values="figure")
    if variant == BASELINE or BASELINE not in table:
        return []
    differences = (table[variant] - table[BASELINE]).dropna()
    return [each.to_numpy() for _, each in differences.groupby("dataset")]


def _difference(rows: pd.DataFrame, variant: str, metric: str) -> str:
    if not (pairs := _pairs(rows, variant, metric)):
        return ""
    mean, margin = paired_interval(pairs)
    middle, low, high = (f"{x:+z.{_DIGITS[metric]}f}" for x in (mean, mean - margin, mean + margin))
    return middle if np.isnan(margin) else f"{middle} ({low} to {high})"


def _number(figure: float | None, metric: str) -> str:
    return "" if pd.isna(figure) else f"{figure:.{_DIGITS[metric]}f}"


def _spread(figures: pd.Series, metric: str) -> str:
    mean = _number(figures.mean(), metric)
    return f"{mean} ± {_number(figures.std(), metric)}" if figures.count() > 1 else mean


def markdown(heads: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    """A table without the columns that are empty throughout."""
    kept = [i for i in range(len(heads)) if any(line[i] for line in lines)]
    rows = [heads, ["---"] * len(heads), *lines]
    return "\n".join("| " + " | ".join(row[i] for i in kept) + " |" for row in rows)
