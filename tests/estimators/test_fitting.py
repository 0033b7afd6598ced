"""Recipes, validation, ensembles, K-Link's words, checkpoints and several processes."""

import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse
import torch

from klink_fast import KLinkClassifier, KLinkRegressor, TodyNetClassifier, TodyNetRegressor, load
from klink_fast.data import Dataset, Description
from klink_fast.errors import InputError
from klink_fast.estimators import run_jobs
from klink_fast.estimators.networks import BACKBONES
from klink_fast.models.alignment import ALIGNMENTS
from klink_fast.training.trainer import Trainer
from tests.estimators.support import TINY, OwnBackbone, easy, engines, same_weights, tiny


@pytest.fixture
def prompts(monkeypatch):
    """The texts that reach the language model, which is replaced by noise."""
    seen = []

    def encode(texts, *_, **__):
        seen.extend(texts)
        return torch.randn(len(texts), 200, generator=torch.Generator().manual_seed(0))

    monkeypatch.setattr("klink_fast.knowledge.features.encode", encode)
    return seen


def test_the_papers_recipes_can_be_chosen_and_changed():
    settings = TodyNetClassifier(recipe="paper", batch_size=8).job(*easy()).settings
    assert (settings["scaling"], settings["backbone_options"]["dropout"]) == ("none", 0.5)
    training = settings["training"]
    assert (training["epochs"], training["rate"], training["batch_size"]) == (2000, 1e-4, 8)
    settings = KLinkRegressor(recipe="paper").job(*easy(KLinkRegressor)).settings
    assert (settings["scaling"], settings["training"]["epochs"]) == ("minmax", 50)


def test_more_cases_get_fewer_epochs():
    few, many = (tiny(epochs=None).job(*easy(cases=n)).plan.training for n in (100, 10_000))
    assert few.epochs > many.epochs >= 1


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"recipe": "best"}, "recipe is 'best'"),
        ({"epochs": 0}, "epochs is 0"),
        ({"learning_rate": -1}, "rate is -1"),
        ({"members": 1.5}, "members is 1.5"),
        ({"scaling": "z"}, "scaling is 'z'"),
        ({"validation_fraction": 1}, "validation_fraction is 1"),
        ({"validation_fraction": 0, "patience": 2}, "patience needs validation"),
        ({"recipe_options": {"momentum": 0.9}}, "recipe_options has 'momentum'"),
        ({"backbone_options": 3}, "must be a dictionary"),
        ({"random_state": -1}, "random_state is -1"),
        ({"device": "tpu"}, "device is 'tpu'"),
        ({"backbone": "lstm"}, "backbone is 'lstm'"),
        ({"backbone": OwnBackbone(3, 12, 2)}, "Pass its class"),
        (
            {"backbone": lambda *sizes, f: OwnBackbone(*sizes), "backbone_options": {"f": abs}},
            "Bind",
        ),
        ({"adjacency": np.eye(3)}, "needs backbone='todynet'"),
        ({"task": ["gait"]}, "must be text"),
        ({"alignment": "all"}, "alignment is 'all'"),
        ({"sensor_names": ["a", "b"]}, "2 names, but X has 3 sensors"),
        ({"sensor_names": ["a", "b", "a"]}, "'a' appears 2 times"),
        ({"label_names": {"rest": "resting"}}, "does not describe the label 'Walk fast'"),
    ],
)
def test_bad_settings_are_refused_before_training(parameters, message):
    with pytest.raises(InputError, match=message):
        tiny(KLinkClassifier, **parameters).job(*easy())


def test_held_out_engines_do_not_reach_the_scaling_or_the_weights():
    X, y, engine = engines()
    estimator = tiny(TodyNetRegressor, validation_fraction=0.3)
    held = estimator.job(X, y, groups=engine).material.validation.starts.numpy()
    first = tiny(TodyNetRegressor, validation_fraction=0.3).fit(X, y, groups=engine)
    is_held = np.isin(X.starts, held)
    assert is_held.sum() == 2 * 19
    X.series[:, X[is_held].covered()] *= 3
    second = estimator.fit(Dataset(X, np.where(is_held, 999, y), groups=engine))
    assert same_weights(first, second)
    errors = second.predict(X[is_held]) - 999
    assert second.history_["validation_rmse"][0] == pytest.approx(np.sqrt(np.mean(errors**2)), 1e-4)


