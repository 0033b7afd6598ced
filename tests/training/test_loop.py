import io
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from klink_fast.errors import InputError, UnavailableError
from klink_fast.training import Cases, DivergedError, Options, Recipe, Run, fit, fit_many
from klink_fast.training.trainer import batch_sizes
from tests.training.support import (
    CPU,
    EVERYTHING,
    arrays,
    assert_same,
    assert_same_weights,
    at_step,
    cases,
    full_run,
    klink,
    plain,
    with_room_for,
)


def ordinary_loop(run, after_step=lambda model: None):
    """The run as anyone would write it, on the trainer's order of cases."""
    recipe, data = run.recipe, run.train
    torch.manual_seed(run.seed)
    model = run.build()
    kind = torch.optim.AdamW if recipe.decoupled else torch.optim.Adam
    optimiser = kind(model.parameters(), weight_decay=recipe.weight_decay)
    steps, step = recipe.epochs * -(-len(data) // recipe.batch_size), 0
    for epoch in range(1, recipe.epochs + 1):
        order = np.random.default_rng([run.seed, epoch]).permutation(len(data))
        for index in torch.from_numpy(order).split(recipe.batch_size):
            optimiser.param_groups[0]["lr"] = float(np.float32(recipe.rate_at(step, steps)))
            prediction, y = model(data.x[index].double()), data.y[index]
            if data.classes:
                loss = F.cross_entropy(prediction, y, label_smoothing=recipe.label_smoothing)
            else:
                loss = F.mse_loss(prediction, y)
            optimiser.zero_grad()
            loss.backward()
            if recipe.clip:
                nn.utils.clip_grad_norm_(model.parameters(), recipe.clip)
            optimiser.step()
            after_step(model)
            step += 1
    return model


def exact(outputs=3):
    return lambda: plain(outputs, dropout=0.0).double()


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe(epochs=3, batch_size=8, weight_decay=0.1, warmup=0.3, label_smoothing=0.1),
        Recipe(epochs=3, batch_size=8, weight_decay=0.1, decoupled=False, schedule="constant"),
        Recipe(epochs=3, batch_size=50, clip=0.01),
    ],
)
def test_it_gives_the_weights_of_an_ordinary_loop(recipe):
    run = Run(exact(), cases(21), recipe, seed=5)
    assert_same_weights(fit(run, CPU).model, ordinary_loop(run), 1e-10)


@pytest.mark.parametrize("targets", [(), (1,), (2,)])
def test_regression_gives_the_weights_of_an_ordinary_loop(targets):
    data = Cases(arrays(21)[0], np.random.RandomState(0).normal(size=(21, *targets)))
    run = Run(exact(data.y.shape[1]), data, Recipe(epochs=2, select="last"), validation=data)
    result = fit(run, CPU)
    assert_same_weights(result.model, ordinary_loop(run), 1e-10)
    errors = result.model(data.x.double()) - data.y
    assert result.history[-1]["validation_rmse"] == pytest.approx(
        errors.square().mean().sqrt().item()
    )


@pytest.mark.parametrize("precision", ["auto", "bfloat16"])
def test_it_learns(precision):
    recipe = replace(EVERYTHING, epochs=10, precision=precision)
    dtypes = set()

    def build():
        model = plain()
        model.register_forward_hook(lambda m, _, out: dtypes.add((m.training, out.dtype)))
        return model

    result = fit(Run(build, cases(90), recipe, watch=cases(60, 1)), CPU)
    assert result.history[-1]["watch_accuracy"] > 0.9
    trained_in = torch.bfloat16 if precision == "bfloat16" else torch.float32
    assert dtypes == {(True, trained_in), (False, torch.float32)}
    assert not result.model.training


