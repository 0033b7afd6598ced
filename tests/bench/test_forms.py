import pytest
import torch

from benchmarks import forms
from klink_fast.data import demo_data


@pytest.fixture
def data(monkeypatch):
    """BasicMotions, for one epoch and with no language model."""
    plan = forms.default_plan
    monkeypatch.setattr(forms, "default_plan", lambda *facts: plan(*facts).but({"epochs": 1}))
    monkeypatch.setattr(
        "klink_fast.knowledge.features.encode", lambda texts, *_, **__: torch.randn(len(texts), 32)
    )
    return demo_data()[0]


def test_every_sensor_gets_its_edges_and_they_train():
    model = forms.PerSensor(7, 20, 2, width=4, widths=[4], kernel_sizes=[3])
    graph = model.graph()
    assert ((graph != 0).sum(2) == forms.EDGES).all()
    assert not graph.diagonal(dim1=1, dim2=2).any()
    model(torch.randn(2, 7, 20)).square().sum().backward()
    assert model.ends.grad.any()


@pytest.mark.parametrize("question", [forms.graph_forms, forms.knowledge_forms])
def test_each_form_gets_a_full_row(data, question):
    chosen = question(data)
    _, _, first, *others = forms.compare(chosen, data, 0.5, 2).splitlines()
    assert [row.split(" | ")[0] for row in (first, *others)] == [f"| {name}" for name in chosen]
    assert all("±" in row and "nan" not in row and "|  |" not in row for row in others)