def test_training_sees_a_slow_sensor_as_prediction_does():
    X, life, _ = engines()
    X.series[0, np.arange(180) % 20 > 0] = np.nan
    # Without scaling the recipe adds no noise, so neither fit may.
    model = tiny(TodyNetRegressor, recipe_options={"noise": 0.0}).fit(X, life)
    assert same_weights(model, tiny(TodyNetRegressor, scaling="none").fit(model.prepare(X), life))


def test_patience_stops_on_the_users_validation_data():
    X, y = easy()
    model = tiny(epochs=60, patience=2, learning_rate=1e-2)
    history = model.fit(X, y, validation=(X, np.roll(y, 1))).history_
    assert len(history) < 60
    assert model.settings_["kept_epochs"] == [history["validation_loss"].idxmin() + 1]
    with pytest.raises(InputError, match="validation has the label 'fly'"):
        model.fit(X, y, validation=(X[:1], ["fly"]))


def test_an_ensemble_averages_members_of_which_the_first_is_the_lone_model(tmp_path):
    X, y = easy()
    lone, ensemble = tiny().fit(X, y), tiny(members=3).fit(X, y)
    with torch.no_grad():
        x = torch.from_numpy(ensemble.prepare(X))
        each = np.stack([member(x).softmax(1) for member in ensemble.backbones_])
    np.testing.assert_allclose(each[0], lone.predict_proba(X), rtol=1e-5)
    assert not np.allclose(each[1], each[2])
    ensemble.save(tmp_path)
    np.testing.assert_allclose(load(tmp_path).predict_proba(X), each.mean(0), rtol=1e-5)
    assert ensemble.transform(X).shape[1] == 3 * lone.transform(X).shape[1]


def test_jobs_run_together_as_they_would_alone():
    together = [tiny(members=2), tiny(KLinkClassifier, random_state=5)]
    run_jobs([estimator.job(*easy()) for estimator in together])
    assert same_weights(together[1], tiny(KLinkClassifier, random_state=5).fit(*easy()))


def test_a_drawn_seed_is_recorded():
    drawn = tiny(random_state=None).fit(*easy())
    assert same_weights(drawn, tiny(random_state=drawn.settings_["seed"]).fit(*easy()))


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("kind", [KLinkClassifier, KLinkRegressor])
def test_every_backbone_trains_with_and_without_klink(kind, backbone):
    X, y = easy(kind, cases=8)
    linked, alone = (
        tiny(kind, backbone=backbone, alignment=alignment).fit(X, y)
        for alignment in ("random-vectors", "none")
    )
    assert not same_weights(linked, alone)
    assert linked.knowledge_.shape[1] == 3
    assert alone.knowledge_ is None
    assert len(linked.transform(X)) == len(linked.predict(X)) == 8


@pytest.mark.parametrize("alignment", ALIGNMENTS)
def test_every_ablation_trains(alignment, prompts):
    model = tiny(KLinkClassifier, alignment=alignment, sensor_names=list("abc")).fit(*easy(cases=8))
    assert (model.history_["added_loss"] != 0).all() == (alignment != "none")
    assert bool(prompts) == (alignment not in ("none", "random-vectors"))


def test_words_come_from_the_arguments_and_else_from_the_data(prompts, tmp_path):
    X, y = easy()
    words = Description("gait", ["hip", "knee", "toe"], {"rest": "lying", "Walk fast": "a march"})
    data = Dataset(X, y, ["c1", "c2", "c3"], description=words)
    model = tiny(KLinkClassifier, alignment="default").fit(data)
    assert {"For gait, a sensor of knee at the 3 time", "This is gait of lying"} <= set(prompts)
    assert model.sensor_names_ == ["c1", "c2", "c3"]
    model.set_params(task="sleep", sensor_names=list("xyz"), label_names=["up", "down"]).fit(data)
    assert {"For sleep, a sensor of y at the 1 time", "This is sleep of down"} <= set(prompts)

    model.save(tmp_path)
    knowledge = load(tmp_path).knowledge_
    np.testing.assert_array_equal(knowledge, model.knowledge_)
    assert knowledge.shape == (3, 3, 9)


