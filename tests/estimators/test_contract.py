"""What all four estimators promise."""

import pickle
import warnings

import numpy as np
import pytest
import torch
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import (
    check_no_attributes_set_in_init,
    check_parameters_default_constructible,
)

from klink_fast import load
from klink_fast.data import Dataset
from klink_fast.errors import InputError
from tests.estimators.support import classifies, easy, engines, outputs, same_weights, tiny


def test_learns_in_the_users_own_terms(kind, model):
    X, y = easy(kind, seed=1)
    assert model.score(X, y) > 0.8
    assert model.predict(X).shape == y.shape
    if classifies(kind):
        assert model.predict(X).dtype == y.dtype
        assert list(model.classes_) == ["Walk fast", "rest"]
        np.testing.assert_allclose(model.predict_proba(X).sum(1), 1, rtol=1e-12)
        assert model.evaluate(X, y).keys() == {"accuracy", "macro_f1"}
    else:
        rmse = np.sqrt(np.mean((model.predict(X) - y) ** 2))
        assert model.evaluate(X, y)["rmse"] == pytest.approx(rmse)


def test_follows_scikit_learns_conventions(kind):
    check_parameters_default_constructible(kind.__name__, kind())
    check_no_attributes_set_in_init(kind.__name__, kind())
    assert (is_classifier(kind()), is_regressor(kind())) == (classifies(kind), not classifies(kind))
    assert repr(kind(epochs=3)) == f"{kind.__name__}(epochs=3)"


def test_a_clone_is_unfitted(kind, model, tmp_path):
    twin, X = clone(model), easy(kind)[0]
    assert twin.get_params() == model.get_params()
    for call in (lambda: twin.predict(X), lambda: twin.transform(X), lambda: twin.save(tmp_path)):
        with pytest.raises(NotFittedError, match="call fit first"):
            call()


def test_survives_pickle_and_saving(kind, model, tmp_path):
    X = easy(kind)[0]
    model.save(tmp_path)
    for twin in (pickle.loads(pickle.dumps(model)), load(tmp_path, "cpu")):
        assert type(twin) is kind
        assert twin.get_params() == model.get_params()
        assert twin.settings_ == model.settings_
        assert twin.history_["loss"].equals(model.history_["loss"])
        np.testing.assert_array_equal(outputs(twin, X), outputs(model, X))
        np.testing.assert_array_equal(twin.predict(X), model.predict(X), strict=True)


def test_a_case_does_not_depend_on_its_neighbours(kind, model):
    case = easy(kind)[0][0]
    case[1, 4] = np.nan
    alone = outputs(model, case[None])[0]
    np.testing.assert_allclose(outputs(model, np.stack([case, case * 1000]))[0], alone, rtol=1e-5)
    with pytest.warns(UserWarning, match="cases of 36 steps"):
        np.testing.assert_allclose(outputs(model, [case, np.tile(case, 3)])[0], alone, rtol=1e-5)


def test_every_form_of_input_gives_one_answer(kind, model):
    X = easy(kind)[0]
    frozen = np.asfortranarray(X)
    frozen.flags.writeable = False
    for form in (list(X), X.tolist(), X.astype(float), torch.tensor(X), frozen, Dataset(X)):
        np.testing.assert_array_equal(outputs(model, form), outputs(model, X))


def test_fit_repeats_and_leaves_its_inputs_and_the_generators_alone(kind):
    X, y = easy(kind)
    X[0, 0, 3] = np.nan
    before, torch_state, numpy_state = X.copy(), torch.get_rng_state(), np.random.get_state()[1]
    first, second, other = (tiny(kind, random_state=seed).fit(X, y) for seed in (3, 3, 4))
    assert same_weights(first, second)
    assert not same_weights(first, other)
    np.testing.assert_array_equal(X, before)
    assert torch.equal(torch.get_rng_state(), torch_state)
    np.testing.assert_array_equal(np.random.get_state()[1], numpy_state)


