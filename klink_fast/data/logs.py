"""Where a table's log is cut into windows, and which label each window takes."""

import warnings

import numpy as np
import pandas as pd

from klink_fast.data.messages import listing
from klink_fast.data.rows import RARE, Rows
from klink_fast.data.windows import Windows, window_starts
from klink_fast.errors import InputError

DEFAULT_WINDOW = 64
_SHORTEST_DEFAULT_WINDOW = 8


def default_window(lengths: np.ndarray, spells: np.ndarray | None) -> int:
    """Short enough for each recording to give a window, and most to lie in one class's spell."""
    usual = DEFAULT_WINDOW if spells is None else int(np.median(spells))
    # A stray row, say under a misspelt machine, gives no window however short they are.
    shortest = lengths.min(where=lengths >= _SHORTEST_DEFAULT_WINDOW, initial=DEFAULT_WINDOW)
    window = max(min(usual, shortest), _SHORTEST_DEFAULT_WINDOW)
    return int(min(window, lengths.max()))


def cut(series: np.ndarray, rows: Rows, window: int, step: int) -> Windows:
    """Windows over `series`, (sensors, rows). None spans two recordings or a pause."""
    begins = (np.diff(rows.recording, prepend=-1) != 0) | _pauses(rows, window)
    lengths = np.diff(np.flatnonzero(begins), append=len(begins))
    windows = Windows(series, window_starts(lengths, window, step), window)
    if (short := lengths[lengths < window]).size:
        _note(
            f"{len(short)} of the {len(lengths)} stretches of unbroken recording are shorter than "
            f"the window of {window}, so their {short.sum()} steps give no case."
        )
    return windows


def _pauses(rows: Rows, window: int) -> np.ndarray:
    """Whether each row follows a gap in time that is longer than a window usually lasts.

    By that measure, rows that come in bursts or skip each night are still one log.
    """
    if rows.times is None:
        return np.zeros(len(rows.recording), bool)
    times = pd.Series(rows.times).groupby(rows.recording)
    gaps = times.diff()
    if not gaps.max() > RARE * gaps[gaps > 0].min():
        return np.zeros(len(gaps), bool)
    usual = pd.DataFrame({"gap": RARE * gaps.where(gaps > 0), "window": times.diff(window - 1)})
    longest = usual.groupby(rows.recording).median().max(axis=1)
    return gaps.to_numpy() > longest.loc[rows.recording].to_numpy()


def period(rows: Rows, earlier: float | None) -> float | None:
    """The usual time between steps. Nothing is resampled, so a change is pointed out."""
    if rows.times is None:
        return None
    gaps = pd.Series(rows.times).groupby(rows.recording).diff()
    if not (gaps > 0).any():
        return None
    # A coarse clock gives one time to several steps.
    usual = float(gaps[gaps > 0].median() * (gaps > 0).sum() / gaps.count())
    if earlier and not 2 / 3 < usual / earlier < 3 / 2:
        _note(
            f"The steps are {usual:.3g} apart in time, but were {earlier:.3g} apart in training. "
            "A model holds only for the rate that it learned, so resample this log."
        )
    return usual


def with_labels(
    windows: Windows, labels: pd.Series, continuous: bool | None
) -> tuple[Windows, pd.Series]:
    """The windows that have a label, and their labels."""
    # The class in the middle fills most of a window in which the class changes once.
    y = labels.iloc[windows.starts + (windows.length - 1 if continuous else windows.length // 2)]
    if y.isna().all():
        raise InputError("No window falls on a label. Give a smaller window=... or step=....")
    if y.isna().any():
        _note(f"{y.isna().sum()} of the {len(y)} windows have no label, and are left out.")
    if not continuous and (lost := sorted({*labels.dropna().unique()} - {*y.dropna().unique()})):
        _note(f"No window's middle has the label {listing(lost)}. A smaller step=... may find it.")
    return windows[y.notna().to_numpy()], y.dropna()


def _note(text: str) -> None:
    warnings.warn(text, stacklevel=6)