def test_a_backbone_of_ones_own(tmp_path):
    X, y = easy()
    model = tiny(KLinkClassifier, backbone=OwnBackbone, backbone_options={"width": 5}).fit(X, y)
    assert model.transform(X).shape == (24, 15)
    model.save(tmp_path)
    with pytest.raises(InputError, match=r"OwnBackbone.*load\(folder, backbone="):
        load(tmp_path)
    again = load(tmp_path, "cpu", backbone=OwnBackbone)
    np.testing.assert_array_equal(again.predict_proba(X), model.predict_proba(X))


def test_an_adjacency_of_ones_own(tmp_path):
    X, y = easy()
    chain = np.eye(3, k=1)
    dense, sparse, other = (
        tiny(adjacency=graph).fit(X, y) for graph in (chain, scipy.sparse.csr_array(chain), chain.T)
    )
    assert same_weights(dense, sparse)
    assert not np.allclose(dense.predict_proba(X), other.predict_proba(X))
    sparse.save(tmp_path)
    np.testing.assert_array_equal(load(tmp_path, "cpu").predict_proba(X), dense.predict_proba(X))
    np.testing.assert_array_equal(load(tmp_path).adjacency, chain)


def test_an_interrupted_fit_resumes_to_the_same_weights(tmp_path, monkeypatch):
    X, y = easy()
    make, epoch = lambda: tiny(KLinkClassifier, epochs=4, members=2), Trainer._epoch

    def interrupted(trainer):
        if len(trainer.progress.history) == 2:
            trainer._save()
            raise KeyboardInterrupt
        return epoch(trainer)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_epoch", interrupted)
        with pytest.raises(KeyboardInterrupt):
            make().fit(X, y, folder=tmp_path)
    with pytest.raises(InputError, match="already holds a run"):
        make().fit(X, y, folder=tmp_path)
    with pytest.raises(InputError, match="holds another run"):
        make().set_params(alignment="none").fit(X, y, folder=tmp_path, resume=True)
    assert same_weights(make().fit(X, y, folder=tmp_path, resume=True), make().fit(X, y))


def test_two_processes_under_torchrun_give_the_model_of_one(tmp_path):
    X, y = easy()
    np.savez(tmp_path / "data.npz", X=X, y=y)
    options = TINY["todynet"] | {"dropout": 0}
    launch = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    launch += " --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    train = "-m klink_fast train data.npz --epochs 2 --members 1 --device cpu --out run"
    flags = [f"--backbone-option={name}={value}" for name, value in options.items()]
    # Each process draws its own augmentations, as it does its own dropout.
    plain = {"crop": 0, "shift": 0, "gain": 0}
    flags += [f"--recipe-option={name}={value}" for name, value in plain.items()]
    command = [sys.executable, *launch.split(), *train.split(), *flags]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Saved in") == 1
    alone = tiny(epochs=2, backbone_options=options, recipe_options=plain).fit(X, y)
    np.testing.assert_allclose(
        load(tmp_path / "run").predict_proba(X), alone.predict_proba(X), atol=1e-3
    )


@pytest.mark.gpu
def test_a_model_moves_between_the_gpu_and_the_cpu(kind, tmp_path):
    X, y = easy(kind)
    model = tiny(kind, epochs=3, device="cuda").fit(X, y)
    model.save(tmp_path)
    want = load(tmp_path, "cpu").transform(X[:1])
    for each in (model, load(tmp_path, "cuda")):
        for _ in range(3):  # The second call is captured, and the third replayed.
            np.testing.assert_allclose(each.transform(X[:1]), want, rtol=1e-2, atol=1e-2)
