from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from klink_fast import TodyNetClassifier
from klink_fast.cli import app
from klink_fast.data import read
from klink_fast.reproduce import Results, running, studies, write_summary
from klink_fast.reproduce.published import uea_accuracy

QUICK = "--data-folder data --out out --epochs 2 --members 1 --device cpu"


def write_set(name, test_labels=("a", "b"), continuous=False):
    random = np.random.default_rng(0)
    for part, labels in (("TRAIN", ("a", "b")), ("TEST", test_labels)):
        level = np.arange(12) % 2
        X = random.normal(size=(12, 3, 8)) + level[:, None, None]
        y = level + random.random(12) if continuous else np.array(labels)[level]
        np.savez(f"data/{name}_{part}.npz", X=X, y=y)


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("KLINK_FAST_DATA", raising=False)
    Path("data").mkdir()
    write_set("ERing")


@pytest.fixture
def fits(monkeypatch):
    """The jobs that were really run."""
    jobs, run_jobs = [], running.run_jobs
    monkeypatch.setattr(
        running, "run_jobs", lambda given, **k: (jobs.extend(given), run_jobs(given, **k))
    )
    return jobs


def reproduce(line, status=0):
    result = CliRunner().invoke(app, ["reproduce", *line.split()], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def page():
    return Path("out/tables.md").read_text(encoding="utf-8")


def test_the_honest_figure_is_that_of_a_plain_fit():
    reproduce(f"todynet {QUICK} --seed 5 --seeds 1")
    (row,) = Results("out").read().itertuples()
    model = TodyNetClassifier(epochs=2, members=1, random_state=5, device="cpu")
    model.fit(read("data/ERing_TRAIN.npz"))
    assert row.honest_accuracy == pytest.approx(model.score(read("data/ERing_TEST.npz")), abs=1e-5)
    assert row.authors_accuracy >= row.honest_accuracy
    assert "| 0.915 |" in page()
    assert "Not run: ArticularyWordRecognition" in page()
    assert not any(Path("out/checkpoints").iterdir())


def test_test_labels_choose_nothing():
    write_set("Libras", test_labels=("b", "a"))
    reproduce(f"todynet {QUICK} --seeds 1")
    assert Results("out").read().honest_accuracy.sum() == pytest.approx(1, abs=1e-5)


def test_only_what_is_missing_runs(fits):
    reproduce(f"todynet {QUICK} --seeds 1 --no-best-epoch")
    reproduce(f"todynet {QUICK} --seeds 2 --no-best-epoch")
    assert len(fits) == 2
    reproduce(f"todynet {QUICK} --seeds 2 --no-best-epoch --study ablations --variant default")
    assert (len(fits), len(Results("out").read())) == (2, 4)
    reproduce(f"todynet {QUICK} --seeds 1")
    assert (len(fits), len(Results("out").read())) == (3, 4)


def test_other_data_or_settings_never_pass_for_a_result(fits, monkeypatch):
    reproduce(f"todynet {QUICK} --seeds 1")
    write_set("ERing", test_labels=("b", "a"))
    reproduce(f"todynet {QUICK} --seeds 1")
    monkeypatch.setitem(studies.STUDIES["todynet"]["main"].variants, "default", {"batch_size": 5})
    reproduce(f"todynet {QUICK} --seeds 1")
    assert (len(fits), len(Results("out").read())) == (3, 1)


def test_an_interrupted_fit_goes_on_from_its_checkpoint(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(running, "_figures", lambda fit: (_ for _ in ()).throw(OSError("Cut off.")))
        reproduce(f"todynet {QUICK} --seeds 1", status=1)
    monkeypatch.setattr("klink_fast.training.learner.Learner.step", None)
    assert "honest" in reproduce(f"todynet {QUICK} --seeds 1")


def test_a_sweep_outlives_a_run_that_diverges(monkeypatch):
    variants = studies.STUDIES["todynet"]["sweeps"].variants
    monkeypatch.setitem(variants, "rate=1e+30", {"recipe_options": {"rate": 1e30}})
    reproduce(
        f"todynet {QUICK} --epochs 4 --seeds 1 --study sweeps --variant rate=1e+30 "
        "--variant rate=0.01 --variant slots=2"
    )
    assert "Diverged, and left out: ERing rate=1e+30 seed 0." in page()
    (plot,) = Path("out").glob("*.svg")
    assert {"slots", "rate", "ERing"} <= set(ElementTree.parse(plot).getroot().itertext())


def test_klink_on_a_random_split_and_on_a_quantity():
    write_set("Wear", continuous=True)
    sets = "--dataset ERing-random --dataset Wear"
    reproduce(f"klink {QUICK} --seeds 1 {sets} --study ablations --variant random-vectors")
    shuffled, wear = Results("out").read().itertuples()
    assert np.isnan(shuffled.honest_accuracy)
    assert 0 <= shuffled.authors_accuracy <= 1
    assert 0 < wear.authors_rmse <= wear.honest_rmse * 1.0001


def test_the_best_epoch_is_each_members_own():
    history = pd.DataFrame(
        {"member": [0, 0, 1, 1], "watch_rmse": [3, 2, 4, 5], "watch_score": [1, 9, 7, 2]}
    )
    assert running.best_test_epoch(history) == {"rmse": 3, "score": 8}


def add(study, dataset, variant, seed, accuracy):
    trial = studies.Trial("todynet", study, dataset, variant, seed)
    facts = {"setup": "recipe default", "status": "done", "honest_accuracy": accuracy}
    Results("out").add(trial._asdict() | facts)


def test_differences_pair_the_seeds():
    for seed, accuracy in enumerate([0.5, 0.7, 0.9]):
        add("ablations", "a|<b>", "default", seed, accuracy)
    add("ablations", "a|<b>", "no-graph", 2, 0.8)
    add("ablations", "a|<b>", "no-graph", 1, 0.6)
    reproduce("--out out")
    assert r"| a\|\<b\> | accuracy | default | 3 | 0.700 ± 0.200 |" in page()
    assert "| no-graph | 2 | 0.700 ± 0.141 | -0.100 (-0.100 to -0.100) |" in page()


def test_means_and_ranks_are_over_the_sets_that_ran():
    published = uea_accuracy().dropna().head(6)
    for dataset in published.index:
        add("main", dataset, "default", 0, 0.5)
    write_summary(Results("out"))
    assert f"| **Mean of 6** | accuracy | 1 | 0.500 | {published.TodyNet.mean():.3f} |" in page()
    plots = [plot.read_text("utf-8") for plot in Path("out").glob("*.svg")]
    assert ["Mean rank on 6 data sets" in plot for plot in plots] == [True, True]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("todynet", "--data-folder"),
        ("todynet --data-folder nowhere", "does not exist"),
        (f"tody {QUICK}", "one of todynet, klink"),
        (f"todynet {QUICK} --study tenth", "one of main, ablations, sweeps, all"),
        (f"todynet {QUICK} --variant no-graph", "must be one of default"),
        (f"todynet {QUICK} --dataset NATOPS", "must be one of ERing"),
        (f"todynet {QUICK} --seeds 0", "one or more"),
        (f"klink {QUICK}", "holds none of"),
        ("--out out", "no results yet"),
    ],
)
def test_mistakes_get_one_message(line, message):
    assert message in reproduce(line, status=1)


def test_a_foreign_results_file_is_left_alone(fits):
    Path("out").mkdir()
    Path("out/results.csv").write_text("mine,too\n1,2\n")
    assert "not a file of results" in reproduce(f"todynet {QUICK}", status=1)
    assert Path("out/results.csv").read_text() == "mine,too\n1,2\n"
    assert not fits
