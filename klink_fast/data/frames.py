"""Delimited text, Parquet and DataFrames as one kind of table."""

import csv
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv
from pyarrow import parquet

from klink_fast.data.cells import TEXT, is_text, spelling, text_cells
from klink_fast.data.files import open_seekable, open_text, text_blocks
from klink_fast.data.limits import check_size
from klink_fast.data.messages import listing, quoted
from klink_fast.data.series import NUMBER
from klink_fast.errors import InputError

# The comma comes after the others, since it may be a decimal mark between them.
_DELIMITERS = "\t;|, "
_SAMPLE_LINES = 100
_BLOCK_BYTES = 2**24
# A block should stay in the cache, but each of its columns has a fixed cost.
_COLUMN_BYTES = 2**13


def load_delimited(path: Path, delimiter: str | None, encoding: str | None) -> pd.DataFrame:
    """Every cell as text, indexed by line. Titles above the header and empty rows are skipped."""
    with open_text(path, encoding) as text:
        lines = list(islice(text, _SAMPLE_LINES))
        delimiter = delimiter or _delimiter(lines)
        names, skipped = _header(lines, delimiter)
        body, empty = pa.BufferOutputStream(), True
        for block in chain(["".join(lines[skipped:])], text_blocks(text)):
            if delimiter == " ":
                block = re.sub(r"(?m)^ | $", "", re.sub(" +", " ", block))
            empty = empty and not block.strip()
            body.write(block.encode())
    if empty:
        raise InputError("There are no rows under the header.")
    return _parse(body.getvalue(), delimiter, names, skipped)


def _rows(lines: list[str], delimiter: str) -> list[tuple[int, list[str]]]:
    """The rows that are not empty, each with the number of its last line."""
    if delimiter == " ":
        lines = [line.strip() + "\n" for line in lines]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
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


