"""What each column of a table is: a label, an id, a time or a sensor."""

import re
from collections.abc import Collection
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import product

import numpy as np
import pandas as pd

from klink_fast.data.cells import is_text, parse_numbers
from klink_fast.data.messages import listing, quoted
from klink_fast.errors import InputError

_ID = "(_?(id|no|nr|num|number|name|index|idx))?"
_NAMES = {
    "label": r"(.+_)?(label|class)|"
    rf"(labels?|class|target|activity|gesture|rul|remaining_life){_ID}",
    "case": rf"id|(case|series|instance|sample|sequence|trial|recording|run|session|segment){_ID}",
    "group": rf"(group|subject|user|participant|patient|person|engine|unit|machine|device){_ID}",
    "time": r"t|ts|cycle|frame|step|seconds|date(_?time)?|"
    r"time(_?(stamp|step|point|index|idx|id)s?)?(_(s|sec|ms|us|ns|utc))?",
    "sensor": rf"(sensor|channel|variable|dim|dimension|signal|metric|tag|feature|parameter){_ID}",
    "value": r"val|values?|reading|measurement",
}
_NOT_SENSORS = ("label", "case", "group", "time")
_INDEX = r"unnamed_\d+|(row_?)?(index|idx)|row(_?(id|no|nr|num|number))?|level_0"
_NOTE = r"(note|remark|comment|description)s?"
_OTHER_ID = r".+_(id|idx)"
_COUNTED_TIME = re.compile(r"((.*_)?(t|time|step|att)_?)?\d+")
_DATE = r"\d{1,4}[-/.]\d\d?[-/.]\d{2,4}\b|\d\d?:\d\d"
_PLAIN_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")
# Fewer steps than this can rise or stand still by chance.
EVIDENCE = 10
# Most sensors show what they are within so many steps.
_GLANCE = 100
# So few numbers in a column are a sum that was worked out beside the table.
_STRAY_CELLS = 3


@dataclass
class Roles:
    """The column that plays each part, if any. `time` may be a date and a time of day."""

    label: str | None
    case: str | None
    group: str | None
    time: list[str]
    sensor: str | None
    value: str | None

    def columns(self) -> list[str]:
        names = [getattr(self, role.name) for role in fields(self) if role.name != "time"]
        return [name for name in names if name] + self.time


@lru_cache(maxsize=2**14)
def plain_name(name: str) -> str:
    """`subject_id` for "Subject ID" or "subjectId", and `time` for "Time (s)"."""
    name = re.sub(r"[(\[].*", "", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))
    # T is a temperature far more often than a time.
    return "T" if name.strip() == "T" else re.sub(r"[\W_]+", "_", name.lower()).strip("_")


def _is_named(name: str, pattern: str) -> bool:
    return bool(re.fullmatch(pattern, plain_name(name)))


@lru_cache(maxsize=2**14)
def _named_roles(name: str) -> list[str]:
    return [role for role, pattern in _NAMES.items() if _is_named(name, pattern)]


def _suggested(table: pd.DataFrame, name: str, decimal: str) -> list[str]:
    """The roles that the column is named for, unless it is plainly a sensor named t or frame."""
    roles = _named_roles(name)
    if not set(roles) - {"label", "value"} or plain_name(name).startswith(("time", "date")):
        return roles
    values, _ = parse_numbers(table[name].iloc[:1000], decimal)
    changes = np.diff(values := values[np.isfinite(values)])
    wavers = min((changes > 0).sum(), (changes < 0).sum()) > 0.3 * len(changes)
    return [] if wavers and (values % 1).any() and len(np.unique(values)) > EVIDENCE else roles


def _matching(name: str, available: Collection[str]) -> list[str]:
    if name in available:
        return [name]
    matches = [c for c in available if fnmatchcase(c, name)]
    return matches or [c for c in available if c.casefold() == name.strip().casefold()]


def may_be_no_readings(available: list[str], given: list[dict]) -> set[str]:
    """The columns that their names, or the options `given`, could make anything but readings."""
    known = set(available)
    found = {name for name in known if name == "y" or set(_named_roles(name)) - {"value"}}
    for options, option in product(given, (*_NOT_SENSORS, "sensor", "ignore")):
        found.update(*(_matching(name, known) for name in _listed(options.get(option))))
    return found


