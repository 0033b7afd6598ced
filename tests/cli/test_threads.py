import os
import sys
from unittest import mock

import pytest

from klink_fast.cli import main


@pytest.mark.skipif(sys.platform != "linux", reason="needs GNU OpenMP")
@pytest.mark.parametrize(
    ("command", "load", "settings", "spins"),
    [
        ("train", 1.0, {}, "3000"),
        ("train", 0.1, {}, None),
        ("train", 1.0, {"GOMP_SPINCOUNT": "7"}, "7"),
        ("train", 1.0, {"OMP_WAIT_POLICY": "ACTIVE"}, None),
        ("bench", 1.0, {}, None),
    ],
)
def test_threads_sleep_sooner_on_a_busy_machine(monkeypatch, command, load, settings, spins):
    monkeypatch.setattr(os, "getloadavg", lambda: (load, 0, 0))
    with mock.patch.dict(os.environ, settings, clear=True):
        with pytest.raises(SystemExit):
            main([command, "--help"])
        assert os.environ.get("GOMP_SPINCOUNT") == spins
