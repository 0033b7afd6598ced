"""The sweeps' curves and the critical-difference diagram."""

import math
from itertools import cycle

import pandas as pd
from matplotlib.figure import Figure

from klink_fast.report.drawing import COLOURS, INK, MUTED, VERBATIM, add_legend, canvas, set_title
from klink_fast.reproduce.statistics import cliques, mean_ranks
from klink_fast.reproduce.studies import swept_setting
from klink_fast.reproduce.tables import NAMES, headline, metrics_of


def sweep_plot(rows: pd.DataFrame) -> Figure:
    """A panel for each setting and metric, with each data set's mean ± deviation over seeds."""
    rows = rows.assign(
        setting=rows.variant.map(swept_setting),
        value=[float(variant.partition("=")[2]) for variant in rows.variant],
    )
    settings, metrics = rows.setting.unique(), metrics_of(rows, ("accuracy", "rmse"))
    figure, panels = canvas(
        3.4 * len(settings) + 2.2, 3 * len(metrics), len(settings), len(metrics)
    )
    colours = dict(zip(rows.dataset.unique(), cycle(COLOURS)))
    for metric, line in zip(metrics, panels.reshape(len(metrics), -1), strict=True):
        scored, curves = rows.assign(figure=headline(rows, metric)), {}
        for setting, axes in zip(settings, line, strict=True):
            swept = scored[scored.setting == setting]
            # Evenly spaced, since the values are powers of ten and may include zero.
            values = sorted(swept.value.unique())
            for dataset, runs in swept.groupby("dataset", sort=False):
                curve = runs.groupby("value").figure.agg(["mean", "std"]).reindex(values)
                if curve["mean"].notna().any():
                    style = {"color": colours[dataset], "marker": "o", "ms": 3.5, "elinewidth": 0.7}
                    curves[dataset] = axes.errorbar(range(len(values)), *curve.T.values, **style)
            axes.set_xticks(range(len(values)), [f"{value:g}" for value in values])
            set_title(axes, setting)
        line[0].set_ylabel(NAMES[metric])
        add_legend(line[-1], [*curves.values()], [*curves], loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def critical_difference(accuracy: pd.DataFrame) -> Figure:
    """Methods by mean rank over (data sets, methods). A bar joins those that do not differ."""
    ranks, bars = mean_ranks(accuracy), cliques(accuracy)
    count, left = len(ranks), math.ceil(len(ranks) / 2)
    top = 0.5 * len(bars) + 1.2
    figure, (axes,) = canvas(9, 0.24 * (top + left) + 1)
    for place, (method, rank) in enumerate(ranks.items()):
        on_left = place < left
        depth = top + (place if on_left else count - 1 - place)
        end = 0.8 if on_left else count + 0.2
        axes.plot([rank, rank, end], [0, depth, depth], color=MUTED, lw=0.8, clip_on=False)
        label = f"{method}  {rank:.1f} " if on_left else f" {rank:.1f}  {method}"
        side = "right" if on_left else "left"
        axes.text(end, depth, label, ha=side, va="center", size=9, color=INK, **VERBATIM)
    for number, (first, last) in enumerate(bars):
        ends = [ranks.iloc[first] - 0.05, ranks.iloc[last] + 0.05]
        axes.plot(ends, [0.6 + 0.5 * number] * 2, color=COLOURS[0], lw=3.5)
    axes.set(xlim=(0.8, count + 0.2), ylim=(top + left - 0.5, 0), yticks=[])
    axes.set_xticks(range(1, count + 1))
    axes.spines[["left", "bottom"]].set_visible(False)
    axes.spines["top"].set(visible=True, color=MUTED)
    axes.xaxis.tick_top()
    axes.xaxis.set_label_position("top")
    axes.set_xlabel(f"Mean rank on {len(accuracy)} data sets")
    return figure
