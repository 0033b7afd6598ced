"""The .ts format of aeon, sktime and the UEA archive."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from klink_fast.data.dataset import Dataset
from klink_fast.data.files import content_lines
from klink_fast.data.limits import check_size
from klink_fast.data.messages import quoted
from klink_fast.data.series import SeriesParser
from klink_fast.data.times import parse_times
from klink_fast.errors import InputError

_PAIR = re.compile(r"\(([^(),]*),([^(),:]*)\)")
_NUMBERS = re.compile(r"[-+\d.eE?\s]*,[-+\d.eE?,\s]*")


def read_ts(path: Path, *, encoding: str | None = None, date_format: str | None = None) -> Dataset:
    lines = content_lines(path, encoding)
    header = _read_header(lines)
    continuous = _flag(header, "targetlabel")
    labelled = continuous or _flag(header, "classlabel")

    parser, labels = SeriesParser(), []
    for number, line in lines:
        case = line.strip()
        if labelled:
            case, colon, label = case.rpartition(":")
            if not colon or not label or (label.count(")") > label.count("(")):
                raise InputError(f"Line {number} does not end in a colon and a label.")
            if _NUMBERS.fullmatch(label):
                raise InputError(f"Line {number} ends in readings, not in a label.")
            labels.append(label.strip())
        if "(" in case:
            case = _align(case, number, date_format)
        parser.add(number, case)

    dimensions = header.get("dimensions", "")
    return Dataset(
        parser.finish(int(dimensions) if dimensions.isdecimal() else None),
        np.array(labels, object) if labelled else None,
        name=header.get("problemname", ""),
        continuous=continuous if labelled else None,
    )


def _read_header(lines: Iterator[tuple[int, str]]) -> dict[str, str]:
    header: dict[str, str] = {}
    for number, line in lines:
        tag, *value = line.split(None, 1)
        if not tag.startswith("@"):
            raise InputError(f"Line {number} comes before @data but is no @ tag: {quoted(line)}.")
        if tag.lower() == "@data":
            if value:
                raise InputError(f"Line {number} must hold @data alone.")
            return header
        header[tag[1:].lower()] = "".join(value).strip()
    raise InputError("There is no @data line.")


def _flag(header: dict[str, str], tag: str) -> bool:
    word = (header.get(tag) or "false").split()[0].lower()
    if word not in ("true", "false"):
        raise InputError(f"@{tag} must be followed by true or false, not {quoted(word)}.")
    return word == "true"


def _align(case: str, number: int, date_format: str | None) -> str:
    """Rewrite (time,value) pairs as plain values on the times of all the case's sensors."""
    outline = "".join(_PAIR.sub("x", case).split()).split(":")
    counts = [sensor.count("x") for sensor in outline]
    pairs = _PAIR.findall(case)
    if len(pairs) != sum(counts) or outline != [",".join("x" * count) for count in counts]:
        raise InputError(f"Line {number} is not made of (time,value) pairs.")
    stamps, values = zip(*pairs, strict=True)
    moments = parse_times([*map(str.strip, stamps)], lambda _: f"Line {number}", date_format)
    times, step = np.unique(moments, return_inverse=True)
    check_size(8 * len(counts) * len(times), len(case), "With its gaps filled")
    cell = np.repeat(np.arange(len(counts)), counts) * len(times) + step
    if len(np.unique(cell)) < len(cell):
        raise InputError(f"Line {number} gives one sensor two values at the same time.")
    grid = np.full((len(counts), len(times)), "?", object)
    grid.flat[cell] = values
    return ":".join(map(",".join, grid))
