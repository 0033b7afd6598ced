"""What the model makes of cases and of sensors: t-SNE maps and heat maps."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from sklearn.manifold import TSNE
from sklearn.utils.extmath import randomized_svd

from klink_fast.errors import InputError
from klink_fast.report.drawing import (
    COLOURS,
    INK,
    MOST_CELLS,
    VERBATIM,
    add_legend,
    add_scale,
    canvas,
    heatmap,
    name_ticks,
    sample,
    sensor_labels,
    set_title,
    short,
)

MOST_CASES = 1500
#: Up to so many sensors, a map has a point for each sensor in each case, and this many in all.
MOST_CLOUDS, MOST_SENSOR_POINTS = 32, 800
# Fewer points have no neighbourhoods to keep, and are shown by their principal components.
FEWEST_FOR_TSNE = 10
# Heat maps reach their deepest colour at so many standard deviations.
DEVIATIONS = 2.5


def plot_case_map(
    features: ArrayLike, y: ArrayLike | None = None, *, continuous: bool = False
) -> Figure:
    """t-SNE of at most `MOST_CASES` cases, drawn at random.

    Args:
        features: (cases, width), as `transform` gives them.
        y: each case's class, or its value if `continuous`.
    """
    points, labels = _cases(features, y, MOST_CASES)
    figure, (axes,) = canvas(9, 5.6)
    places = _lay_out(axes, points)
    if labels is None:
        _dots(axes, places, color=COLOURS[0])
    elif continuous:
        add_scale(axes, _dots(axes, places, c=labels.astype(np.float64)), "true value")
    else:
        classes, index = np.unique(labels, return_inverse=True)
        _groups(axes, places, index, classes.tolist())
    return figure


def plot_sensor_map(
    features: Mapping[str, ArrayLike], sensor_names: Sequence[str] | None = None
) -> Figure:
    """t-SNE of the sensors, with a map for each model.

    A point is one sensor in one case. Past `MOST_CLOUDS` sensors it is a sensor's mean.

    Args:
        features: (cases, sensors, width), as `sensor_features` gives them, by the model's title.
    """
    figure, panels = canvas(min(11, 9 * len(features)), 5.2, len(features))
    for axes, (title, values) in zip(panels, features.items(), strict=True):
        z = _finite(values, ("cases", "sensors", "width"))
        names = sensor_labels(sensor_names, z.shape[1])
        if len(names) > MOST_CLOUDS:
            places = _lay_out(axes, z.mean(0))
            add_scale(axes, _dots(axes, places, c=np.arange(len(names)) + 1), "sensor")
            _name_places(axes, places, names)
        else:
            z = z[sample(len(z), MOST_SENSOR_POINTS // len(names))]
            places = _lay_out(axes, z.reshape(-1, z.shape[2]))
            index = np.tile(np.arange(len(names)), len(z))
            _groups(axes, places, index, names, legend=axes is panels[-1])
        set_title(axes, title)
    return figure


def plot_case_heatmap(
    features: ArrayLike, y: ArrayLike | None = None, *, continuous: bool = False
) -> Figure:
    """The standardised features of at most `MOST_CELLS` cases, sorted by `y`.

    The arguments are those of `plot_case_map`.
    """
    values, labels = _cases(features, y, MOST_CELLS)
    figure, (axes,) = canvas(11, float(np.interp(len(values), (3, 40, 256), (2.2, 3.6, 5.6))))
    if labels is not None:
        order = np.argsort(labels, kind="stable")
        values, labels = values[order], labels[order]
    _standardised_heatmap(axes, values)
    if labels is None:
        axes.set(ylabel="case", yticks=[])
    elif continuous:
        name_ticks(axes.yaxis, [f"{value:.4g}" for value in labels], 10)
        axes.set_ylabel("cases, by true value")
    else:
        classes, starts, counts = np.unique(labels, return_index=True, return_counts=True)
        middles = starts + (counts - 1) / 2
        # A small class keeps its rows, but loses its name if that would overlap the one above.
        apart = _spaced(middles[:, None], np.array([len(values) / 32]))
        name_ticks(axes.yaxis, classes[apart].tolist(), len(apart), middles[apart])
        for start in starts[1:] if len(classes) <= 32 else ():
            axes.axhline(start - 0.5, color=INK, lw=0.6)
        axes.set_ylabel("cases, by class")
    return figure


def plot_sensor_heatmap(
    features: Mapping[str, ArrayLike], sensor_names: Sequence[str] | None = None
) -> Figure:
    """Each sensor's mean features, standardised over the sensors.

    The arguments are those of `plot_sensor_map`.
    """
    means = [_finite(z, ("cases", "sensors", "width")).mean(0) for z in features.values()]
    height = float(np.interp(max(map(len, means), default=1), (1, 32), (1.9, 5.6)))
    figure, panels = canvas(11, height, len(means))
    for axes, title, values in zip(panels, features, means, strict=True):
        names = sensor_labels(sensor_names, len(values))
        shown = sample(len(values), MOST_CELLS)
        _standardised_heatmap(axes, values[shown])
        name_ticks(axes.yaxis, [names[i] for i in shown], 32)
        axes.tick_params(labelleft=axes is panels[0])
        set_title(axes, title)
    return figure


def _finite(features: ArrayLike, axes: tuple[str, ...]) -> np.ndarray:
    values = np.asarray(features)
    if values.ndim != len(axes) or not values.size or not np.isfinite(values).all():
        raise InputError(
            f"features is {values.shape}, but must be ({', '.join(axes)}) and all finite."
        )
    return values


def _cases(
    features: ArrayLike, y: ArrayLike | None, most: int
) -> tuple[np.ndarray, np.ndarray | None]:
    values = _finite(features, ("cases", "width"))
    if y is not None and np.shape(y) != (len(values),):
        raise InputError(
            f"y is {np.shape(y)}, but needs one value for each of {len(values)} cases."
        )
    kept = sample(len(values), most)
    return values[kept], None if y is None else np.asarray(y)[kept]


def _components(values: np.ndarray, most: int) -> np.ndarray:
    """The leading principal components of (points, width), padded with zeros to two at least."""
    centred = values - values.mean(0, dtype=np.float64)
    left, sizes, _ = randomized_svd(centred, min(most, *values.shape), random_state=0)
    return np.pad(left * sizes, ((0, 0), (0, max(0, 2 - len(sizes)))))


def _lay_out(axes: Axes, points: np.ndarray) -> np.ndarray:
    """Each point's place in the plane, and on `axes` the method that put it there."""
    components = _components(points, 30)
    axes.set(xticks=[], yticks=[])
    axes.margins(0.08)
    if len(np.unique(points, axis=0)) < FEWEST_FOR_TSNE:
        axes.set_xlabel("principal components: too few distinct points for t-SNE")
        return components[:, :2]
    axes.set_xlabel("t-SNE")
    perplexity = min(30, (len(points) - 1) / 3)
    tsne = TSNE(perplexity=perplexity, max_iter=500, angle=0.7, random_state=0)
    return np.asarray(tsne.fit_transform(components / components[:, 0].std()))