def test_windows_and_streamed_cases_give_what_cut_resident_ones_do():
    series = np.random.RandomState(0).normal(size=(3, 60)).astype(np.float32)
    starts = np.array([48, 0, *range(1, 40, 2)])
    cut, y = np.stack([series[:, s : s + 12] for s in starts]), starts % 3
    want = fit(full_run(train=Cases(cut, y), validation=Cases(cut, y)), CPU)
    windows = Cases(series, y, starts=starts, length=12)
    for streamed in (False, True):
        options = replace(CPU, stream_data=streamed)
        assert_same(fit(full_run(train=windows, validation=windows), options), want)


@given(st.integers(1, 300), st.integers(1, 40), st.integers(1, 4))
def test_batches_cover_each_case_once_and_none_is_too_small(count, size, processes):
    if min(count, size) < processes:
        with pytest.raises(InputError, match="needs one"):
            batch_sizes(count, size, processes)
        return
    *others, last = batch_sizes(count, size, processes)
    assert sum(others) + last == count
    assert set(others) <= {size}
    assert min(count, size, max(2, processes)) <= last < size + max(2, processes)


def test_a_last_batch_of_one_case_does_not_break_batch_norm():
    result = fit(Run(plain, cases(17), Recipe(epochs=1, batch_size=8)), CPU)
    assert result.model[6].num_batches_tracked == 2


class Idle(nn.Module):
    """Has parameters whose gradient is zero, none, or comes from its penalty alone."""

    def __init__(self):
        super().__init__()
        self.inner = plain()
        for name in ("spared", "decayed", "unused", "penalised"):
            setattr(self, name, nn.Parameter(torch.ones(())))

    def no_weight_decay(self):
        return {"spared", "penalised"}

    def forward_with_penalty(self, x):
        return self.inner(x) + 0 * (self.spared + self.decayed), None, self.penalised.square()


@pytest.mark.parametrize("decoupled", [True, False])
def test_decay_spares_what_the_model_names_and_its_penalty_is_learned(decoupled):
    recipe = Recipe(epochs=2, weight_decay=0.5, decoupled=decoupled)
    result = fit(Run(Idle, cases(16), recipe), CPU)
    assert result.model.spared == result.model.unused == 1
    assert result.model.decayed < 1
    assert result.model.penalised < 1
    assert result.history[0]["added_loss"] == 1


def test_klink_trains_its_heads_and_needs_label_indices():
    torch.manual_seed(3)
    before = klink().readout.summaries
    result = fit(full_run(klink, recipe=Recipe(epochs=1)), CPU)
    assert result.history[0]["added_loss"] > 0
    assert 0 < (result.model.readout.summaries - before).abs().max() < 0.01
    with pytest.raises(InputError, match="label_index"):
        fit(Run(klink, Cases(*arrays(9))), CPU)


def test_averaged_weights_come_with_their_own_statistics():
    run = Run(exact(), cases(24), Recipe(epochs=4, batch_size=8, rate=0.05, averaging=0.25))
    weights = []
    ordinary_loop(run, lambda model: weights.append(model[0].weight.detach().clone()))
    average = weights[0]
    for step, weight in enumerate(weights, 1):
        average = average.lerp(weight, min(1, 4 / step))
    model = fit(run, CPU).model
    torch.testing.assert_close(model[0].weight, average)
    features = F.conv1d(run.train.x.double(), average)
    torch.testing.assert_close(model[1].running_mean, features.mean((0, 2)))
    torch.testing.assert_close(model[1].running_var, features.var((0, 2)), rtol=0.1, atol=0)
    assert model[1].momentum == 0.1


def overfitting(**changes):
    x, y = arrays(20, 1)
    y[::3] = 1
    recipe = Recipe(epochs=30, batch_size=8, rate=0.02, schedule="constant")
    return Run(plain, cases(21), replace(recipe, **changes), validation=Cases(x, y))


def test_the_best_epoch_is_kept_and_patience_stops_the_run():
    result = fit(overfitting(patience=3), CPU)
    losses = [row["validation_loss"] for row in result.history]
    assert result.epoch == np.argmin(losses) + 1 == len(losses) - 3 < 27
    shorter = fit(replace(overfitting(epochs=result.epoch), validation=None), CPU)
    assert_same_weights(result.model, shorter.model)


