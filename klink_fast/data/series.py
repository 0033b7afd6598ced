"""Cases from lines of comma-separated numbers: the part that .ts, ARFF and UCR files share."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from klink_fast.data.files import BATCH_CHARACTERS, content_batches
from klink_fast.data.limits import check_size
from klink_fast.data.messages import quoted
from klink_fast.data.threads import in_threads
from klink_fast.errors import InputError

MISSING = ["", "?", "NaN", "nan", "NAN", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None"]
NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_BATCHES_AHEAD = 8
#: The numbers and the texts of some lines.
type Lines = tuple[np.ndarray, pa.Array]


def without_missing(cells: pa.Array) -> pa.Array:
    """The cells, with null for each word that means a missing value."""
    return pc.if_else(pc.is_in(cells, pa.array(MISSING)), None, cells)


def floats(cells: pa.Array, dtype: type = np.float64) -> np.ndarray:
    """The cells' numbers, NaN where one is missing. Any other text raises `pa.ArrowInvalid`."""
    kind = pa.from_numpy_dtype(dtype)
    try:
        values = cells.cast(kind)
    except pa.ArrowInvalid:
        values = without_missing(pc.ascii_trim_whitespace(cells)).cast(kind)
    return values.to_numpy(zero_copy_only=False)


def _finite(cells: pa.Array) -> np.ndarray:
    values = floats(cells, np.float32)
    if np.isinf(values).any():
        raise pa.ArrowInvalid("infinite value")
    return values


def _first_unreadable(cells: pa.Array) -> int:
    """Bisect, so that a fault is found in twice the time of parsing."""
    low, high = 0, len(cells)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            _finite(cells[low:middle])
            low = middle
        except pa.ArrowInvalid:
            high = middle
    return low


def parse_rows(rows: pa.ListArray, lines: Sequence[int] | np.ndarray) -> np.ndarray:
    """The cells of all rows, end to end, as float32. `lines` tells where each row stands."""
    cells = rows.flatten()
    try:
        return _finite(cells)
    except pa.ArrowInvalid:
        cell = _first_unreadable(cells)
        row = int(np.cumsum(rows.value_lengths()).searchsorted(cell, "right"))
        raise InputError(
            f"Line {lines[row]} has {quoted(cells[cell].as_py())} where a finite number should "
            "be. Write a missing value as ?."
        ) from None


def line_batches(path: Path) -> Iterator[Lines]:
    """`content_batches` as arrays, with ASCII spaces only."""
    for numbers, lines in content_batches(path, None):
        if not all(map(str.isascii, lines)):
            lines = [" ".join(line.split()) for line in lines]
        yield numbers, pa.array(lines, pa.large_string())


def _parse_cases(batch: list[tuple[int, str]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """All values end to end, each case's number of sensors, and each series' length."""
    lines, texts = zip(*batch, strict=True)
    cases = pc.split_pattern(pa.array(texts, pa.large_string()), ":")
    series, counts = pc.split_pattern(cases.flatten(), ","), cases.value_lengths().to_numpy()
    return parse_rows(series, np.repeat(lines, counts)), counts, series.value_lengths().to_numpy()


class SeriesParser:
    """Takes one case at a time, and parses in batches into one buffer that grows in place."""

    def __init__(self) -> None:
        self._values = bytearray()
        self._lines: list[int] = []
        self._counts: list[int] = []
        self._lengths: list[np.ndarray] = []
        self._batches: list[list[tuple[int, str]]] = [[]]
        self._batch_size = 0

    def add(self, line: int, case: str) -> None:
        """`case` has colons between sensors and commas between steps; `line` is for messages."""
        if self._batch_size > BATCH_CHARACTERS:
            if len(self._batches) == _BATCHES_AHEAD:
                self._flush()
            self._batches.append([])
            self._batch_size = 0
        self._lines.append(line)
        self._batches[-1].append((line, case))
        self._batch_size += len(case)

    def _flush(self) -> None:
        for values, counts, lengths in in_threads(_parse_cases, self._batches):
            self._values += values.data.cast("B")
            self._counts += counts.tolist()
            self._lengths.append(lengths)
        self._batches = []

    def finish(self, declared_sensors: int | None = None) -> np.ndarray | list[np.ndarray]:
        """(cases, sensors, time), or a list of (sensors, time) if the cases' lengths differ.

        A sensor that ends before the others of its case is filled with NaN.
        """
        if not self._lines:
            raise InputError("The file holds no cases.")
        self._flush()
        counts = self._counts
        # A header can be wrong too, so it has one vote, which settles a tie.
        ((sensors, _),) = Counter(
            [declared_sensors, *counts] if declared_sensors else counts
        ).most_common(1)
        for line, count in zip(self._lines, counts, strict=True):
            if count != sensors:
                raise InputError(f"Line {line} has {count} sensors, but should have {sensors}.")

        values = np.frombuffer(self._values, np.float32)
        lengths = np.concatenate(self._lengths, dtype=np.int64).reshape(-1, sensors)
        if lengths.min() == lengths.max():
            return values.reshape(len(lengths), sensors, -1)
        check_size(4 * sensors * int(lengths.max(1).sum()), values.nbytes, "With its gaps filled")
        cases = np.split(values, np.cumsum(lengths.sum(1))[:-1])
        return stack_if_equal([_fill(*case) for case in zip(cases, lengths, strict=True)])


def _fill(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    if lengths.min() == lengths.max():
        return values.reshape(len(lengths), -1)
    case = np.full((len(lengths), lengths.max()), np.nan, np.float32)
    case[np.arange(lengths.max()) < lengths[:, None]] = values
    return case


def read_matrix(path: Path) -> np.ndarray:
    """Float32 (rows, columns), from numbers with spaces between them."""
    batches = line_batches(path)
    if (opening := next(batches, None)) is None:
        raise InputError("The file holds no cases.")
    width = len(_words(opening[1][:1])[0])

    def parse(batch: Lines) -> np.ndarray:
        lines, texts = batch
        rows = _words(texts)
        if (uneven := np.flatnonzero(rows.value_lengths().to_numpy() != width)).size:
            raise InputError(
                f"Line {lines[uneven[0]]} should be {width} numbers with spaces between them, "
                f"like the first, but is {quoted(texts[uneven[0]].as_py())}."
            )
        return parse_rows(rows, lines)

    return np.concatenate([*in_threads(parse, chain([opening], batches))]).reshape(-1, width)


def _words(texts: pa.Array) -> pa.ListArray:
    return pc.ascii_split_whitespace(pc.ascii_trim_whitespace(texts))


def stack_if_equal(cases: list[np.ndarray]) -> np.ndarray | list[np.ndarray]:
    return np.stack(cases) if len({case.shape for case in cases}) == 1 else cases


def without_padding(cases: np.ndarray | list[np.ndarray]) -> np.ndarray | list[np.ndarray]:
    """Drop each case's last steps where all is missing: fixed-width formats pad short cases so."""
    if not any(np.isnan(case[:, -1]).all() for case in cases):
        return cases
    # argmax gives 0 for a case that is missing throughout, which therefore keeps its length.
    padding = [np.argmax(~np.isnan(case[:, ::-1]).all(0)) for case in cases]
    return stack_if_equal([x[:, : x.shape[1] - n] for x, n in zip(cases, padding, strict=True)])