def test_watched_labels_do_not_reach_the_weights(kind):
    (X, y), (X_test, y_test) = easy(kind), easy(kind, seed=1)
    plain = tiny(kind, epochs=2).fit(X, y)
    watched = tiny(kind, epochs=2).fit(X, y, watch=(X_test * 7, np.roll(y_test, 1)))
    assert same_weights(plain, watched)
    assert watched.history_["watch_loss"].notna().all()


def test_takes_unequal_lengths_gaps_and_constant_sensors(kind):
    X, y = easy(kind)
    X[:, 1], X[2, 0], X[3, 2, 2:5] = 7, np.nan, np.nan
    cases = [case[:, : 5 + i % 8] for i, case in enumerate(X)]
    model = tiny(kind).fit(cases, y)
    with warnings.catch_warnings(action="error"):
        assert np.isfinite(outputs(model, [*cases, np.tile(X[0], 2), X[0, :, :1]])).all()


def test_takes_one_sensor_as_a_matrix(kind):
    X, y = easy(kind)
    model = tiny(kind).fit(X[:, 0], y)
    np.testing.assert_array_equal(outputs(model, X[:, 0]), outputs(model, X[:, :1]))


def test_sensors_are_matched_by_name(kind):
    X, y = easy(kind)
    model = tiny(kind).fit(Dataset(X, y, ["a", "b", "c"]))
    shuffled = Dataset(X[:, [2, 0, 0, 1]], y, ["c", "a", "spare", "b"])
    np.testing.assert_array_equal(outputs(model, shuffled), outputs(model, X))
    assert model.score(shuffled) == model.score(X, y)
    with pytest.raises(InputError, match=r"lacks 1 of the sensors.*'c'"):
        model.predict(Dataset(X, y, ["a", "b", "d"]))


def test_bad_input_is_named(kind, model):
    X, y = easy(kind)
    with pytest.raises(InputError, match="X has 2 sensors, but this model was fitted on 3"):
        model.predict(X[:, :2])
    with pytest.raises(InputError, match="one value for each of the 24 cases"):
        tiny(kind).fit(X, y[:-1])
    X[5, 2, 7] = -np.inf
    for call in (model.predict, lambda X: tiny(kind).fit(X, y)):
        with pytest.raises(InputError, match="-inf in case 5, sensor 2"):
            call(X)


def test_a_failed_fit_keeps_the_earlier_model(kind):
    X, y = easy(kind)
    model = tiny(kind).fit(X, y)
    before = outputs(model, X)
    with pytest.raises(InputError, match="no option 'depth'"):
        model.set_params(backbone_options={"depth": 2}).fit(X * 2, y)
    np.testing.assert_array_equal(outputs(model, X), before)


def test_works_in_a_grid_search_over_a_pipeline(kind):
    X, y = easy(kind)
    pipeline = make_pipeline(FunctionTransformer(np.negative), tiny(kind))
    name = f"{kind.__name__.lower()}__epochs"
    search = GridSearchCV(pipeline, {name: np.array([1, 2])}, cv=2, error_score="raise").fit(X, y)
    assert np.isfinite(search.cv_results_["mean_test_score"]).all()
    assert len(search.best_estimator_[-1].history_) == search.best_params_[name]


def test_cross_validates_over_windows(kind):
    X, life, engine = engines()
    y = life > 8 if classifies(kind) else life
    estimator = tiny(kind, batch_size=64)
    scores = cross_val_score(estimator, X, y, groups=engine, cv=GroupKFold(2), error_score="raise")
    assert np.isfinite(scores).all()


def test_transform_gives_features_that_tell_the_cases_apart(kind, model):
    X, y = easy(kind)
    features = model.transform(X)
    assert features.shape[0] == len(X)
    assert LogisticRegression(C=100).fit(features, y == y[0]).score(features, y == y[0]) > 0.9
    pipeline = make_pipeline(tiny(kind), LogisticRegression()).fit(X, y)
    assert set(pipeline.predict(X)) <= set(y)