def test_selection_by_accuracy_or_of_the_last_epoch():
    result = fit(overfitting(select="accuracy"), CPU)
    best = max(result.history, key=lambda r: (r["validation_accuracy"], -r["validation_loss"]))
    assert result.epoch == best["epoch"] < 30
    assert fit(overfitting(select="last"), CPU).epoch == 30


class Meddler(nn.Module):
    """Draws random numbers, and remembers its input, even in evaluation."""

    def __init__(self):
        super().__init__()
        self.inner = plain()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += x.mean()
        return self.inner(x + 0.01 * torch.randn_like(x) + 0.01 * self.seen)


@pytest.mark.parametrize("changes", [{}, {"validation": None, "recipe": Recipe(epochs=3)}])
def test_watched_cases_cannot_influence_the_weights(changes):
    x, y = arrays(30, 7)
    want = fit(full_run(Meddler, watch=None, **changes), CPU)
    for watch in (cases(7), Cases(x * np.nan, y[::-1])):
        result = fit(full_run(Meddler, watch=watch, **changes), CPU)
        assert_same_weights(result.model, want.model)
        assert "watch_accuracy" in result.history[0]


def test_the_callers_metrics_replace_the_usual():
    run = full_run(metrics=lambda prediction, y: {"cases": len(y), "width": prediction.shape[1]})
    row = fit(run, CPU).history[0]
    assert (row["validation_cases"], row["watch_cases"], row["watch_width"]) == (10, 7, 3)
    assert "validation_macro_f1" not in row


def test_plateau_lowers_the_rate_as_pytorch_does():
    history = fit(Run(plain, cases(6), Recipe(epochs=130, schedule="plateau")), CPU).history
    optimiser = torch.optim.SGD([torch.zeros(1)], lr=1e-3)
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimiser, "max", 0.5, 50)
    for row in history:
        assert row["rate"] == optimiser.param_groups[0]["lr"]
        schedule.step(100 * row["accuracy"])
    assert history[-1]["rate"] < 1e-3


def test_each_of_many_runs_gives_what_it_would_alone():
    runs = [
        full_run(),
        full_run(seed=4),
        full_run(Meddler, recipe=Recipe(epochs=2, batch_size=5), train=cases(30)),
        overfitting(patience=2),
    ]
    together = fit_many(runs, replace(CPU, at_once=3))
    for run, result in zip(runs, together, strict=True):
        torch.rand(3)
        assert_same(result, fit(run, CPU))
    assert not torch.equal(together[0].model[0].weight, together[1].model[0].weight)


def test_the_callers_global_state_is_left_alone():
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    modes = []
    build = at_step(0, lambda: modes.append(torch.are_deterministic_algorithms_enabled()))
    with torch.no_grad():
        fit(full_run(build), replace(CPU, deterministic=True))
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (np.random.get_state()[1] == before[1]).all()
    assert random.getstate() == before[2]
    assert modes == [True]
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_nan_names_its_cause():
    x, y = arrays(21)
    x[13, 2, 5] = np.nan
    with pytest.raises(DivergedError, match=r"epoch 1.*case 13 has nan at sensor 2, time 5"):
        fit(Run(plain, Cases(x, y)), CPU)
    with pytest.raises(DivergedError, match="validation loss"):
        fit(full_run(validation=Cases(x, y)), CPU)
    x, target = arrays(21)[0], np.zeros(21, np.float32)
    with pytest.raises(DivergedError, match=r"as large as 1e\+30; scale them"):
        fit(Run(lambda: plain(1), Cases(x, target + 1e30)), CPU)
    target[4] = np.inf
    with pytest.raises(DivergedError, match="target of training case 4"):
        fit(Run(lambda: plain(1), Cases(x, target)), CPU)


def test_weights_that_turn_nan_at_the_last_step_are_not_returned():
    def build():
        model = plain()
        model[0].weight.register_hook(lambda gradient: gradient * torch.nan)
        return model

    with pytest.raises(DivergedError, match="weights are not finite"):
        fit(Run(build, cases(8), Recipe(epochs=1)), CPU)


