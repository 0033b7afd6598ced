import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from klink_fast import KLinkClassifier, KLinkRegressor, TodyNetClassifier, report
from klink_fast.cli import app
from klink_fast.errors import InputError
from klink_fast.estimators.runs import Origin, train_run
from tests.estimators.support import TINY, OwnBackbone, easy, engines, tiny

HOSTILE = '"><script>alert(1)</script>'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.sections, self.sources = [], "", [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.append(tag)
        self.sources += [attributes[name] for name in ("src", "href") if name in attributes]
        self.sections += [attributes["id"]] if tag == "section" else []

    def handle_data(self, data):
        self.text += data


def command(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)])


def make_run(folder, data, estimator):
    X, y = easy(cases=8)
    np.savez(data, X=X, y=y)
    origin = Origin(str(data))
    train_run(estimator, *origin.read(), folder, origin)
    return folder


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    options = {"backbone_options": TINY["fcstgnn"] | {"patch_length": 6}}
    return [
        make_run(root / name, root / "data.npz", tiny(KLinkClassifier, alignment=name, **options))
        for name in ("random-vectors", "none")
    ]


def test_the_command_writes_one_page_that_loads_nothing(runs):
    result = command(runs[0], "--against", runs[1])
    assert result.exit_code == 0, result.output
    page = Page((runs[0] / "report.html").read_text(encoding="utf-8"))
    assert page.sections == ["training", "predictions", "graphs", "cases", "sensors", "settings"]
    assert all(source.startswith(("data:", "#")) for source in page.sources)
    assert page.tags.count("input") == 2
    assert "training cases, which flatter" in page.text
    assert "differ only in K-Link" in page.text
    assert "this run's random vectors" in page.text


def test_moved_data_leaves_what_the_model_alone_shows(tmp_path):
    options = TINY["todynet"] | {"slots": 1}
    run = make_run(tmp_path / "run", tmp_path / "data.npz", tiny(backbone_options=options))
    moved = shutil.move(tmp_path / "data.npz", tmp_path / "moved.npz")
    with pytest.warns(UserWarning, match="--data"):
        page = Page(report.write_report(run).read_text(encoding="utf-8"))
    assert page.sections == ["training", "graphs", "settings"]
    assert "Strongest edges" in page.text
    page = Page(report.write_report(run, data=moved, cases=3).read_text(encoding="utf-8"))
    assert "predictions" in page.sections
    assert "3 of 8 cases" in page.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "data.csv"], "ends in .html"),
        (["--out", "no/such/page.html"], "does not exist"),
        (["--against", "no-such-run"], "not a folder"),
        (["--cases", "0"], "cases is 0"),
    ],
)
def test_mistakes_give_one_message(runs, arguments, message):
    result = command(runs[0], *arguments)
    assert result.exit_code == 1
    assert message in result.output


def test_names_stay_text_and_unseen_labels_are_shown():
    X, y = easy(cases=6)
    names = [HOSTILE, "b", "c"]
    model = tiny(KLinkClassifier, sensor_names=names, task=HOSTILE, backbone=OwnBackbone)
    model.fit(X, np.where(y == "rest", HOSTILE, y))
    page = Page(report.render_report(model, X[:3], [HOSTILE, "new", "new"], title=HOSTILE))
    assert "script" not in page.tags
    assert page.text.count(HOSTILE) >= 3
    assert "no graph of its own" in page.text
    assert "new" in page.text


def test_one_sensor_and_three_cases():
    X, y = easy(cases=3)
    model = tiny(TodyNetClassifier, members=2).fit(X[:, :1], y)
    page = Page(report.render_report(model, X[:, :1], y))
    assert page.sections == ["training", "predictions", "graphs", "cases", "settings"]
    assert "first of 2 networks" in page.text
    with pytest.raises(InputError, match="other sensors"):
        report.render_report(model, against=tiny().fit(X, y))


def test_a_comparison_says_what_else_differs():
    X, y, _ = engines(count=2, life=14)
    model = tiny(KLinkRegressor, backbone_options=TINY["fcstgnn"] | {"patch_length": 12}).fit(X, y)
    other = tiny(KLinkRegressor, alignment="none", random_state=1).fit(X, y)
    page = Page(report.render_report(model, X, y, against=other))
    assert "differ in backbone_options.patch_length, seed" in page.text
    assert f"RMSE {model.evaluate(X, y)['rmse']:.5g}" in page.text


def test_the_graph_is_the_mean_over_all_batches(monkeypatch):
    X, y = easy(cases=5)
    model = tiny(KLinkClassifier).fit(X, y)
    want = model.backbones_[0].graph(torch.from_numpy(model.prepare(X)))
    monkeypatch.setattr(report.probes, "BATCH_READINGS", 2 * X[0].size)
    np.testing.assert_allclose(report.learned_graph(model, X), want, rtol=1e-5)
    assert report.sensor_features(model, X).shape == (5, 3, 16)
    with pytest.raises(InputError, match="needs cases"):
        report.learned_graph(model)