def _listed(names: str | list[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else names or []


def find_columns(names: list[str], available: list[str], option: str) -> list[str]:
    """The columns that these names or patterns, such as `acc_*`, stand for."""
    found, known = [], dict.fromkeys(available)
    for name in names:
        if not (matches := _matching(name, known)):
            # Sensors are mostly wanted by a trained model, not by an option that the user gave.
            subject = "The wanted sensor " if option == "sensors" else f"{option}="
            raise InputError(f"{subject}{quoted(name)} is none of {listing(available)}.")
        found += matches
    return list(dict.fromkeys(found))


def assign_roles(table: pd.DataFrame, given: dict, sensors: list[str], decimal: str) -> Roles:
    """Take the roles `given` (False: there is none), and infer the others from column names."""
    chosen = {}
    for role, names in given.items():
        if names is not None:
            chosen[role] = find_columns(_listed(names), list(table), role)
    taken = [name for names in chosen.values() for name in names]
    if len(set(taken)) < len(taken):
        raise InputError(f"One column is given two roles among {listing(taken)}.")
    free = table.columns.difference([*taken, *sensors], sort=False).tolist()
    named: dict[str, list[str]] = {role: [] for role in _NAMES}
    for name in free:
        for role in _suggested(table, name, decimal):
            named[role].append(name)

    # A number that differs in every row counts rows, not cases.
    named["case"] = [name for name in named["case"] if _repeats(table[name])]
    named["time"] = named["time"] or [name for name in free if _holds_dates(table[name])]
    if not named["label"] and not any(_is_named(name, "x|z") for name in table):
        named["label"] = [name for name in free if name == "y"]
    roles = named | chosen
    if roles["sensor"] and roles["value"]:
        # Beside a value, "unit" is what it is measured in.
        roles["group"] = chosen.get("group", [c for c in named["group"] if plain_name(c) != "unit"])
    elif chosen.get("sensor") or chosen.get("value"):
        raise InputError("A long table needs both sensor=... and value=... to name a column.")
    else:
        roles["sensor"] = roles["value"] = []

    if sorted(map(plain_name, roles["time"])) == ["date", "time"]:
        roles["time"].sort(key=plain_name)
    elif len(roles["time"]) > 1 and "time" not in chosen:
        raise _ambiguous("time", roles["time"])
    time = roles.pop("time")
    for role, names in roles.items():
        if len(names) > 1:
            raise _ambiguous(role, names)
    return Roles(time=time, **{role: next(iter(names), None) for role, names in roles.items()})


def _repeats(column: pd.Series) -> bool:
    return not (column.iloc[:EVIDENCE].is_unique and column.is_unique)


def _ambiguous(role: str, names: list[str]) -> InputError:
    return InputError(f"The {role} could be any of {listing(names)}. Give {role}=... to choose.")


def _holds_dates(column: pd.Series) -> bool:
    if not is_text(column):
        return column.dtype.kind in "mM"
    sample = column.iloc[:EVIDENCE].dropna()
    return len(sample) > 0 and bool(sample.str.match(_DATE).all())


def candidate_sensors(table: pd.DataFrame, roles: Roles, decimal: str) -> list[str]:
    """The columns that have no role, and are not named like a label, an id, a time or a note."""
    taken = roles.columns()
    return [
        name
        for name in table.columns.tolist()
        if name not in taken
        and not _is_named(name, f"{_INDEX}|{_NOTE}")
        and set(_suggested(table, name, decimal)).isdisjoint(_NOT_SENSORS)
    ]


def is_remark(column: pd.Series, decimal: str) -> bool:
    """Whether the column is words that tell no rows apart: occasional notes, or one throughout."""
    # Nearly every column is ruled out by its first cell.
    if not is_text(column) or _PLAIN_NUMBER.fullmatch(str(column.array[0])):
        return False
    filled = column.array.dropna()
    if not len(filled) or not parse_numbers(pd.Series(filled[:1]), decimal)[1].all():
        return False
    idle = 2 * len(filled) < len(column) or len(filled.unique()) == 1
    return idle and bool(parse_numbers(pd.Series(filled), decimal)[1].all())


def not_a_sensor(name: str, evidence: str, *options: str) -> InputError:
    choices = " or ".join(f"{option}={quoted(name)}" for option in options)
    return InputError(
        f"The column {quoted(name)} {evidence}. Say what it is with {choices}, or leave it out "
        f"with ignore={quoted(name)}. To name the sensors yourself, give sensors=..., "
        "where '*' stands for every other column."
    )


def wanders(values: np.ndarray, same_recording: np.ndarray) -> np.ndarray:
    """Whether (..., rows) open with a fraction and a fall, in more than a few stray cells."""
    opening = values[..., : _GLANCE + 1]
    falls = (opening[..., 1:] < opening[..., :-1]) & same_recording[:_GLANCE]
    filled = np.count_nonzero(~np.isnan(opening), axis=-1) > _STRAY_CELLS
    return filled & falls.any(-1) & (opening > np.floor(opening)).any(-1)


def check_sensor(
    name: str,
    values: np.ndarray,
    same_recording: np.ndarray,
    times: np.ndarray | None,
    labels: np.ndarray | None,
) -> None:
    """Refuse to guess about a column that behaves as a label, an id or a counter does.

    Args:
        values: (rows,), in order of recording and time.
        same_recording: (rows - 1,), whether a row and the next belong to one recording.
        times, labels: (rows,) numbers, if the table has such a column.
    """
    if wanders(values, same_recording):
        return
    if (known := np.count_nonzero(~np.isnan(values))) < len(values):
        if 0 < known <= _STRAY_CELLS and known * EVIDENCE**2 <= len(values):
            raise not_a_sensor(name, f"is empty in all but {known} of {len(values)} rows", "label")
        # An empty cell must not hide what a column is.
        values = pd.Series(values).ffill().bfill().fillna(0).to_numpy()
    whole = (values == np.trunc(values)).all()
    changes = np.diff(values)
    steps = changes[same_recording]
    if whole and _is_named(name, _OTHER_ID):
        raise not_a_sensor(name, "is named like an id", "case", "group")
    if len(steps) < EVIDENCE or not changes.any():
        return
    counts_rows = values[0] in (0, 1) and (steps == 1).all()
    if counts_rows or (times is None and (steps > 0).all()):
        raise not_a_sensor(name, "rises in every row, as a time or an index does", "time")
    if not steps.any() and (whole or labels is None):
        raise not_a_sensor(name, "never changes within a recording", "label", "group")
    if not whole:
        return
    runs = np.count_nonzero(changes) + 1
    if runs * EVIDENCE <= len(values):
        if labels is None or runs == len(np.unique(values)):
            raise not_a_sensor(name, "holds whole numbers in long runs", "label", "case", "group")
        relabelled = np.diff(labels) != 0
        if np.array_equal(changes != 0, relabelled):
            raise not_a_sensor(name, "changes exactly when the label does", "label")
        if relabelled.sum() * EVIDENCE <= len(values) and not changes[~relabelled].any():
            raise not_a_sensor(name, "changes only when the label does", "label")
    if times is None or (tied := same_recording & (times[1:] == times[:-1])).mean() <= 0.4:
        return
    if changes[tied].all() and len(np.unique(values)) * EVIDENCE <= len(values):
        raise not_a_sensor(name, "tells apart the rows that share a time", "group", "case")


def check_is_log(sensors: list[str], labels_flicker: bool) -> None:
    """With no time and no case column, each row might be a whole series."""
    counted = len(sensors) > 1 and all(_COUNTED_TIME.fullmatch(plain_name(s)) for s in sensors)
    numbered = len(sensors) > 2 * EVIDENCE and all(name[-1].isdecimal() for name in sensors)
    if counted or numbered or labels_flicker:
        raise InputError(
            f"There is no time column, and {listing(sensors)} may be steps in time. Give "
            'format="ucr" if each row is a label and then one series, or window=... if these '
            "are the sensors of a log."
        )