def test_a_diverged_run_does_not_cost_the_others():
    runs = [full_run(recipe=Recipe(epochs=5, rate=1e30), validation=None), full_run()]
    with pytest.raises(DivergedError, match=r"try a rate below 1e\+30") as caught:
        fit_many(runs, replace(CPU, at_once=2))
    assert caught.value.results[0] is None
    assert_same(caught.value.results[1], fit(runs[1], CPU))


def test_out_of_memory_names_a_batch_size_that_fits(tmp_path):
    run = Run(with_room_for(9), cases(80), Recipe(epochs=1, batch_size=64), folder=tmp_path)
    with pytest.raises(UnavailableError, match=r"batches of 64 cases\. batch_size=8 fits"):
        fit(run, CPU)
    assert fit(replace(run, recipe=Recipe(epochs=1, batch_size=8)), CPU).epoch == 1
    with pytest.raises(UnavailableError, match="Not even two"):
        fit(Run(with_room_for(1), cases(8)), CPU)
    with pytest.raises(UnavailableError, match="Try batch_size=2"):
        fit(Run(at_step(0, lambda: torch.empty(2**58)), cases(8)), CPU)
    with pytest.raises(RuntimeError, match="something else"):
        fit(Run(with_room_for(1, RuntimeError("something else")), cases(8)), CPU)


def test_runs_that_do_not_fit_together_take_longer_turns(tmp_path):
    failures = [torch.OutOfMemoryError()]

    def fail_once():
        if failures:
            raise failures.pop()

    builds = [plain, at_step(5, fail_once)]
    runs = [full_run(build, folder=tmp_path / str(n)) for n, build in enumerate(builds)]
    for result in fit_many(runs, replace(CPU, at_once=2)):
        assert_same(result, fit(full_run(), CPU))
    assert not failures


def test_the_bar_shows_progress_and_time_only_when_wanted(monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr("sys.stderr", screen := io.StringIO())
    fit(full_run(), CPU)
    assert not screen.getvalue()
    fit_many([full_run(), overfitting(patience=1)], replace(CPU, progress=True))
    for part in ("2 runs", "100%", "0:00:0", "val. accuracy"):
        assert part in screen.getvalue()


X, Y = arrays(6)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Cases(X[0], Y), r"x has shape \(3, 12\)"),
        (lambda: Cases(X[:0]), "not empty"),
        (lambda: Cases(X, Y[:5]), r"y has shape \(5,\), but must be \(6,\)"),
        (lambda: Cases(X, Y - 1), "y holds -1"),
        (lambda: Cases(X, ["a"] * 6), "y must be a regular array of numbers"),
        (lambda: Cases(X[0], starts=[0, 9], length=4), "between 0 and 8"),
        (lambda: Cases(X[0], starts=[0]), "both or neither"),
        (lambda: Run(plain(), cases(6)), "build must make a new model"),
        (lambda: Run(plain, Cases(X)), "train must be Cases"),
        (lambda: Run(plain, cases(6), seed=-1), "seed is -1"),
        (lambda: Run(plain, cases(6), watch=Cases(X[:, :2], Y)), "watch has 2 sensors"),
        (lambda: Run(plain, Cases(X, Y * 1.0), Recipe(select="accuracy")), "continuous"),
        (lambda: fit(Run(plain, Cases(X, Y + 1)), CPU), "index 3, but the model has 3 outputs"),
        (lambda: fit(Run(plain, Cases(X, Y * 1.0)), CPU), "1 continuous targets"),
        (lambda: fit(Run(plain, cases(6)), Options(device="gpu")), "device is 'gpu'"),
        (lambda: Options(resume=True, overwrite=True), "choose one"),
    ],
)
def test_bad_input_is_named(attempt, message):
    with pytest.raises(InputError, match=message):
        attempt()


def test_a_missing_gpu_is_named():
    with pytest.raises(UnavailableError, match="device is 'cuda:99'"):
        fit(full_run(), Options(device="cuda:99"))
