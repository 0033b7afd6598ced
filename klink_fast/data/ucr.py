"""The UCR archive's text files: each line is a label and then one series."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from klink_fast.data.dataset import Dataset
from klink_fast.data.files import COMMENTS, content_lines
from klink_fast.data.labels import is_continuous
from klink_fast.data.messages import quoted
from klink_fast.data.series import MISSING, NUMBER, SeriesParser, without_padding
from klink_fast.errors import InputError


def _delimiter(line: str) -> str | None:
    return next((mark for mark in "\t;," if mark in line), None)


def _cells(line: str) -> list[str]:
    return [cell.strip().strip('"') for cell in line.split(_delimiter(line))]


def _label_and_series(line: str) -> tuple[str, str | None]:
    """The first cell, and the others between commas; None if there are none, or no plain ones."""
    delimiter = _delimiter(line)
    label, *rest = line.split(delimiter, 1)
    series = "".join(rest).replace('"', "")
    plain = rest and ":" not in series and (delimiter == "," or "," not in series)
    series = series.replace(delimiter, ",") if delimiter else ",".join(series.split())
    return label.strip().strip('"'), series if plain else None


def starts_with_a_case(path: Path, encoding: str | None) -> bool:
    """Whether the first line is a class and readings, and so neither a header nor a log's row."""
    _, line = next(content_lines(path, encoding), (0, "?"))
    label, *cells = _cells(line)
    readings = [cell for cell in cells if cell in MISSING or NUMBER.fullmatch(cell)]
    if 2 * len(readings) <= len(cells):
        return False
    if NUMBER.fullmatch(label):
        return not is_continuous(np.array([label], object))
    # After a word, whole numbers may be the names of sensors.
    return _is_header([label, *cells]) or any("." in cell for cell in readings)


def _is_header(cells: list[str]) -> bool:
    counting = [str(step) for step in range(len(cells))]
    if cells[1:] in (counting[1:], counting[:-1]):
        return cells[0].lower() in ("label", "class", "target", "y")
    return not any(NUMBER.fullmatch(cell) for cell in cells[1:])


def _without_comments(path: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    """A label comes first here, so one such as #2 or #N/A would pass for a comment."""
    for number, line in content_lines(path, encoding, comments=""):
        if line.lstrip()[0] not in COMMENTS:
            yield number, line
            continue
        label, *cells = _cells(line)
        readings = all(cell in MISSING or NUMBER.fullmatch(cell) for cell in cells)
        if cells[1:] and readings and not _is_header(["label", *cells]):
            raise InputError(
                f"Line {number} has readings after {quoted(label)}, which may be a label or open "
                "a comment. Put a label in quotation marks, or delete the line."
            )


def read_ucr(path: Path, *, encoding: str | None = None) -> Dataset:
    parser, labels = SeriesParser(), []
    for position, (number, line) in enumerate(_without_comments(path, encoding)):
        if not line.strip('\t;, "') or (position == 0 and _is_header(_cells(line))):
            continue
        label, series = _label_and_series(line)
        if series is None:
            raise InputError(
                f"Line {number} should be a label and then numbers with decimal points."
            )
        labels.append(label)
        parser.add(number, series)
    X, y = without_padding(parser.finish()), np.array(labels, object)
    return Dataset(X, y, continuous=is_continuous(y))
