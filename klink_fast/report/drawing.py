"""What all the pictures share: their look, and showing users' names as plain text."""

import io
import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure

from klink_fast.errors import InputError

INK, MUTED, RULE = "#1c2430", "#5b6675", "#d9dee5"
COLOURS = (
    *("#2563b0", "#e07b1a", "#2a9160", "#c8384b", "#7d58b8", "#17a2b0"),
    *("#b39500", "#d467ad", "#85573c", "#7cab2e", "#1b2f6b", "#7b8794"),
)
#: Keywords for any text that a user wrote. Without them "$" starts a formula.
VERBATIM: dict[str, Any] = {"parse_math": False, "usetex": False}
# A page shows no more pixels than this along a heat map's side.
MOST_CELLS = 256


def canvas(width: float, height: float, columns: int = 1, rows: int = 1) -> tuple[Figure, Any]:
    """A figure that pyplot knows nothing of, and its axes in a flat array. Sizes are in inches."""
    figure = Figure((width, height), layout="constrained")
    panels = figure.subplots(rows, columns, squeeze=False).ravel()
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color(RULE)
        axes.tick_params(color=RULE, labelcolor=MUTED, labelsize=8.5)
        for axis in (axes.xaxis, axes.yaxis):
            axis.label.set(color=MUTED, size=9)
    return figure, panels


def printable(text: Any) -> str:
    """`text` on one line, with the characters that no font draws and XML forbids spelt out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(str(text).split()))


def short(name: Any, most: int = 44) -> str:
    """`name`, cut in the middle if long: names tend to differ at one of their ends."""
    text = printable(name)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-((most - 1) // 2) :]}"


def inches_wide(text: str) -> float:
    """The most room that a tick's label is likely to take."""
    return sum(0.12 if ord(c) > 0x2E7F else 0.085 if c.isupper() else 0.068 for c in text)


def sensor_labels(names: Sequence[str] | None, sensors: int) -> list[str]:
    """The sensors' names, or their numbers from 1."""
    if names is not None and len(names) != sensors:
        raise InputError(f"sensor_names has {len(names)} names, but there are {sensors} sensors.")
    return [f"sensor {i + 1}" for i in range(sensors)] if names is None else list(names)


def set_title(axes: Axes, text: str) -> None:
    axes.set_title(short(text, 64), loc="left", color=INK, size=10, weight="bold", **VERBATIM)


def name_ticks(
    axis: Axis, names: Sequence[Any], most: int, positions: Iterable[float] | None = None
) -> None:
    """Label `axis` with `names`, or with every n-th so that there are at most `most`."""
    step = math.ceil(len(names) / most)
    places = list(range(len(names)) if positions is None else positions)[::step]
    labels = [short(name) for name in names[::step]]
    style = {"size": 8.5 if len(labels) <= 16 else 7.5 if len(labels) <= 50 else 6.5, **VERBATIM}
    if axis is axis.axes.xaxis and len(labels) * max(map(len, labels)) > 40:
        angle = 45 if len(labels) <= 16 else 90
        style |= {"rotation": angle, "rotation_mode": "anchor", "ha": "right", "va": "center"}
    axis.set_ticks(places, labels, **style)
    axis.set_tick_params(length=0)


def add_legend(axes: Axes, handles: Sequence[Any], names: Sequence[Any], **options: Any) -> None:
    """A legend that keeps every name; matplotlib drops those that start with an underscore."""
    blanks = ["-"] * len(handles)
    legend = axes.legend(handles, blanks, frameon=False, fontsize=8.5, labelcolor=INK, **options)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=short(name), **VERBATIM)


def add_scale(axes: Any, image: ScalarMappable, label: str = "") -> None:
    """A slim colour bar, as tall as `axes`."""
    bar = axes.figure.colorbar(image, cax=axes.inset_axes((1.02, 0, 0.025, 1)))
    bar.outline.set_visible(False)
    bar.ax.tick_params(length=0, labelcolor=MUTED, labelsize=8)
    bar.set_label(label, color=MUTED, size=9)


def heatmap(
    axes: Axes, values: np.ndarray, limit: float | None = None, square: bool = False
) -> ScalarMappable:
    """Draw (rows, columns) with white at zero, and ±`limit` in the deepest colours."""
    rows, columns = values.shape
    cells = _condense(_condense(values).T).T
    limit = limit or float(np.abs(cells).max()) or 1.0
    signed = bool((cells < 0).any())
    axes.spines[:].set(visible=True, color=RULE)
    return axes.imshow(
        cells,
        cmap="RdBu" if signed else "Blues",
        vmin=-limit if signed else 0,
        vmax=limit,
        extent=(-0.5, columns - 0.5, rows - 0.5, -0.5),
        aspect="equal" if square else "auto",
        interpolation="none",
    )


def _condense(values: np.ndarray) -> np.ndarray:
    """Merge runs of rows into their extreme value: a mean would erase a sparse graph's edges."""
    if len(values) <= MOST_CELLS:
        return values
    starts = np.arange(MOST_CELLS) * len(values) // MOST_CELLS
    high, low = np.maximum.reduceat(values, starts), np.minimum.reduceat(values, starts)
    return np.where(high >= -low, high, low)


def sample(count: int, most: int) -> np.ndarray:
    """Sorted indices of at most `most` of `count` things, the same each time."""
    return np.sort(np.random.default_rng(0).permutation(count)[:most])


def to_svg(figure: Figure) -> str:
    """`figure` as SVG, the same bytes each time. Its text is left for the viewer's fonts."""
    settings: Any = {"svg.fonttype": "none", "svg.hashsalt": "klink-fast", "svg.image_inline": True}
    out = io.StringIO()
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        figure.savefig(out, format="svg", dpi=150, metadata={"Date": None, "Creator": None})
    return out.getvalue()
