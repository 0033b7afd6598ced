"""Delimited text as a table."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from klink_fast.data.cells import (
    TEXT,
    comma_numbers,
    holds,
    shows_decimal_commas,
    text_cells,
    text_columns,
)
from klink_fast.data.files import open_text, text_blocks
from klink_fast.data.frames import from_arrow, tidy
from klink_fast.data.messages import quoted
from klink_fast.data.series import MISSING, NUMBER
from klink_fast.errors import InputError

# The comma comes after the others, since it may be a decimal mark between them.
_DELIMITERS = "\t;|, "
_SAMPLE_LINES = 100
_DECIMAL_ROWS = 20
_BLOCK_BYTES = 2**24
# A block should stay in the cache, but each of its columns has a fixed cost.
_COLUMN_BYTES = 2**13
#: The number of a row's last line, and its cells.
type Row = tuple[int, list[str]]


def load_delimited(
    path: Path,
    delimiter: str | None,
    encoding: str | None,
    decimal: str | None,
    spelt: Callable[[list[str]], set[str]],
) -> tuple[pd.DataFrame, str | None]:
    """The cells, indexed by line, and their decimal mark if it is known by then.

    Titles above the header and empty rows are skipped. `spelt` picks from the columns' names those
    that must stay text. Any other may come as float64, where its text would give the same numbers.
    """
    with open_text(path, encoding) as text:
        lines = list(islice(text, _SAMPLE_LINES))
        delimiter = delimiter or _delimiter(lines)
        rows = _rows(lines, delimiter)
        names, skipped = _header(rows)
        stream, end, quotes = pa.BufferOutputStream(), 0, False
        for block in chain(["".join(lines[skipped:])], text_blocks(text)):
            block = _single_spaced(block) if delimiter == " " else block
            quotes = quotes or '"' in block
            if quotes and ' "' in block:
                # Arrow takes a mark that follows a space as part of the cell.
                block = re.sub(rf'({re.escape(delimiter)}) +"', r'\1"', block)
            stream.write(block.encode())
            if block and not block.isspace():
                end = stream.tell() - (len(block) - len(block.rstrip("\n")))
    if not end:
        raise InputError("There are no rows under the header.")
    body = _Body(stream.getvalue()[:end], delimiter, quotes, names, skipped)
    sample = [row for line, row in rows if line > skipped and len(row) == len(names)]
    kept = spelt(names)
    numeric = {
        column
        for column, cell in enumerate(sample[-1] if sample else [])
        if names[column] not in kept and NUMBER.fullmatch(cell)
    }
    cells = [row[column] for row in sample[-_DECIMAL_ROWS:] for column in numeric]
    commas = [cell for cell in cells if "," in cell]
    if (
        not decimal
        and commas
        and shows_decimal_commas(comma_numbers(pd.Series(commas, dtype=TEXT)))
    ):
        decimal = ","
    frame = body.with_numbers(numeric, decimal) if numeric else None
    return body.as_text() if frame is None else frame, decimal


def _single_spaced(lines: str) -> str:
    """Ten times as fast as a regular expression."""
    while "  " in lines:
        lines = lines.replace("  ", " ")
    return lines.replace("\n ", "\n").replace(" \n", "\n").strip(" ")


def _rows(lines: list[str], delimiter: str) -> list[Row]:
    """The rows that are not empty."""
    if delimiter == " ":
        lines = [line.strip() + "\n" for line in lines]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, list(map(str.strip, row))) for row in reader)
    return [(line, row) for line, row in rows if any(row)]


def _delimiter(lines: list[str]) -> str:
    unquoted = re.sub(r'"[^"]*"', "x", "".join(lines)).split("\n")
    # The later lines are the likeliest to be rows and not titles.
    rows = [line for line in unquoted if line.strip()]
    rows = rows[len(rows) // 2 :]
    for delimiter in _DELIMITERS:
        if sum(delimiter in row.strip(" ") for row in rows) > 0.8 * len(rows):
            return delimiter
    return ","


def _header(rows: list[Row]) -> tuple[list[str], int]:
    """The first row that fills the columns in use, and how many lines lead up to the data."""
    if not rows:
        raise InputError("The file is empty.")
    later = rows[len(rows) // 2 :]
    columns = enumerate(zip_longest(*(row for _, row in later), fillvalue=""))
    used = {column for column, cells in columns if 2 * cells.count("") < len(later)}
    ((width, _),) = Counter(len(row) for _, row in later).most_common(1)
    for line, names in rows:
        # NumPy starts a header with a comment mark, and loggers end lines with a delimiter.
        names = names[1:] if names[0] == "#" and len(names) > width else names
        names = names if any(names[width:]) else (names + [""] * width)[:width]
        # A saved index has no name.
        if all(column < len(names) and names[column] for column in used - {0}):
            numbers = [name for name in names if NUMBER.fullmatch(name)]
            # Sensors may be named by numbers, but not by fractions, nor may every column be.
            every = len(numbers) == len(names) - names[1:].count("")
            if every or not all(name.isdecimal() for name in numbers):
                break
            return names, line
    raise InputError(
        "No row names every column. Add a header row, or give "
        'format="ucr" if each row is a label and then one series.'
    )


@dataclass
class _Body:
    """The UTF-8 under the header, which stands after `skipped` lines."""

    text: pa.Buffer
    delimiter: str
    has_quotes: bool
    names: list[str]
    skipped: int

    def with_numbers(self, numeric: set[int], decimal: str | None) -> pd.DataFrame | None:
        """With these columns as floats, in half the time. None if only the text can tell."""
        with suppress(pa.ArrowInvalid, InputError):
            table = self._cells(numeric, decimal or ".")
            frame = self._frame(table, [])
            # Beside a decimal comma, 1.500 is 1500; and a row of gaps counts, unlike an empty one.
            doubt = not decimal and any(holds(text_cells(c), ",") for c in text_columns(frame))
            if not doubt and len(frame) == len(table):
                return frame
        return None

    def as_text(self) -> pd.DataFrame:
        with suppress(pa.ArrowInvalid):
            return self._frame(self._cells(), [])
        blank, uneven = [], []

        def on_uneven_row(row: arrow_csv.InvalidRow) -> str:
            if row.text.strip(self.delimiter + " \t"):
                uneven.append(row)
                return "error"
            blank.append(row.number - 1)
            return "skip"

        try:
            return self._frame(self._cells(on_uneven_row=on_uneven_row), blank)
        except pa.ArrowInvalid as error:
            if not uneven:
                if self.has_quotes and "straddling" in str(error):
                    raise _open_quote(None) from None
                raise
            if self._holds_rows(uneven[0].text):
                raise _open_quote(uneven[0].number + self.skipped) from None
            raise InputError(
                f"Line {uneven[0].number + self.skipped} has {uneven[0].actual_columns} cells "
                f"between {self.delimiter!r} marks, but the header has {len(self.names)}: "
                f"{quoted(uneven[0].text)}."
            ) from None

    def _cells(
        self,
        numeric: Container[int] = (),
        decimal: str = ".",
        on_uneven_row: Callable | None = None,
    ) -> pa.Table:
        types = {
            str(column): pa.float64() if column in numeric else pa.large_string()
            for column in range(len(self.names))
        }
        reading = arrow_csv.ReadOptions(column_names=list(types), block_size=_BLOCK_BYTES)
        if on_uneven_row:
            reading.use_threads = False  # Only a single thread can tell which row it is.
        else:
            reading.block_size = min(max(_COLUMN_BYTES * len(types), 2**20), _BLOCK_BYTES)
        parsing = arrow_csv.ParseOptions(
            delimiter=self.delimiter,
            newlines_in_values=self.has_quotes,
            ignore_empty_lines=False,
            invalid_row_handler=on_uneven_row,
        )
        converting = arrow_csv.ConvertOptions(
            column_types=types, null_values=MISSING, decimal_point=decimal, check_utf8=False
        )
        return arrow_csv.read_csv(self.text, reading, parsing, converting)

    def _frame(self, table: pa.Table, blank: list[int]) -> pd.DataFrame:
        frame = from_arrow(table)
        frame.columns = self.names
        lines = np.delete(np.arange(len(frame) + len(blank)), blank) + self.skipped + 1
        frame.index = pd.Index(self._past_breaks(table, lines), name="Line")
        return tidy(frame)

    def _past_breaks(self, table: pa.Table, lines: np.ndarray) -> np.ndarray:
        """The rows' lines, where cells in quotes take several. No such cell may hold rows."""
        breaks, swallowed = np.zeros(len(table), int), []
        for cells in table.columns if self.has_quotes else []:
            if cells.type != pa.float64() and holds(cells, "\n"):
                breaks += (counts := pc.count_substring(cells, "\n").to_numpy())
                rows = np.flatnonzero(counts).tolist()
                swallowed += [row for row in rows if self._holds_rows(cells[row].as_py())]
        lines = lines + np.cumsum(breaks) - breaks
        if swallowed:
            raise _open_quote(lines[min(swallowed)])
        return lines

    def _holds_rows(self, cell: str) -> bool:
        """Whether it has numbers, and a row's delimiters for each later line, or for two."""
        later = sum(map(bool, map(str.strip, cell.split("\n")[1:])))
        parts = cell.replace("\n", self.delimiter).split(self.delimiter)
        enough = later and cell.count(self.delimiter) >= min(later, 2) * (len(self.names) - 1)
        return bool(enough) and any(NUMBER.fullmatch(part.strip()) for part in parts)


def _open_quote(line: int | None) -> InputError:
    return InputError(
        f"{f'Line {line}' if line else 'A line'} opens a quotation mark and does not close it, so "
        "the rows below would be lost in that cell. Close the mark, or delete it."
    )
