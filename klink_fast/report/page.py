"""One self-contained HTML page about a fitted estimator."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import jinja2

from klink_fast import __version__
from klink_fast.data import Dataset
from klink_fast.errors import InputError
from klink_fast.estimators import Estimator
from klink_fast.estimators.readings import as_readings, labelled
from klink_fast.report.drawing import printable, short
from klink_fast.report.sections import SECTIONS
from klink_fast.report.subject import Subject, counted, flattened, subset

# Unless told otherwise, the model runs on as many cases as hold this many readings.
MOST_READINGS = 100_000_000


def render_report(
    model: Estimator,
    X: Any = None,
    y: Any = None,
    *,
    against: Estimator | None = None,
    cases: int | None = None,
    title: str | None = None,
    figures: Mapping[str, str] | None = None,
    notes: Sequence[str] = (),
) -> str:
    """The page as text. It holds no script and loads nothing.

    Args:
        X, y: the cases to show the model on, as for `score`. Without them the page has only the
            pictures that the model alone allows.
        against: a model of the same sensors, whose sensor features are shown beside `model`'s.
        cases: the most cases to use, drawn at random; by default those in `MOST_READINGS`.
        title: the page's heading.
        figures: values for the top of the page, by name.
        notes: sentences to go below them.
    """
    if cases is not None and not (isinstance(cases, Integral) and cases >= 1):
        raise InputError(f"cases is {cases!r}, but must be a whole number from 1.")
    settings, shape = model.settings_, model.fitted_.preparation
    if against is not None:
        _check_same_sensors(model, against)
    data, notes = None, list(notes)
    if X is not None:
        whole = X if isinstance(X, Dataset) else Dataset(as_readings(X))
        whole = whole if y is None else replace(whole, y=labelled(whole, y))
        data = subset(whole, cases or max(1, MOST_READINGS // (shape.sensors * shape.length)))
        if len(data) < len(whole):
            notes.append(
                f"The pictures use {len(data):,} of {len(whole):,} cases, drawn at random."
            )
    if (members := len(model.backbones_)) > 1:
        notes.append(f"Graphs and sensors are those of the first of {members} networks.")
    subject = Subject(model, data, against)
    facts = [
        f"{type(model).__name__} on {type(model.backbones_[0]).__name__}",
        f"{counted(shape.sensors, 'sensor')} × {counted(shape.length, 'step')}",
        f"trained on {counted(settings['cases'], 'case')}",
        counted(int(model.history_["epoch"].max()), "epoch"),
        f"{sum(p.numel() for each in model.backbones_ for p in each.parameters()):,} weights",
    ]
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("klink_fast.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["printable"] = printable
    return pages.get_template("page.html").render(
        title=title or type(model).__name__,
        facts=facts,
        figures=figures or {},
        notes=notes,
        sections=[section for make in SECTIONS if (section := make(subject))],
        settings=[(name, _spelt(value)) for name, value in flattened(settings)],
        version=__version__,
    )


def _check_same_sensors(model: Estimator, other: Estimator) -> None:
    counts = [each._state.preparation.sensors for each in (model, other)]
    names = model.sensor_names_, other.sensor_names_
    if counts[0] != counts[1] or (None not in names and names[0] != names[1]):
        raise InputError(
            f"against has other sensors ({counts[1]}) than this model ({counts[0]}), or has them "
            "in another order. Give a model that was trained on the same data."
        )


def _spelt(value: Any) -> str:
    return short(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), 300)
