import pytest

from klink_fast.nn import reordered, todynet


@pytest.fixture
def force(monkeypatch):
    """Make small inputs take the paths of large ones."""

    def force(pool_first=True, nodes_last=True):
        monkeypatch.setattr(todynet, "_WIDE", 0 if nodes_last else 10**9)
        monkeypatch.setattr(todynet, "_FEW_NODES", 0)
        for kind in todynet._WORTH_REORDERING:
            monkeypatch.setitem(todynet._WORTH_REORDERING, kind, -1)

        def pools_first(size, layer):
            fits = 0 < layer.filters.shape[2] - 1 < size[2]
            return pool_first and layer.taps is not None and fits

        monkeypatch.setattr(reordered, "pools_first", pools_first)

    return force
