"""Cases from lines of comma-separated numbers: the part that .ts, ARFF and UCR files share."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from klink_fast.data.files import content_lines
from klink_fast.data.limits import check_size
from klink_fast.data.messages import quoted
from klink_fast.errors import InputError

MISSING = ["", "?", "NaN", "nan", "NAN", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None"]
NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_BATCH_CHARACTERS = 2**20
_ONE_A_LINE = bytes.maketrans(b",:", b"\n\n")
_PADDING = re.compile(rb"(?m)^[ \t]+|(?<![ \t])[ \t]+$")


def _parse(text: str) -> np.ndarray:
    """The numbers between commas and colons. Arrow reads them fastest as one tall column."""
    column = (text + ",").encode().translate(_ONE_A_LINE)
    if b" " in column or b"\t" in column:
        column = _PADDING.sub(b"", column)
    table = csv.read_csv(
        pa.py_buffer(column),
        csv.ReadOptions(column_names=["x"], use_threads=False),
        csv.ParseOptions(quote_char=False, ignore_empty_lines=False),
        csv.ConvertOptions(column_types={"x": pa.float32()}, null_values=MISSING),
    )
    values = table["x"].to_numpy()
    if np.isinf(values).any():
        raise pa.ArrowInvalid("infinite value")
    return values


def _first_unreadable(texts: list[str]) -> int:
    """Bisect, so that a fault in a long line is found in twice the time of parsing it."""
    low, high = 0, len(texts)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            _parse(",".join(texts[low:middle]))
            low = middle
        except pa.ArrowInvalid:
            high = middle
    return low


class SeriesParser:
    """Takes one case at a time, and parses in batches into one buffer that grows in place."""

    def __init__(self) -> None:
        self._values = bytearray()
        self._lines: list[int] = []
        self._lengths: list[list[int]] = []
        self._batch: list[str] = []
        self._batch_size = 0

    def add(self, line: int, case: str) -> None:
        """`case` has colons between sensors and commas between steps; `line` is for messages."""
        self._lines.append(line)
        self._lengths.append([sensor.count(",") + 1 for sensor in case.split(":")])
        self._batch.append(case)
        self._batch_size += len(case)
        if self._batch_size > _BATCH_CHARACTERS:
            self._flush()

    def _flush(self) -> None:
        try:
            self._values += _parse(",".join(self._batch)).data.cast("B")
        except pa.ArrowInvalid:
            case = _first_unreadable(self._batch)
            words = re.split("[,:]", self._batch[case])
            raise InputError(
                f"Line {self._lines[case - len(self._batch)]} has "
                f"{quoted(words[_first_unreadable(words)])} where a finite number should be. "
                "Write a missing value as ?."
            ) from None
        self._batch, self._batch_size = [], 0

    def finish(self, declared_sensors: int | None = None) -> np.ndarray | list[np.ndarray]:
        """(cases, sensors, time), or a list of (sensors, time) if the cases' lengths differ.

        A sensor that ends before the others of its case is filled with NaN.
        """
        if not self._lines:
            raise InputError("The file holds no cases.")
        if self._batch:
            self._flush()
        counts = [len(lengths) for lengths in self._lengths]
        # A header can be wrong too, so it has one vote, which settles a tie.
        ((sensors, _),) = Counter(
            [declared_sensors, *counts] if declared_sensors else counts
        ).most_common(1)
        for line, count in zip(self._lines, counts, strict=True):
            if count != sensors:
                raise InputError(f"Line {line} has {count} sensors, but should have {sensors}.")

        values = np.frombuffer(self._values, np.float32)
        lengths = np.array(self._lengths)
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
    parser, width = SeriesParser(), 0
    for number, line in content_lines(path, None):
        cells = line.split()
        width = width or len(cells)
        if len(cells) != width or "," in line or ":" in line:
            raise InputError(
                f"Line {number} should be {width} numbers with spaces between them, like the "
                f"first, but is {quoted(line)}."
            )
        parser.add(number, ",".join(cells))
    return np.asarray(parser.finish())[:, 0]


def stack_if_equal(cases: list[np.ndarray]) -> np.ndarray | list[np.ndarray]:
    return np.stack(cases) if len({case.shape for case in cases}) == 1 else cases


def without_padding(cases: np.ndarray | list[np.ndarray]) -> np.ndarray | list[np.ndarray]:
    """Drop each case's last steps where all is missing: fixed-width formats pad short cases so."""
    if not any(np.isnan(case[:, -1]).all() for case in cases):
        return cases
    # argmax gives 0 for a case that is missing throughout, which therefore keeps its length.
    padding = [np.argmax(~np.isnan(case[:, ::-1]).all(0)) for case in cases]
    return stack_if_equal([x[:, : x.shape[1] - n] for x, n in zip(cases, padding, strict=True)])
