"""Parquet, Arrow's tables and DataFrames as one kind of table."""

from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from klink_fast.data.cells import TEXT, is_text, spelling, text_cells, text_columns
from klink_fast.data.files import open_seekable
from klink_fast.data.limits import check_size
from klink_fast.data.messages import listing, quoted
from klink_fast.errors import InputError

# What comes along unseen when text is pasted or files are joined.
_UNSEEN = " \u200b\u200e\u200f\u2060\ufeff"


def from_arrow(table: pa.Table) -> pd.DataFrame:
    return table.to_pandas(types_mapper={pa.string(): TEXT, pa.large_string(): TEXT}.get)


def load_parquet(path: Path) -> pd.DataFrame:
    with open_seekable(path) as stream:
        file = parquet.ParquetFile(stream)
        check_size(4 * file.metadata.num_rows * file.metadata.num_columns, path.stat().st_size)
        batches, size, schema = [], 0, file.schema_arrow
        fixed = all(map(pa.types.is_primitive, schema.types))
        # Text is stored once however often it occurs, so its size shows only as it is read.
        for batch in file.iter_batches(2**20 if fixed else 2**12):
            batches.append(batch)
            size += batch.nbytes
            check_size(size, path.stat().st_size)
        return from_pandas(from_arrow(pa.Table.from_batches(batches, schema)))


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


def _cleaned(column: pd.Series) -> pd.api.extensions.ExtensionArray:
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object)
    column = column.infer_objects() if column.dtype == object else column
    if not is_text(column):
        return column.array
    cells = text_cells(column)
    # As signed bytes, all but ASCII is negative, so every space is at most a plain one.
    lowest = min((part.min(initial=127) for part in spelling(cells)), default=127)
    if lowest < 0:
        cells = pc.utf8_trim(cells, _UNSEEN)
    if lowest <= ord(" "):
        cells = pc.utf8_trim_whitespace(cells)
    if pc.min(pc.binary_length(cells)).as_py() == 0:
        cells = pc.if_else(pc.equal(cells, ""), None, cells)
    return pd.arrays.ArrowStringArray(cells)


def tidy(frame: pd.DataFrame) -> pd.DataFrame:
    """Trim names and text, make empty cells NA, and drop empty rows and nameless empty columns."""
    names = [str(name).strip(_UNSEEN).strip() for name in frame.columns]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"More than one column is named {listing(repeated)}.")
    frame = frame.set_axis(range(len(names)), axis=1)
    # Columns of numbers stay in their blocks: one at a time, a thousand are slow.
    if texts := {column.name: _cleaned(column) for column in text_columns(frame)}:
        parts = [frame.drop(columns=list(texts)), pd.DataFrame(texts, frame.index, copy=False)]
        frame = pd.concat(parts, axis=1)
    kept = [column for column, name in enumerate(names) if name or frame[column].notna().any()]
    frame = frame[kept].set_axis([names[column] or f"Unnamed: {column}" for column in kept], axis=1)
    if all(column.hasnans for _, column in frame.items()):
        frame = frame.dropna(how="all")
    if frame.empty:
        raise InputError("The table has no rows.")
    return frame
