"""One spelling for each class, case, group and sensor that a table's cells name."""

import re
import warnings

import pandas as pd

from klink_fast.data.cells import is_text, place
from klink_fast.data.messages import quoted
from klink_fast.data.series import MISSING
from klink_fast.errors import InputError

# None may be the class that comes before the grades 1, 2 and 3.
_GAPS = [word for word in MISSING if word != "None"]
_WHOLE = r"-?\d+"
_SUMMARY = re.compile(r"(?i)(.*\W)?((sub)?totals?|sum|mean|average|avg)\W?")


def distinct(column: pd.Series) -> pd.Series:
    """The values, in the order in which they appear."""
    return pd.Series(column.unique()).dropna()


def without_unknown(labels: pd.Series) -> tuple[pd.Series, pd.Series]:
    """The labels with NA for those that are unknown, and the distinct ones.

    Among words, NA may be a class. Among numbers, it is how a gap was saved.
    """
    spelt = distinct(labels)
    if not is_text(labels) or not (unknown := spelt.isin(_GAPS)).any():
        return labels, spelt
    if not spelt[~unknown].str.fullmatch(rf"{_WHOLE}([.,]\d+)?").all():
        unknown = spelt == "?"
    return labels.mask(labels.isin(spelt[unknown])), spelt[~unknown]


def one_spelling(
    column: pd.Series, spelt: pd.Series, role: str, chosen: bool, decimal: str
) -> pd.Series:
    """Numbers as each is first spelt: a column with a gap is saved with 1.0 for 1.

    Words that differ only in letter case are asked about, unless the user has `chosen` the column
    for its `role`. `spelt` holds its distinct values.
    """
    _check_letter_case(column, spelt, role, chosen)
    whole = spelt.str.replace(rf"([.,]00?|[{decimal}]0+)$", "", regex=True)
    # Beside words, or as the only two values, 1 and 1.0 are names that were meant to differ.
    if whole.is_unique or whole.nunique() == 1 or not whole.str.fullmatch(_WHOLE).all():
        return column
    first = dict(zip(spelt, spelt.groupby(whole).transform("first"), strict=True))
    return column.map(first).astype(column.dtype)


def _check_letter_case(column: pd.Series, spelt: pd.Series, role: str, chosen: bool) -> None:
    # In handwriting, a and A are two classes.
    words = spelt[spelt.str.len() > 1]
    if (folded := words.str.lower()).is_unique:
        return
    first, other = words[folded == folded[folded.duplicated()].iloc[0]].iloc[:2]
    row = int((column == other).fillna(False).argmax())
    found = f"{place(column, row)} has {quoted(other)} in {quoted(column.name)}"
    found += f", which also has {quoted(first)}."
    if not chosen:
        raise InputError(
            f"{found} Spell them alike, or give {role}={quoted(column.name)} to keep them apart."
        )
    warnings.warn(f"{found} They are kept apart.", stacklevel=7)


def settle_ids(column: pd.Series, role: str, chosen: bool, decimal: str) -> pd.Series:
    """A column of text that names cases, groups or sensors, with one spelling for each."""
    spelt = distinct(column)
    last = str(column.iloc[-1])
    several_rows_each = role != "sensor" and 2 * len(spelt) < len(column)
    if several_rows_each and _SUMMARY.fullmatch(last) and (column == last).sum() == 1:
        raise InputError(
            f"{place(column, -1)} is the only row with {quoted(last)} in {quoted(column.name)}. "
            "Delete it if it holds totals."
        )
    return one_spelling(column, spelt, role, chosen, decimal)
