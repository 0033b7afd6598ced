"""Cards and machines on which something cannot run: the library goes on, and says why."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from klink_fast.errors import UnavailableError
from klink_fast.ops import backends
from klink_fast.training import Predictor, choose_device, fit
from tests.training.support import CPU, arrays, assert_same, full_run, plain

CARD = torch.device("cuda", 0)


@pytest.fixture
def card(monkeypatch):
    """`card(major, minor)` makes PyTorch see one such GPU."""

    def plug_in(*capability):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "device", lambda device: nullcontext())
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)

    monkeypatch.setattr(backends, "_obstacles", {})
    return plug_in


@pytest.mark.parametrize(
    ("built", "capability", "runs"),
    [
        ("sm_75 sm_80 sm_86 sm_90 sm_100 sm_120", (6, 1), False),
        ("sm_75 sm_80 sm_86 sm_90 sm_100 sm_120", (7, 0), False),
        ("sm_75 sm_80 sm_86 sm_90 sm_100 sm_120", (8, 9), True),
        ("sm_75 sm_80 sm_86 sm_90 sm_100 sm_120", (12, 1), True),
        ("sm_50 sm_80 sm_90a", (12, 0), False),
        ("sm_50 sm_80 sm_90a compute_90", (12, 0), True),
        ("gfx90a gfx942", (9, 4), True),
    ],
)
def test_a_card_that_pytorch_has_no_kernels_for(card, monkeypatch, built, capability, runs):
    card(*capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)
    if runs:
        assert choose_device() == choose_device("cuda") == CARD
        return
    with pytest.warns(UserWarning, match="The CPU is used.*no kernels"):
        assert choose_device() == torch.device("cpu")
    with pytest.raises(UnavailableError, match="no kernels"):
        choose_device("cuda")


@pytest.mark.triton
@pytest.mark.parametrize(
    ("capability", "hip", "reason"),
    [((7, 5), None, "has 7.5"), ((9, 4), "7.0", "ROCm"), ((9, 0), None, "find C compiler")],
)
def test_a_gpu_without_triton_says_so_once(card, monkeypatch, caplog, capability, hip, reason):
    import triton

    from klink_fast.kernels import common

    def fail(device):
        raise RuntimeError("Failed to find C compiler.")

    card(*capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(common, "try_launch", fail)
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = False
        for _ in range(2):
            assert reason in backends.triton_obstacle(CARD)
    assert len(caplog.messages) == 1
    assert reason in caplog.text


def test_the_callers_autocast_changes_neither_a_fit_nor_a_prediction():
    predict, x = Predictor(plain()), arrays(4)[0]
    with torch.autocast("cpu", torch.bfloat16):
        result, prediction = fit(full_run(), CPU), predict(x)
    assert_same(result, fit(full_run(), CPU))
    np.testing.assert_array_equal(prediction, predict(x))