def _header(lines: list[str], delimiter: str) -> tuple[list[str], int]:
    """The first row that fills the columns in use, and how many lines lead up to the data."""
    rows = _rows(lines, delimiter)
    if not rows:
        raise InputError("The file is empty.")
    later = rows[len(rows) // 2 :]
    filled = Counter(column for _, row in later for column, cell in enumerate(row) if cell)
    used = {column for column, count in filled.items() if 2 * count > len(later)}
    for line, names in rows:
        # A saved index has no name.
        if all(column < len(names) and names[column] for column in used - {0}):
            numbers = [name for name in names if NUMBER.fullmatch(name)]
            # Sensors may be named by numbers, but not by fractions, nor may every column be.
            if len(numbers) == len(names) or not all(name.isdecimal() for name in numbers):
                break
            return names, line
    raise InputError(
        "No row names every column. Add a header row, or give "
        'format="ucr" if each row is a label and then one series.'
    )


def _parse(body: pa.Buffer, delimiter: str, names: list[str], skipped: int) -> pd.DataFrame:
    blank, uneven = [], []

    def on_uneven_row(row: arrow_csv.InvalidRow) -> str:
        if row.text.strip(delimiter + " \t"):
            uneven.append(row)
            return "error"
        blank.append(row.number - 1)
        return "skip"

    try:
        table = _cells(body, delimiter, len(names), on_uneven_row)
    except pa.ArrowInvalid:
        if not uneven:
            raise
        raise InputError(
            f"Line {uneven[0].number + skipped} has {uneven[0].actual_columns} cells between "
            f"{delimiter!r} marks, but the header has {len(names)}: {quoted(uneven[0].text)}."
        ) from None
    frame = _to_frame(table)
    frame.columns = names
    frame.index = pd.Index(np.delete(np.arange(len(frame) + len(blank)), blank) + skipped + 1)
    frame.index.name = "Line"
    return tidy(frame)


def _cells(
    body: pa.Buffer, delimiter: str, columns: int, on_uneven_row: Callable[[Any], str]
) -> pa.Table:
    keys = [str(column) for column in range(columns)]
    reading = arrow_csv.ReadOptions(column_names=keys)
    parsing = arrow_csv.ParseOptions(
        delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False
    )
    types = dict.fromkeys(keys, pa.large_string())
    as_text = arrow_csv.ConvertOptions(column_types=types, check_utf8=False)
    reading.block_size = min(max(_COLUMN_BYTES * columns, 2**20), _BLOCK_BYTES)
    with suppress(pa.ArrowInvalid):
        return arrow_csv.read_csv(body, reading, parsing, as_text)
    # Only a single thread can tell which row is uneven.
    reading.use_threads, reading.block_size = False, _BLOCK_BYTES
    parsing.invalid_row_handler = on_uneven_row
    return arrow_csv.read_csv(body, reading, parsing, as_text)


def _to_frame(table: pa.Table) -> pd.DataFrame:
    return table.to_pandas(types_mapper={pa.string(): TEXT, pa.large_string(): TEXT}.get)


def load_parquet(path: Path) -> pd.DataFrame:
    with open_seekable(path) as stream:
        file = parquet.ParquetFile(stream)
        check_size(4 * file.metadata.num_rows * file.metadata.num_columns, path.stat().st_size)
        batches, size = [], 0
        fixed = all(map(pa.types.is_primitive, file.schema_arrow.types))
        # Text is stored once however often it occurs, so its size shows only as it is read.
        for batch in file.iter_batches(2**16 if fixed else 2**12):
            batches.append(batch)
            size += batch.nbytes
            check_size(size, path.stat().st_size)
        return from_pandas(_to_frame(pa.Table.from_batches(batches, file.schema_arrow)))


def from_pandas(frame: pd.DataFrame) -> pd.DataFrame:
    """Make columns of an index that means something: a time, or a case and a time."""
    index = frame.index
    if index.nlevels == 2 or isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex):
        defaults = ["case", "time"][-index.nlevels :]
        index = index.set_names([n or d for n, d in zip(index.names, defaults, strict=True)])
    kept = [name for name in index.names if name is not None and name not in frame.columns]
    frame = frame.set_axis(index).reset_index(kept)
    for position in np.flatnonzero([dtype.kind == "O" for dtype in frame.dtypes]):
        if len(frame) and not pd.api.types.is_scalar(frame.iloc[0, position]):
            raise InputError(
                f"The cells of {quoted(frame.columns[position])} hold whole series. Give one "
                "reading a cell, or pass an array of (cases, sensors, time)."
            )
    return tidy(frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name="Row")))


def _trimmed(column: pd.Series) -> pd.arrays.ArrowStringArray:
    cells = text_cells(column)
    # As signed bytes, every space in any script is at most a plain one.
    if any(part.min(initial=127) <= ord(" ") for part in spelling(cells)):
        cells = pc.utf8_trim_whitespace(cells)
    if pc.min(pc.binary_length(cells)).as_py() == 0:
        cells = pc.if_else(pc.equal(cells, ""), None, cells)
    return pd.arrays.ArrowStringArray(cells)


def tidy(frame: pd.DataFrame) -> pd.DataFrame:
    """Trim names and text, make empty cells NA, and drop empty rows and nameless empty columns."""
    columns = {}
    names = [str(name).strip() for name in frame.columns]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"More than one column is named {listing(repeated)}.")
    for position, (name, (_, column)) in enumerate(zip(names, frame.items(), strict=True)):
        if isinstance(column.dtype, pd.CategoricalDtype):
            column = column.astype(object)
        column = column.infer_objects() if column.dtype == object else column
        values = _trimmed(column) if is_text(column) else column.array
        if name or not values.isna().all():
            columns[name or f"Unnamed: {position}"] = values
    frame = pd.DataFrame(columns, frame.index, copy=False)
    if all(values.isna().any() for values in columns.values()):
        frame = frame.dropna(how="all")
    if frame.empty:
        raise InputError("The table has no rows.")
    return frame
