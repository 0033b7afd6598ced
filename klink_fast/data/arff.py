"""Weka's ARFF: flat, with one series a row, or relational, with one case of sensors a row."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from klink_fast.data.dataset import Dataset
from klink_fast.data.files import content_lines
from klink_fast.data.frames import tidy
from klink_fast.data.messages import listing, quoted
from klink_fast.data.series import SeriesParser, without_padding
from klink_fast.errors import InputError

_ATTRIBUTE = re.compile(r"""@attribute\s+('[^']*'|"[^"]*"|[^\s{]+)\s*(\{|\w+)""", re.IGNORECASE)
_CELL = re.compile(r"""\s*('[^']*'|"[^"]*"|[^,]*)\s*(?:,|$)""")
_BEFORE_COMMENT = re.compile(r"""(?:'[^']*'|"[^"]*"|(?!\s%).)*+""")
_NUMERIC = ("numeric", "real", "integer")


class _Attribute(NamedTuple):
    name: str
    kind: str


def _read_header(lines: Iterator[tuple[int, str]]) -> tuple[str, list[_Attribute]]:
    """The relation's name and its attributes, less those inside a relational one."""
    relation, nested = "", False
    attributes: list[_Attribute] = []
    for number, line in lines:
        tag, *rest = line.split(None, 1)
        tag = tag.lower()
        if tag == "@data" and attributes:
            return relation, attributes
        if tag == "@relation":
            relation = _unquoted("".join(rest))
        elif tag == "@end":
            nested = False
        elif not (match := _ATTRIBUTE.match(line.strip())):
            raise InputError(f"Line {number} should declare an @attribute: {quoted(line)}.")
        elif not nested:
            attributes.append(_Attribute(_unquoted(match[1]), match[2].lower()))
            nested = attributes[-1].kind == "relational"
    raise InputError("There is no @data line.")


def _unquoted(cell: str) -> str:
    cell = cell.strip()
    return cell[1:-1] if len(cell) > 1 and cell[0] == cell[-1] and cell[0] in "'\"" else cell


def _cells(number: int, line: str, count: int) -> list[str]:
    if line.lstrip().startswith("{"):
        raise InputError(f"Line {number} is sparse ARFF. Save the file with every value written.")
    if "%" in line and (kept := _BEFORE_COMMENT.match(line)):
        line = kept[0]
    if "'" in line or '"' in line:
        cells = [_unquoted(cell) for cell in _CELL.findall(line)[:-1]]
    else:
        cells = line.split(",")
    if len(cells) != count:
        raise InputError(
            f"Line {number} has {len(cells)} values, but there are {count} attributes."
        )
    return cells


def _label_position(attributes: list[_Attribute]) -> int | None:
    """Weka's rule is the last attribute, but one that goes on counting the steps is no label."""
    others = [i for i, a in enumerate(attributes) if a.kind not in (*_NUMERIC, "relational")]
    last = attributes[-1]
    if not others and last.kind in _NUMERIC and not last.name[-1:].isdecimal():
        return len(attributes) - 1
    return others[-1] if others else None


def _holds_series(attributes: list[_Attribute]) -> bool:
    label = _label_position(attributes)
    steps = [attribute for i, attribute in enumerate(attributes) if i != label]
    if [step.kind for step in steps] == ["relational"]:
        return True
    stems = {step.name.rstrip("0123456789") for step in steps}
    return len(stems) == 1 and all(s.kind in _NUMERIC and s.name not in stems for s in steps)


def holds_series(path: Path, encoding: str | None) -> bool:
    """Whether each row is a case. If the attributes are not numbered steps, they are sensors."""
    return _holds_series(_read_header(content_lines(path, encoding))[1])


def read_arff(path: Path, *, encoding: str | None = None) -> Dataset:
    lines = content_lines(path, encoding)
    relation, attributes = _read_header(lines)
    label = _label_position(attributes)
    parser, labels = SeriesParser(), []
    for number, line in lines:
        cells = _cells(number, line, len(attributes))
        if label is not None:
            labels.append(cells.pop(label).strip())
        parser.add(number, ",".join(cells).replace("\\n", ":"))
    X = without_padding(parser.finish())
    if label is None:
        return Dataset(X, name=relation)
    continuous = attributes[label].kind in _NUMERIC
    return Dataset(X, np.array(labels, object), name=relation, continuous=continuous)


def load_arff_table(path: Path, encoding: str | None) -> pd.DataFrame:
    lines = content_lines(path, encoding)
    names, kinds = zip(*_read_header(lines)[1], strict=True)
    if "relational" in kinds:
        raise InputError(f"Expected one relational attribute and a label, not {listing(names)}.")
    rows = {number: _cells(number, line, len(names)) for number, line in lines}
    return tidy(pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="Line"), names))
