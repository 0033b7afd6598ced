import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from klink_fast.errors import InputError
from klink_fast.knowledge import build_knowledge, features, label_prompts
from klink_fast.knowledge.features import principal_components, standardized


@pytest.fixture
def encoded(monkeypatch):
    """The texts that reach the language model, whose features are then their places."""
    seen = []

    def encode(texts, *_, **__):
        seen.extend(texts)
        return torch.arange(len(texts), dtype=torch.float32)[:, None]

    monkeypatch.setattr(features, "encode", encode)
    return seen


def test_each_sensor_slot_and_label_gets_the_papers_prompt(encoded):
    knowledge = build_knowledge("wear", [" fan  speed\n", "heat"], ["12"], 3, standardize=False)
    assert knowledge.sensors.shape == (3, 2, 1)
    assert encoded[int(knowledge.sensors[2, 0])] == "For wear, a sensor of fan speed at the 3 time"
    assert encoded[int(knowledge.labels[0])] == "This is wear of 12"


def test_index_prompts_are_asked_for_or_come_with_a_note(encoded):
    build_knowledge("wear", ["fan", "heat"], ["a"], 1, prompts="index")
    with pytest.warns(UserWarning, match="no names"):
        build_knowledge("wear", 2, ["a"], 1)
    assert encoded[1] == "For wear, a sensor of 2 at the 1 time"
    assert encoded[:3] == encoded[3:]


def test_random_vectors_follow_their_seed_alone(encoded):
    state = torch.get_rng_state()
    a, b, c = (build_knowledge(None, 3, ["x", "y"], 2, prompts="random", seed=s) for s in (0, 0, 1))
    assert torch.equal(a.sensors, b.sensors)
    assert not torch.equal(a.sensors, c.sensors)
    assert torch.equal(state, torch.get_rng_state())
    assert not encoded


@pytest.mark.parametrize(
    ("names", "labels", "message"),
    [
        (["heat", "fan", "heat "], ["a"], "sensor_names has 'heat' twice, at 0 and 2"),
        (["heat", " "], ["a"], r"sensor_names\[1\]"),
        ("heat", ["a"], "must be a list"),
        (["heat"], ["a", None], r"label_texts\[1\]"),
        (["heat"], [], "at least one of each"),
    ],
)
def test_bad_names_are_refused_before_any_encoding(encoded, names, labels, message):
    with pytest.raises(InputError, match=message):
        build_knowledge("wear", names, labels, 2)
    assert not encoded


@pytest.mark.parametrize(
    ("y", "names", "texts"),
    [
        (["sit", "Walk fast", "sit"], None, ["Walk fast", "sit"]),
        ([2, 1, 2], ["low", "high"], ["low", "high"]),
        ([2, 1, 2], {"2": "high", "1": "low", "3": "unseen"}, ["low", "high"]),
        (["2.0", "1.0", "2.0"], {1: "low", 2: "high"}, ["low", "high"]),
        (["1.0", "1", "1.0"], {"1.0": "high", "1": "low"}, ["low", "high"]),
    ],
)
def test_classes_are_described_in_sorted_order(y, names, texts):
    got, index = label_prompts(y, names)
    assert (got, index.tolist()) == (texts, [1, 0, 1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["a", "b"], {"a": "x"}), "does not describe the label 'b'"),
        ((["a", "b"], ["x"]), "1 names, but y has 2 classes"),
        ((["a", "b"], {"a": "x", "b": "x"}), "'x' twice"),
        (([], None), "one label for each case"),
        (([1.0, np.nan], None, True), "NaN"),
        (([1.0, 2.0], ["x", "y"], True), "y is continuous"),
    ],
)
def test_bad_labels_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        label_prompts(*arguments)


def test_a_remaining_life_is_its_own_description():
    y = np.random.default_rng(0).permutation(np.arange(500) % 126).astype(np.float32)
    texts, index = label_prompts(y, continuous=True)
    assert [texts[i] for i in index] == [str(int(value)) for value in y]


@given(
    cases=st.integers(1, 2000),
    scale=st.sampled_from([0, 1e-6, 1, 1e6]),
    centre=st.sampled_from([0, 1e6]),
)
def test_continuous_targets_take_the_nearest_of_few_prompts(cases, scale, centre):
    y = centre + scale * np.random.default_rng(cases).standard_normal(cases)
    texts, index = label_prompts(y, continuous=True)
    assert len(set(texts)) == len(texts) == min(128, len(set(y)))
    assert (np.diff(index[y.argsort()]) >= 0).all()
    assert np.bincount(index).max() <= (cases if scale == 0 else 3 + cases / 50)


def test_several_targets_share_one_prompt():
    texts, index = label_prompts([[1, 5], [0.25, 5], [1, 5]], continuous=True)
    assert (texts, index.tolist()) == (["0.25, 5", "1, 5"], [1, 0, 1])


@pytest.mark.parametrize("count", [1, 2, 50])
def test_standardised_features_keep_a_direction(count):
    raw = 200 + torch.randn(count, 8)
    raw[:, 0] = 200
    got = standardized(raw)
    assert got.norm(dim=1).min() > 0.5
    if count > 1:
        torch.testing.assert_close(got.mean(0), torch.zeros(8))
        torch.testing.assert_close(got.std(0, correction=0), torch.tensor([0.0] + 7 * [1]))


@pytest.mark.parametrize("sensors", [1, 4, 30])
def test_principal_components_keep_the_dot_products(sensors):
    raw = torch.randn(2, sensors, 5) @ torch.randn(5, 12)
    got = principal_components(raw, 6)
    assert got.shape == (2, sensors, 6)
    torch.testing.assert_close(got @ got.mT, raw @ raw.mT, atol=1e-4, rtol=1e-4)
