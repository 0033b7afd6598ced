"""CUDA graphs, on a GPU if there is one, and always against a stand-in that runs on the CPU."""

import random
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from klink_fast.models.hagcn import HAGCN
from klink_fast.models.hiercorrpool import HierCorrPool
from klink_fast.nn.norm import BatchNorm
from klink_fast.training import Cases, Options, Predictor, Recipe, fit, fit_many, lane
from tests.training.support import (
    CLASSES,
    CPU,
    EVERYTHING,
    LENGTH,
    SENSORS,
    arrays,
    assert_same,
    assert_same_weights,
    at_step,
    cases,
    full_run,
    interrupt,
    klink,
    plain,
    todynet,
    under_klink,
)

aten = torch.ops.aten
MODELS = [
    plain,
    klink,
    todynet,
    lambda: under_klink(todynet()),
    lambda: HierCorrPool(SENSORS, LENGTH, CLASSES),
    lambda: HAGCN(SENSORS, LENGTH, CLASSES),
]
GPU = Options(device="cuda", deterministic=True)


class Tape(TorchDispatchMode):
    """As a CUDA graph does, freezes the operators with their buffers and Python numbers."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        by_mask = operator is aten.index.Tensor and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}
        if by_mask or (waits and operator is not aten.index.Tensor):
            raise RuntimeError(f"{operator} reads from the device")
        if operator is aten.lift_fresh.default and args[0].ndim:
            raise RuntimeError("a constant is sent to the device")
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            frozen = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))
            self.calls.append((operator, torch.is_grad_enabled(), *frozen))
        return result

    def replay(self):
        for operator, grad_mode, args, kwargs, buffers in self.calls:
            with torch.set_grad_enabled(grad_mode):  # oneDNN's LSTM picks its kernel by it.
                result = operator(*args, **kwargs)
            for buffer, fresh in zip(tree_leaves(buffers), tree_leaves(result), strict=True):
                if isinstance(buffer, torch.Tensor) and buffer.data_ptr() != fresh.data_ptr():
                    buffer.copy_(fresh)


@contextmanager
def taped():
    """Lanes capture on tapes. Yields the names of the functions that were replayed."""
    replayed = []

    def record(self, function, inputs):
        with Tape() as tape:
            output = function(*inputs)

        def replay():
            replayed.append(getattr(function, "__name__", "model"))
            tape.replay()

        return lane._Graph(replay, inputs, output)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lane.Lane, "can_capture", True)
        patch.setattr(lane.Lane, "_forbid_host", lambda self: Tape())
        patch.setattr(lane.Lane, "_record", record)
        yield replayed


@pytest.mark.parametrize("build", MODELS)
def test_replayed_steps_give_the_eager_run(build):
    run = full_run(build, recipe=replace(EVERYTHING, epochs=2))
    with taped() as replayed:
        result = fit(run, CPU)
    assert_same(result, fit(run, CPU))
    # Every call of both epochs, the short batches too.
    refits = 4 * any(isinstance(module, BatchNorm) for module in result.model.modules())
    assert Counter(replayed) == Counter(step=6, _mirror=2, _measure=refits, _forward=6)


@pytest.mark.parametrize("streamed", [False, True])
def test_replayed_runs_of_windows_give_what_they_would_alone(streamed):
    series = np.random.RandomState(0).normal(size=(3, 40))
    windows = Cases(series, series[0, :17], starts=np.arange(17), length=12)
    run = full_run(lambda: plain(1), train=windows, validation=windows, watch=None)
    runs = [run, replace(run, seed=9)]
    with taped() as replayed:
        results = fit_many(runs, replace(CPU, at_once=2, stream_data=streamed))
    assert replayed.count("step") == 16
    for run, result in zip(runs, results, strict=True):
        assert_same(result, fit(run, CPU))


def test_a_resumed_run_is_captured_from_its_restored_state(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        fit(full_run(at_step(4, interrupt), folder=tmp_path), CPU)
    with taped() as replayed:
        result = fit(full_run(folder=tmp_path), replace(CPU, resume=True))
    assert replayed.count("step") == 7
    assert_same(result, fit(full_run(), CPU))


class Stubborn(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.inner, self.habit = plain(), habit
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        out = self.inner(x)
        if self.habit == "buffer":
            self.calls = self.calls + 1
            return out + 0.1 * self.calls
        if self.habit == "numpy":
            return out + np.random.rand()
        return out if out.sum() > 0 else -out


@pytest.mark.parametrize(("habit", "reason"), [("branch", "reads from"), ("buffer", "a buffer")])
def test_a_model_that_cannot_be_captured_runs_eagerly_with_the_reason(habit, reason):
    run = full_run(lambda: Stubborn(habit))
    with taped() as replayed, pytest.warns(UserWarning, match=f"Stubborn runs without.*{reason}"):
        result = fit(run, CPU)
    assert not replayed
    assert_same(result, fit(run, CPU))


@pytest.mark.parametrize("draw", [lambda: torch.rand(1), np.random.rand, random.random])
def test_random_numbers_from_the_host_are_noticed(draw):
    before = lane._host_random_state()
    assert lane._host_random_state() == before
    draw()
    assert lane._host_random_state() != before


def check_predictor(device):
    model, x = plain().to(device), torch.from_numpy(arrays(6)[0])
    predict = Predictor(model)
    for _ in range(2):
        got = np.concatenate([predict(case[None]) for case in x])
        np.testing.assert_allclose(got, model(x.to(device)).detach().cpu(), atol=1e-3)
        model.load_state_dict(plain().state_dict())
    model.double()
    np.testing.assert_allclose(predict(x[:1]), model(x[:1].to(device).double()).detach().cpu())


def test_a_predictor_replays_a_shape_that_recurs_and_follows_the_weights():
    with taped() as replayed:
        check_predictor("cpu")
    assert len(replayed) == 11


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*without CUDA graphs")
class TestOnAGpu:
    @pytest.mark.parametrize("build", MODELS)
    def test_graphs_give_the_eager_run(self, build):
        run = full_run(build)
        eager = fit(run, replace(GPU, capture=False))
        assert_same_weights(fit(run, GPU).model, eager.model, 1e-4)

    @pytest.mark.parametrize("streamed", [False, True])
    def test_runs_on_their_own_streams_give_what_they_would_alone(self, streamed):
        runs = [full_run(build, seed=seed) for build in MODELS for seed in (0, 1)]
        state = torch.cuda.get_rng_state()
        results = fit_many(runs, replace(GPU, stream_data=streamed))
        assert torch.equal(torch.cuda.get_rng_state(), state)
        for run, result in zip(runs, results, strict=True):
            assert_same(result, fit(run, GPU))

    def test_a_resumed_run_equals_an_unbroken_one(self, tmp_path):
        def stop_in_the_first_epoch(prediction, y):
            interrupt()
            return {}

        run = full_run(folder=tmp_path, watch=None)
        with pytest.raises(KeyboardInterrupt):
            fit(replace(run, metrics=stop_in_the_first_epoch), GPU)
        resumed = fit(run, replace(GPU, resume=True))
        assert_same_weights(resumed.model, fit(replace(run, folder=None), GPU).model)

    def test_bfloat16_learns(self):
        recipe = Recipe(epochs=10, rate=1e-2, precision="bfloat16")
        result = fit(full_run(train=cases(90), watch=cases(60, 2), recipe=recipe), GPU)
        assert result.history[-1]["watch_accuracy"] > 0.85

    @pytest.mark.parametrize("habit", ["branch", "buffer", "numpy"])
    def test_a_model_that_cannot_be_captured_still_trains(self, habit):
        with pytest.warns(UserWarning, match="Stubborn runs without"):
            assert len(fit(full_run(lambda: Stubborn(habit)), GPU).history) == 4
        assert torch.rand(2, device="cuda").isfinite().all()

    def test_predictor(self):
        check_predictor("cuda")
