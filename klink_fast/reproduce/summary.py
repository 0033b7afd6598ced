"""From the results file to a page of tables, with its plots."""

import re
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from klink_fast.errors import InputError
from klink_fast.report.drawing import to_svg
from klink_fast.reproduce.plots import critical_difference, sweep_plot
from klink_fast.reproduce.published import PEERS, paper_figures, uea_accuracy
from klink_fast.reproduce.results import Results
from klink_fast.reproduce.splits import RANDOM
from klink_fast.reproduce.studies import STUDIES, Study
from klink_fast.reproduce.tables import main_table, variants_table
from klink_fast.training import write_atomically

# With fewer data sets, Wilcoxon's test cannot reach 5% even for one pair of methods.
_FEWEST_TO_RANK = 6
_PREFACE = f"""# Results

`klink-fast reproduce` wrote this page from `results.csv`. Figures are test figures, as mean ±
standard deviation over seeds. A difference is paired by seed, with its 95% interval.

- **Honest**: nothing was chosen on test data. All figures are honest unless marked otherwise.
- **Authors' protocol**: a single network at its best test epoch, or a data set named
  `NAME{RANDOM}`, whose overlapping windows are split at random. It is only for comparison with
  the papers."""
_RANKING = """Ranks among other libraries' methods, and among the paper's baselines. Ours is the
honest figure; the others are as published. A bar joins methods that Wilcoxon's signed-rank test,
with Holm's correction, does not tell apart at 5%."""


def write_summary(results: Results) -> Path:
    """Write `tables.md` and its plots beside the results, and return the page's path."""
    rows, sections = results.read(), [_PREFACE]
    if rows.empty:
        raise InputError(f"{results.path} holds no results yet.")
    for paper, studies in STUDIES.items():
        for name, study in studies.items():
            own = _in_order(rows[(rows.paper == paper) & (rows.study == name)], study)
            for setup, runs in own.groupby("setup"):
                sections.append(f"## {study.title} ({_literal(setup)})")
                stem = re.sub(r"\W+", "-", f"{paper} {name} {setup}")
                sections += _study(paper, name, runs, results.folder / f"{stem}.svg")
    page = results.folder / "tables.md"
    write_atomically(page, ("\n\n".join(sections) + "\n").encode())
    return page


def _in_order(rows: pd.DataFrame, study: Study) -> pd.DataFrame:
    """As the paper lists them, whatever the order in which they were run."""
    rank = {name: i for i, name in enumerate([*study.datasets, *study.variants])}
    return rows.sort_values(["dataset", "variant"], key=lambda names: names.map(rank))


def _study(paper: str, name: str, rows: pd.DataFrame, picture: Path) -> list[str]:
    study = STUDIES[paper][name]
    done, parts = rows[rows.status == "done"], []
    written = done.assign(dataset=done.dataset.map(_literal))
    if len(done) and name == "main":
        parts.append(main_table(paper, written))
        if paper == "todynet":
            parts += _rankings(done, picture)
    elif len(done):
        if name == "sweeps":
            parts.append(_shown(sweep_plot(done), picture, "sweeps"))
        # The papers train on all the data.
        published = paper_figures(paper) if study.share == 1 else pd.DataFrame()
        parts.append(variants_table(written, published))
    if len(lost := rows[rows.status != "done"]):
        runs = [f"{run.dataset} {run.variant} seed {run.seed}" for run in lost.itertuples()]
        parts.append(f"Diverged, and left out: {_literal(', '.join(runs))}.")
    for wanted, column in ((study.datasets, rows.dataset), (study.variants, rows.variant)):
        if missing := [each for each in wanted if each not in set(column)]:
            parts.append(f"Not run: {', '.join(missing)}.")
    return parts


def _rankings(rows: pd.DataFrame, picture: Path) -> list[str]:
    """Two diagrams, since Holm's correction over the pairs of all methods would leave no power."""
    # Papers print three digits, and a fourth must not break a tie.
    table = (
        uea_accuracy().assign(klink_fast=rows.groupby("dataset").honest_accuracy.mean()).round(3)
    )
    fields = {
        "peers": table[["klink_fast", "TodyNet", *PEERS]].dropna(),
        "baselines": table.drop(columns=PEERS).dropna(),
    }
    parts = [
        _shown(critical_difference(accuracy), picture.with_stem(f"{picture.stem}-{name}"), name)
        for name, accuracy in fields.items()
        if len(accuracy) >= _FEWEST_TO_RANK
    ]
    return [_RANKING, *parts] if parts else []


def _shown(figure: Figure, path: Path, caption: str) -> str:
    write_atomically(path, to_svg(figure).encode())
    return f"![{caption}]({path.name})"


def _literal(text: str) -> str:
    """A name of the user's, with nothing in it that Markdown would act on."""
    return re.sub(r"([\\`*\[\]<>|&])", r"\\\1", " ".join(text.split()))
