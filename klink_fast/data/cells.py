"""A table's columns as numbers, however a spreadsheet spelt them."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from klink_fast.data.messages import quoted
from klink_fast.data.series import floats, without_missing
from klink_fast.errors import InputError

TEXT = pd.StringDtype("pyarrow")
SWITCHES = {"true|on": "1", "false|off": "0"}
_NUMERIC = "biufmM"
_NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
_WITH_COMMA = r"^[-+]?[\d. ]*,\d+([eE][-+]?\d+)?$"
_COMMA_EITHER_WAY = r"^[-+]?[1-9]\d{0,2},\d{3}$"
_WITH_POINT = r"^[-+]?[\d, ]*\.\d+([eE][-+]?\d+)?$"
_POINT_EITHER_WAY = r"^[-+]?[1-9]\d{0,2}\.\d{3}$"


def is_text(column: pd.Series) -> bool:
    return column.dtype.kind not in _NUMERIC


def text_columns(table: pd.DataFrame) -> list[pd.Series]:
    return [table[name] for name, kind in table.dtypes.items() if kind.kind not in _NUMERIC]


def text_cells(column: pd.Series) -> pa.Array:
    """Arrow's own functions cost a tenth of pandas' for a column, which a wide table feels."""
    return pa.array(column.array if column.dtype == TEXT else column.array.astype(TEXT))


def spelling(cells: pa.Array | pa.ChunkedArray) -> Iterator[np.ndarray]:
    """The bytes behind the cells, and perhaps more. Scanning them is far quicker than the cells."""
    for chunk in cells.chunks if isinstance(cells, pa.ChunkedArray) else [cells]:
        yield np.frombuffer(chunk.buffers()[2] or b"", np.int8)


def holds(cells: pa.Array | pa.ChunkedArray, mark: str) -> bool:
    """False only if no cell has the mark."""
    return any((part == ord(mark)).any() for part in spelling(cells))


def comma_numbers(column: pd.Series) -> pd.Series:
    """The cells that are numbers if their comma is a decimal mark."""
    return column[column.str.match(_WITH_COMMA, na=False)]


def shows_decimal_commas(commas: pd.Series) -> bool:
    """Whether any of these `comma_numbers` has a comma that cannot mark thousands."""
    return not commas.str.match(_COMMA_EITHER_WAY).all()


def decimal_mark(table: pd.DataFrame) -> str:
    """Point or comma: the mark that is not always followed by three digits, as thousands are."""
    texts, doubt = text_columns(table), None
    for column in texts:
        if not holds(text_cells(column), ","):
            continue
        commas = comma_numbers(column)
        if shows_decimal_commas(commas):
            return ","
        if doubt is None and len(commas):
            doubt = f"{place(commas, 0)} has {quoted(commas.iloc[0])} in {quoted(column.name)}"
    if doubt and not any(
        (column.str.match(_WITH_POINT) & ~column.str.match(_POINT_EITHER_WAY)).any()
        for column in texts
    ):
        raise InputError(
            f'{doubt}. Give decimal="," if that is a decimal comma, '
            'or decimal="." if it marks thousands.'
        )
    return "."


def parse_numbers(column: pd.Series, decimal: str) -> tuple[np.ndarray, np.ndarray]:
    """Float64 values, NaN if missing or no number; and whether each cell is no number."""
    if not is_text(column):
        unreadable = np.full(len(column), column.dtype.kind in "mM")
        if unreadable.any():
            return np.full(len(column), np.nan), unreadable
        return column.to_numpy(float, na_value=np.nan), unreadable
    cells = text_cells(column)
    if decimal == "." or not holds(cells, "."):
        pointed = cells if decimal == "." else pc.replace_substring(cells, ",", ".")
        with suppress(pa.ArrowInvalid):
            return floats(pointed), np.zeros(len(column), bool)
    cells = _plain_spelling(without_missing(cells), decimal)
    readable = pc.match_substring_regex(cells, _NUMBER)
    unreadable = pc.invert(readable).fill_null(False).to_numpy(zero_copy_only=False)
    return floats(pc.if_else(readable, cells, None)), unreadable


def _plain_spelling(cells: pa.Array, decimal: str) -> pa.Array:
    cells = pc.replace_substring(cells, "−", "-")
    for word, digit in SWITCHES.items():
        cells = pc.replace_substring_regex(cells, f"(?i)^({word})$", digit)
    marks = "[{}'’ \u00a0\u202f]".format("," if decimal == "." else ".")
    grouped = pc.match_substring_regex(
        cells, rf"^[-+]?[1-9]\d{{0,2}}({marks}\d{{3}})+([{decimal}]\d*)?$"
    )
    cells = pc.if_else(grouped, pc.replace_substring_regex(cells, marks, ""), cells)
    if decimal == ",":
        # A point that is left marks neither thousands nor decimals, so it must not parse.
        cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
    return cells


def readings(column: pd.Series, decimal: str, dtype: type = np.float32) -> np.ndarray:
    """The column's values, each of them finite or missing."""
    values, unreadable = parse_numbers(column, decimal)
    if (bad := np.flatnonzero(unreadable | (np.abs(values) > np.finfo(np.float32).max))).size:
        raise InputError(
            f"{place(column, bad[0])} has {quoted(column.iloc[bad[0]])} in {quoted(column.name)}, "
            f"where a finite number with the decimal mark {decimal!r} should be. "
            "Mend the cell, empty it if the value is missing, or delete a row of units."
        )
    return values.astype(dtype, copy=False)


def complete(column: pd.Series) -> pd.Series:
    """The column, which must have no empty cell."""
    if (missing := np.flatnonzero(column.isna())).size:
        raise InputError(
            f"{place(column, missing[0])} has nothing in {quoted(column.name)}. "
            "Fill it in, or delete the row if it holds units or totals."
        )
    return column


def place(rows: pd.Series | pd.DataFrame, position: int) -> str:
    """Such as "Line 7": tables are indexed by where each row stands in their source."""
    return f"{rows.index.name} {rows.index[position]}"
