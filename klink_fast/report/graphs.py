"""Graphs over the sensors, side by side."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from klink_fast.errors import InputError
from klink_fast.report.drawing import (
    add_scale,
    canvas,
    heatmap,
    inches_wide,
    name_ticks,
    sensor_labels,
    set_title,
    short,
)

MOST_NAMED = 32


def plot_graphs(
    graphs: Mapping[str, ArrayLike], sensor_names: Sequence[str] | None = None
) -> Figure:
    """One slot's graphs as matrices, without their diagonals. Row i holds the edges into sensor i.

    Past `MOST_NAMED` sensors, the ends of the first graph's strongest edges are shown by name,
    above a view of all sensors in which a pixel has the strongest edge that it covers.

    Args:
        graphs: (sensors, sensors) edge weights, by title.
    """
    matrices = {title: _without_loops(graph) for title, graph in graphs.items()}
    if len(sizes := {len(matrix) for matrix in matrices.values()}) != 1:
        raise InputError(f"graphs have {sorted(sizes)} sensors, but must be of one size.")
    sensors, columns = sizes.pop(), len(matrices)
    names = sensor_labels(sensor_names, sensors)
    shown = _best_connected(next(iter(matrices.values())))
    rows = 1 + (len(shown) < sensors)
    side = float(np.interp(sensors, (6, 24), (3.0, 3.8)))
    numbers = [str(i + 1) for i in shown]
    named = [f"{short(names[i], 40)} · {i + 1}" for i in shown]
    named = numbers if names == sensor_labels(None, sensors) else named
    left = 0.3 + max(map(inches_wide, named)) * (1 if len(shown) <= 16 else 0.9)
    width, height = left + columns * (side + 1.15) - 0.45, rows * (side + 0.8)
    figure, panels = canvas(width, height, columns, rows)
    # A page has this figure for every slot, and an automatic layout would double its time.
    figure.set_layout_engine(None)
    figure.subplots_adjust(
        left / width, 0.45 / height, 1 - 0.7 / width, 1 - 0.35 / height, 1.15 / side, 0.8 / side
    )
    for column, (title, matrix) in enumerate(matrices.items()):
        limit = float(np.abs(matrix).max())
        axes = panels[column]
        add_scale(axes, heatmap(axes, matrix[np.ix_(shown, shown)], limit, square=True))
        name_ticks(axes.xaxis, numbers, MOST_NAMED)
        name_ticks(axes.yaxis, numbers if column else named, MOST_NAMED)
        set_title(axes, title if rows == 1 else f"{title}: {len(shown)} sensors")
        if rows == 2:
            axes = panels[columns + column]
            add_scale(axes, heatmap(axes, matrix, limit, square=True))
            for axis in (axes.xaxis, axes.yaxis):
                name_ticks(axis, range(1, sensors + 1), 6)
            set_title(axes, f"{title}: all {sensors:,}")
    return figure


def strongest_edges(graph: ArrayLike, most: int) -> list[tuple[int, int, float]]:
    """(to, from, weight) of at most `most` edges between different sensors, the strongest first."""
    matrix = _without_loops(graph)
    strength = np.abs(matrix).ravel()
    edges = np.flatnonzero(strength)
    if len(edges) > most:
        edges = edges[np.argpartition(-strength[edges], most)[:most]]
    edges = edges[np.lexsort((edges, -strength[edges]))]
    return [(*divmod(int(edge), len(matrix)), float(matrix.flat[edge])) for edge in edges]


def _best_connected(matrix: np.ndarray) -> np.ndarray:
    """At most `MOST_NAMED` sensors in their own order: the ends of the strongest edges."""
    ends = [end for edge in strongest_edges(matrix, MOST_NAMED**2) for end in edge[:2]]
    return np.sort([*dict.fromkeys([*ends, *range(len(matrix))])][:MOST_NAMED])


def _without_loops(graph: ArrayLike) -> np.ndarray:
    matrix = np.asarray(graph).astype(np.float32)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.size:
        raise InputError(f"A graph is {matrix.shape}, but must be one slot's (sensors, sensors).")
    np.fill_diagonal(matrix, 0)
    return matrix
