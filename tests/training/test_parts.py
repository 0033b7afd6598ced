import json
import math
import pickle
from dataclasses import asdict

import numpy as np
import pytest
import sklearn.metrics
import torch
from hypothesis import given
from hypothesis import strategies as st

from klink_fast.errors import InputError
from klink_fast.training import KLINK_PAPER, TODYNET_PAPER, Cases, Predictor, Recipe, metrics
from klink_fast.training.augment import augment, augment_step
from tests.training.support import EVERYTHING, arrays, klink, plain, with_room_for


def test_a_recipe_survives_json_even_from_numpy_values():
    from_grid = Recipe(epochs=np.int64(3), rate=np.float32(0.5), decoupled=np.False_)
    for recipe in (EVERYTHING, TODYNET_PAPER, KLINK_PAPER, from_grid):
        assert Recipe(**json.loads(json.dumps(asdict(recipe)))) == recipe


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("epochs", 0),
        ("epochs", 2.5),
        ("batch_size", None),
        ("rate", math.nan),
        ("rate", "1e-3"),
        ("averaging", 1),
        ("noise", -1),
        ("patience", True),
        ("schedule", "linear"),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(InputError, match=f"{name} is {value!r}, but must be"):
        Recipe(**{name: value})


@given(st.integers(1, 500), st.floats(0, 0.99))
def test_the_cosine_rises_to_the_rate_then_falls_and_wastes_no_step(steps, warmup):
    rates = np.array([Recipe(warmup=warmup).rate_at(step, steps) for step in range(steps)])
    peak = int(warmup * steps)
    assert rates[peak] == 1e-3
    assert (rates > 0).all()
    assert (np.diff(rates[: peak + 1]) > 0).all()
    assert (np.diff(rates[peak:]) < 0).all()


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("bcd")), min_size=1))
def test_class_metrics_equal_scikit_learns(pairs):
    y, predicted = zip(*pairs, strict=True)
    assert metrics.accuracy(y, predicted) == sklearn.metrics.accuracy_score(y, predicted)
    want = sklearn.metrics.f1_score(y, predicted, average="macro")
    assert metrics.macro_f1(y, predicted) == pytest.approx(want)


def test_remaining_life_metrics():
    y, predicted = np.array([50, 50, 7], np.uint8), np.array([[37], [70], [7]], np.uint8)
    assert metrics.rmse(y, predicted) == pytest.approx(math.sqrt((13**2 + 20**2) / 3))
    assert metrics.cmapss_score(y, predicted) == pytest.approx(math.e - 1 + math.e**2 - 1)
    with pytest.raises(InputError, match="3 values and predicted 1"):
        metrics.rmse(y, [1])


def test_each_augmentation_does_what_it_says():
    ramp = torch.arange(40.0).expand(500, 2, 40)
    assert augment(ramp, Recipe()) is ramp
    assert (augment(ramp, Recipe(noise=0.3)) - ramp).std() == pytest.approx(0.3, rel=0.05)

    gains = augment(ramp, Recipe(gain=0.2))[..., 1:] / ramp[..., 1:]
    assert gains.std(2).max() < 1e-6
    assert gains.std() == pytest.approx(0.2, rel=0.1)

    dropped = augment(ramp, Recipe(sensor_dropout=0.25)).sum(2)
    assert set(dropped.unique().tolist()) == {0, 780}
    assert (dropped == 0).float().mean() == pytest.approx(0.25, abs=0.05)

    shifted = augment(ramp, Recipe(shift=0.1))
    moves = shifted[:, :1, 20:21] - 20
    assert moves.unique().tolist() == list(range(-4, 5))
    assert torch.equal(shifted, (ramp + moves).clamp(0, 39))

    slopes = augment(ramp, Recipe(crop=0.5)).diff()
    assert slopes.std(2).max() < 1e-4
    assert 0.5 <= slopes.min() < 0.52
    assert 0.98 < slopes.max() <= 1.0001


@pytest.mark.parametrize("first", [0, 10**7])
def test_whole_batches_are_spared_evenly_at_every_place_in_an_epoch(first):
    x, recipe = torch.zeros(4, 2, 5), Recipe(noise=1, unaugmented=1 / 3)
    steps = torch.arange(first, first + 360, dtype=torch.float32)
    same = torch.stack([augment_step(x, recipe, step) == x for step in steps]).flatten(1)
    assert torch.equal(same.all(1), same.any(1))
    for batches in (1, 2, 3, 6):
        shares = same[:, 0].view(-1, batches).float().mean(0)
        assert shares.tolist() == pytest.approx([1 / 3] * batches, abs=0.05)
    assert not any(torch.equal(augment_step(x, Recipe(noise=1), step), x) for step in steps)


@given(st.integers(1, 9), st.floats(0, 0.99), st.floats(0, 0.99))
def test_resampling_stays_inside_the_readings(length, shift, crop):
    x = torch.randn(4, 2, length)
    out = augment(x, Recipe(shift=shift, crop=crop))
    assert (out >= x.amin(2, True) - 1e-6).all()
    assert (out <= x.amax(2, True) + 1e-6).all()


@pytest.mark.parametrize("batch_size", [None, 1, 4])
def test_predictions_are_the_models_for_any_kind_of_input(batch_size):
    model, x = plain(), arrays(9)[0]
    predict = Predictor(model, batch_size=batch_size)
    want = model(torch.from_numpy(x)).detach().numpy()
    read_only = x.copy()
    read_only.flags.writeable = False
    windows = Cases(np.concatenate(x, 1), starts=np.arange(9) * 12, length=12)
    model.train()
    for form in (x, x.astype(np.float64), x.tolist(), torch.from_numpy(x), read_only, windows):
        np.testing.assert_allclose(predict(form), want, atol=1e-6)
    np.testing.assert_allclose(predict(x[::-1]), want[::-1], atol=1e-6)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(predict))(x), want, atol=1e-6)
    model.double()
    assert predict(x).dtype == np.float64


def test_a_predictor_calls_the_method_named():
    backbone, x = klink().backbone, torch.from_numpy(arrays(4)[0])
    np.testing.assert_array_equal(Predictor(backbone, "embed")(x), backbone.embed(x).detach())


def test_a_predictor_shrinks_its_batches_to_fit():
    assert Predictor(with_room_for(3)())(arrays(20)[0]).shape == (20, 3)