def _dots(axes: Axes, places: np.ndarray, **colours: Any) -> Any:
    size = float(np.interp(len(places), (40, 1500), (42, 12)))
    return axes.scatter(
        places[:, 0], places[:, 1], size, alpha=0.85, lw=0, rasterized=True, **colours
    )


def _groups(
    axes: Axes, places: np.ndarray, index: np.ndarray, names: Sequence[Any], legend: bool = True
) -> None:
    """Colour by group. Once the colours repeat, names go on the map in place of a legend."""
    _dots(axes, places, c=np.array(COLOURS)[index % len(COLOURS)])
    if len(names) > len(COLOURS):
        members = [places[index == group] for group in range(len(names))]
        middles = [p[np.abs(p - np.median(p, 0)).sum(1).argmin()] for p in members]
        _name_places(axes, np.array(middles), names)
    elif legend:
        marks = [axes.scatter([], [], 36, colour, lw=0) for colour in COLOURS[: len(names)]]
        add_legend(axes, marks, names, loc="upper left", bbox_to_anchor=(1, 1))


def _name_places(axes: Axes, places: np.ndarray, names: Sequence[Any]) -> None:
    """Write as many of the names as fit without overlapping."""
    labels = [short(name, 20) for name in names]
    columns = axes.get_gridspec().ncols  # type: ignore[union-attr]
    room = np.array([0.0095 * columns * (max(map(len, labels)) + 2), 0.05]) * axes.dataLim.size
    backing = {"boxstyle": "round,pad=0.15", "fc": "white", "ec": "none", "alpha": 0.75}
    style: dict[str, Any] = {"ha": "center", "size": 7, "color": INK, "bbox": backing, **VERBATIM}
    for i in _spaced(places, room * (1 if len(names) <= 128 else 1.7)):
        axes.annotate(labels[i], places[i], (0, 4), textcoords="offset points", **style)


def _spaced(places: np.ndarray, room: np.ndarray) -> list[int]:
    """The indices of the places that are not within `room` of an earlier one that was kept."""
    kept: list[int] = []
    for i, place in enumerate(places):
        if not (np.abs(places[kept] - place) <= room).all(1).any():
            kept.append(i)
    return kept


def _standardised_heatmap(axes: Axes, values: np.ndarray) -> None:
    values = values[:, sample(values.shape[1], MOST_CELLS)].astype(np.float64)
    spread = values.std(0)
    varies = spread > 1e-6 * np.abs(values).max()
    scores = (values - values.mean(0)) * varies / np.where(varies, spread, 1)
    # Features that move together go side by side, by their angle in the leading plane.
    order = np.argsort(np.arctan2(*_components(scores.T, 2).T), kind="stable")
    add_scale(axes, heatmap(axes, scores[:, order], DEVIATIONS), "standard deviations")
    axes.set(xlabel="features, similar ones together", xticks=[])
