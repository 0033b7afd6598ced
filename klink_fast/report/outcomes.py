"""How training went, and how good the predictions are."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from klink_fast.errors import InputError
from klink_fast.report.drawing import (
    COLOURS,
    INK,
    MUTED,
    RULE,
    add_legend,
    add_scale,
    canvas,
    heatmap,
    name_ticks,
    set_title,
)

CURVES = {"loss": "Task loss", "added_loss": "Added loss", "accuracy": "Accuracy", "rmse": "RMSE"}
SPLITS = {"": "training", "validation_": "validation", "watch_": "watched"}
MOST_PRINTED_CLASSES = 20
MOST_DOTS = 2000


def plot_history(history: pd.DataFrame, kept_epochs: Sequence[int] = ()) -> Figure:
    """The training curves, with a line for each member of an ensemble.

    Args:
        history: an estimator's `history_`.
        kept_epochs: the epochs whose weights were kept, to be marked.
    """
    logged = set(history.columns)
    if "added_loss" in logged and not history["added_loss"].any():
        logged.remove("added_loss")
    curves = [name for name in CURVES if logged & {prefix + name for prefix in SPLITS}]
    if not curves or not {"member", "epoch"} <= logged:
        raise InputError(f"history has the columns {[*history]}; pass an estimator's history_.")
    figure, panels = canvas(min(11, 5.5 * len(curves)), 3.1, len(curves))
    style = {"lw": 1.4, "marker": "." if history["epoch"].max() <= 20 else ""}
    members = [rows for _, rows in history.groupby("member")]
    for axes, name in zip(panels, curves, strict=True):
        lines = {}
        for (prefix, split), colour in zip(SPLITS.items(), COLOURS, strict=False):
            for rows in members if prefix + name in logged else ():
                (lines[split],) = axes.plot(rows["epoch"], rows[prefix + name], c=colour, **style)
        low, high = axes.dataLim.intervaly
        if name != "accuracy" and 0 < 30 * low < high:
            axes.set_yscale("log")
        for epoch in set(kept_epochs):
            lines["kept epoch"] = axes.axvline(epoch, color=MUTED, lw=0.8, ls=":")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.grid(axis="y", color=RULE, lw=0.5)
        axes.set_xlabel("epoch")
        set_title(axes, CURVES[name])
        add_legend(axes, [*lines.values()], [*lines])
    return figure


def confusion_counts(y: ArrayLike, predicted: ArrayLike) -> pd.DataFrame:
    """Cases by true class (rows) and predicted class (columns), over the classes of both."""
    truth, guess = _paired(y, predicted)
    labels, index = np.unique(np.concatenate([truth, guess]), return_inverse=True)
    counts = np.zeros((len(labels), len(labels)), dtype=np.int32)
    np.add.at(counts, (index[: len(truth)], index[len(truth) :]), 1)
    return pd.DataFrame(counts, index=labels, columns=labels)


def plot_confusion(y: ArrayLike, predicted: ArrayLike) -> Figure:
    """The confusion matrix of two arrays of labels. Colour is the share of a true class's cases."""
    table = confusion_counts(y, predicted)
    counts, labels = table.to_numpy(), table.index.tolist()
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    side = float(np.interp(len(labels), (4, 20, 100), (4.4, 7.5, 11)))
    figure, (axes,) = canvas(side + 1.2, side)
    add_scale(axes, heatmap(axes, shares, 1), "share of the true class")
    if len(labels) <= MOST_PRINTED_CLASSES:
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.55 else INK
            count = str(counts[row, column])
            axes.text(column, row, count, ha="center", va="center", color=colour, size=8)
    name_ticks(axes.xaxis, labels, 100)
    name_ticks(axes.yaxis, labels, 100)
    axes.set(xlabel="predicted", ylabel="true")
    return figure


def plot_predictions(y: ArrayLike, predicted: ArrayLike) -> Figure:
    """A regressor's predictions against the true values, and the spread of its errors."""
    truth, guess = (values.astype(np.float64) for values in _paired(y, predicted))
    figure, (cloud, errors) = canvas(11, 4.2, 2)
    if len(truth) <= MOST_DOTS:
        cloud.scatter(truth, guess, 14, COLOURS[0], alpha=0.6, lw=0, rasterized=True)
    else:
        cells: dict[str, Any] = {"gridsize": 60, "bins": "log", "mincnt": 1, "linewidths": 0.2}
        density = cloud.hexbin(truth, guess, cmap="viridis_r", rasterized=True, **cells)
        add_scale(cloud, density, "cases")
    ends = min(truth.min(), guess.min()), max(truth.max(), guess.max())
    cloud.plot(ends, ends, color=MUTED, lw=0.9, ls="--")
    cloud.set(xlabel="true", ylabel="predicted")
    set_title(cloud, "Predicted against true")
    bins = int(np.clip(1.5 * len(truth) ** 0.5, 5, 60))
    errors.hist(guess - truth, bins, color=COLOURS[0], edgecolor="white", lw=0.4)
    errors.axvline(0, color=MUTED, lw=0.9, ls="--")
    errors.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    errors.set(xlabel="predicted − true", ylabel="cases")
    set_title(errors, "Errors")
    return figure


def _paired(y: ArrayLike, predicted: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    truth, guess = np.asarray(y), np.asarray(predicted)
    if truth.ndim != 1 or truth.shape != guess.shape or not len(truth):
        raise InputError(
            f"y is {truth.shape} and predicted is {guess.shape}, but each needs one value a case."
        )
    return truth, guess
