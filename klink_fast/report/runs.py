"""The report of a run's folder."""

import json
import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from klink_fast.data import Dataset
from klink_fast.errors import InputError, KLinkError
from klink_fast.estimators import load
from klink_fast.estimators.runs import METRICS, Origin, read_new
from klink_fast.report.page import render_report
from klink_fast.training import write_atomically

FIGURES = {"accuracy": "Accuracy", "macro_f1": "Macro-F1", "rmse": "RMSE", "score": "C-MAPSS Score"}
Place = str | os.PathLike[str]


def write_report(
    run: Place,
    out: Place | None = None,
    *,
    data: Place | None = None,
    data_folder: str | None = None,
    against: Place | None = None,
    cases: int | None = None,
    device: str = "auto",
) -> Path:
    """Write the page of the run or saved model in the folder `run`, and return its path.

    Args:
        out: an .html file; by default report.html in `run`.
        data: a file, folder or data set's name to show the model on. By default, the run's test
            data, or else its training data. If that is gone, the page does without and says so.
        data_folder: where named data sets lie.
        against: another run's folder; see `render_report`, for `cases` too.
    """
    folder = Path(run).expanduser()
    path = folder / "report.html" if out is None else Path(out).expanduser()
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The page cannot be written to {path}; give a name that ends in .html.")
    model = load(folder, device)
    other = None if against is None else load(Path(against), device)
    if not path.parent.is_dir():
        raise InputError(f"The page cannot be written to {path}: its folder does not exist.")
    if data is None:
        shown, note = _own_data(folder, model, data_folder)
    else:
        shown = read_new(os.fspath(data), model.reading_, data_folder)
        note = f"The pictures show the cases of {Path(data).name}."
    figures, scored = _recorded_figures(folder)
    name = folder.resolve().name
    page = render_report(
        model,
        shown,
        against=other,
        cases=cases,
        title=name,
        figures=figures,
        notes=[text for text in (scored, note) if text],
    )
    write_atomically(path, page.encode())
    return path


def _own_data(folder: Path, model: Any, data_folder: str | None) -> tuple[Dataset | None, str]:
    """The cases that the run was scored on if they can still be read, and a sentence on them."""
    try:
        origin = Origin.of_run(folder)
        origin = replace(origin, folder=data_folder or origin.folder)
        if origin.test is None:
            train, test = origin.read()
        else:
            train = test = read_new(origin.test, model.reading_, origin.folder)
        data = train if test is None else test
        model.fitted_.preparation.admit(data)
    except (KLinkError, OSError) as error:
        advice = "The pictures that need data are left out; --data says where it is."
        warnings.warn(f"The run's data cannot be read. {error} {advice}", stacklevel=3)
        return None, f"The run's data could not be read. {advice}"
    if test is None:
        return data, "The pictures show training cases, which flatter a model."
    return data, "The pictures show test cases."


def _recorded_figures(folder: Path) -> tuple[dict[str, str], str]:
    """The figures that training recorded, and a sentence on them. A bare saved model has none."""
    path = folder / METRICS
    if not path.exists():
        return {}, ""
    try:
        record = json.loads(path.read_bytes())
        known = {key: name for key, name in FIGURES.items() if record.get(key) is not None}
        figures = {name: f"{record[key]:#.4g}".rstrip(".") for key, name in known.items()}
        seeds = record.get("seeds")
        for key, name in known.items() if seeds else ():
            if None not in (mean := seeds["mean"][key], spread := seeds["std"][key]):
                figures[f"{name}, {len(seeds['each'])} seeds"] = f"{mean:.4g} ± {spread:.2g}"
        split = "test" if record["split"] == "test" else "training"
        return figures, f"These figures were recorded on {record['cases']:,} {split} cases."
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is corrupt ({error}). Mend or remove it.") from None
