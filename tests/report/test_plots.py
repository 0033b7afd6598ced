import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from klink_fast import report
from klink_fast.errors import InputError
from klink_fast.report.drawing import short, to_svg
from klink_fast.report.graphs import MOST_NAMED, strongest_edges

AWKWARD = ["_lead", "$5 or $6", r"$\frac{", "<b>&amp;", "温度", "a\x00b"]
RANDOM = np.random.default_rng(0)


def texts(figure):
    """What a browser shows, which also proves that the SVG is well-formed."""
    root = ElementTree.fromstring(to_svg(figure))
    return [node.text for node in root.iter("{http://www.w3.org/2000/svg}text")]


def test_history_has_a_line_for_each_member_and_split():
    rows = {"member": [0, 0, 1, 1], "epoch": [1, 2, 1, 2], "added_loss": 0.0}
    history = pd.DataFrame(rows | {"loss": [4, 3, 2, 1], "validation_loss": [8, 7, 6, 5]})
    (axes,) = report.plot_history(history).axes
    assert [list(line.get_ydata()) for line in axes.lines] == [[4, 3], [2, 1], [8, 7], [6, 5]]


def test_confusion_rows_are_the_true_classes():
    figure = report.plot_confusion(["a", "a", "a", "b"], ["a", "c", "c", "b"])
    shares = figure.axes[0].images[0].get_array()
    np.testing.assert_allclose(shares, [[1 / 3, 0, 2 / 3], [0, 1, 0], [0, 0, 0]])


def test_many_predictions_make_a_small_picture():
    y = RANDOM.normal(size=50_000)
    figure = report.plot_predictions(y, y + RANDOM.normal(size=len(y)))
    assert figure.axes[0].collections[0].get_array().sum() == len(y)
    assert len(to_svg(figure)) < 300_000


def test_a_wide_graph_keeps_a_lone_edge_and_names_its_ends():
    graph = np.eye(1000)
    graph[901, 17] = -0.5
    figure = report.plot_graphs({"Learned": graph}, [f"s{i}" for i in range(1000)])
    named, whole = figure.axes
    labels = [label.get_text() for label in named.get_yticklabels()]
    assert len(labels) == MOST_NAMED
    assert named.images[0].get_array()[labels.index("s901 · 902"), labels.index("s17 · 18")] == -0.5
    assert whole.images[0].get_array().sum() == -0.5
    assert graph[0, 0] == 1


@given(st.integers(1, 9), st.integers(1, 20), st.integers(0, 99))
def test_strongest_edges_are_those_of_a_full_sort(sensors, most, seed):
    graph = np.random.default_rng(seed).integers(-3, 4, (sensors, sensors))
    edges = strongest_edges(graph, most)
    others = np.abs(graph[~np.eye(sensors, dtype=bool)])
    assert [abs(weight) for *_, weight in edges] == sorted(others[others > 0])[::-1][:most]
    assert all(i != j and graph[i, j] == weight for i, j, weight in edges)


@pytest.mark.parametrize(
    "draw",
    [
        lambda names: report.plot_confusion(names, names),
        lambda names: report.plot_graphs({"$": np.ones((6, 6))}, names),
        lambda names: report.plot_case_map(np.eye(6), names),
        lambda names: report.plot_case_heatmap(np.eye(6), names),
        lambda names: report.plot_sensor_map({"$a$": np.eye(6)[None]}, names),
        lambda names: report.plot_sensor_heatmap({"$a$": np.eye(6)[None]}, names),
    ],
)
def test_names_stay_text(draw, recwarn):
    shown = "\n".join(filter(None, texts(draw(AWKWARD))))
    for name in [*AWKWARD[:-1], r"a\x00b"]:
        assert name in shown
    assert not recwarn.list


@settings(max_examples=6)
@given(st.text(min_size=1, max_size=80))
@example("\ud800\ufffe]]>\\$")
def test_any_label_gives_valid_svg(name):
    label = f"x{name}x"
    assert short(label) in texts(report.plot_case_map(np.ones((1, 1)), [label]))


def test_tsne_keeps_clusters_apart_and_names_many_classes():
    y = np.arange(60) % 15
    figure = report.plot_case_map(10 * np.eye(15)[y] + RANDOM.normal(size=(60, 15)) / 10, y)
    places = np.asarray(figure.axes[0].collections[0].get_offsets())
    distances = np.linalg.norm(places[:, None] - places, axis=2) + 1e9 * np.eye(60)
    assert (y[distances.argmin(1)] == y).all()
    assert len(figure.axes[0].texts) >= 8


def test_equal_features_are_drawn_without_tsne():
    assert "too few" in report.plot_case_map(np.zeros((40, 3))).axes[0].get_xlabel()
    assert not report.plot_case_heatmap(np.ones((40, 3))).axes[0].images[0].get_array().any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: report.plot_confusion([1], [1, 2]), "one value a case"),
        (lambda: report.plot_graphs({"a": np.ones((2, 3, 3))}), "one slot's"),
        (lambda: report.plot_graphs({"a": np.eye(2), "b": np.eye(3)}), "one size"),
        (lambda: report.plot_graphs({"a": np.eye(2)}, ["x"]), "1 names"),
        (lambda: report.plot_case_map(np.full((3, 2), np.nan)), "finite"),
        (lambda: report.plot_case_map(np.eye(3), [1]), "each of 3 cases"),
        (lambda: report.plot_history(pd.DataFrame({"a": [1]})), "history_"),
    ],
)
def test_wrong_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_pyplot_is_never_imported():
    code = (
        "import sys; from klink_fast.report import plot_confusion, drawing;"
        "drawing.to_svg(plot_confusion([1], [1])); sys.exit('matplotlib.pyplot' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
