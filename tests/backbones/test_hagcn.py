import pytest
import torch

from klink_fast.models.hagcn import HAGCN
from tests.backbones.renamed import renamed_oracle
from tests.support import assert_close

KEYS = {
    r"TD\.bi_lstm(\d)": lambda found: f"encoder.{int(found[1]) - 1}",
    r"(gin\d)\.mlp": r"\1.gin",
    r"(gnn\d)\.mlp": r"\1.prior",
    r"g[in]n(\d)": lambda found: f"stages.{int(found[1]) - 1}",
    r"\.rank": ".score",
    r"\.model": ".convolution",
    r"fc\.0": "head",
    r"fc\.2": "output",
}


def test_gives_the_authors_numbers_and_their_kl_term():
    oracle = renamed_oracle("hagcn", KEYS)
    model = HAGCN(14, 18, 1, patch_length=6, encoder_width=6, hidden_dim=10, head_dim=8)
    oracle.check(model)
    model.zero_grad()
    x = oracle.arrays["x"].requires_grad_()
    divergence = model.forward_with_penalty(x)[2] / 100
    assert_close(divergence, oracle.arrays["train_kl"], 1e-9)
    divergence.backward()
    assert_close(x.grad, oracle.arrays["grad_kl_x"], 1e-9)
    for name, want in oracle.section("grad_kl").items():
        assert_close(model.get_parameter(name).grad, want, 1e-9, name)


def test_the_defaults_are_the_authors_for_fd002():
    assert sum(p.numel() for p in HAGCN(14, 50, 1).parameters()) == 359_914


@pytest.mark.parametrize("sensors", [1, 3])
def test_zero_features_in_a_single_graph_give_no_nan(sensors):
    model = HAGCN(sensors, 5, 1, encoder_width=4)
    for weight in model.encoder.parameters():
        torch.nn.init.zeros_(weight)
    prediction, z, penalty = model.forward_with_penalty(torch.randn(1, sensors, 5))
    (prediction.sum() + penalty).backward()
    assert not z.any()
    assert all(p.grad.isfinite().all() for p in model.parameters())


def test_a_prior_that_underflows_leaves_the_penalty_finite():
    model = HAGCN(12, 5, 1, encoder_width=4)
    model.stages[0].prior[2].weight.data *= 1e7
    assert 1e4 < model.forward_with_penalty(torch.randn(2, 12, 5))[2] < torch.inf


def test_activations_do_not_grow_with_the_sensors():
    def size(sensors):
        torch.manual_seed(0)
        return HAGCN(sensors, 5, 1, encoder_width=8).embed(torch.randn(2, sensors, 5)).abs().max()

    assert size(500) < 3 * size(14)
