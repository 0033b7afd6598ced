import pytest
import torch

from klink_fast.dropin.fcstgnn import CLASSES, GraphConvpoolMPNN_block_v6, twin
from klink_fast.errors import InputError
from klink_fast.nn import folding, patch_encoder
from klink_fast.ops import window_attention
from klink_fast.reference.fcstgnn import GraphBlock, Windowing
from tests.support import DEVICE, Oracle, assert_close

ORACLES = ["fcstgnn_rul", "fcstgnn_har", "fcstgnn_ssc"]


def build(name, **changes):
    oracle = Oracle(name)
    return oracle, CLASSES[oracle.class_name](**oracle.kwargs | changes)


@pytest.mark.parametrize("name", ORACLES)
@pytest.mark.parametrize("path", ["launch-bound", "small", "wide"])
def test_gives_the_authors_numbers(name, path, monkeypatch):
    if path == "wide":
        monkeypatch.setattr(window_attention, "DENSE_NODES", 1)
        monkeypatch.setattr("klink_fast.ops.batching.CPU_WHOLE", 0)
        monkeypatch.setattr(patch_encoder, "DENSE_ENTRIES", 0)
    monkeypatch.setattr(folding, "LAUNCH_BOUND_CPU", 2**40 if path == "launch-bound" else 0)
    oracle, model = build(name)
    oracle.check(model)


@pytest.mark.triton
def test_the_kernels_give_the_authors_numbers():
    oracle, model = build("fcstgnn_rul")
    model.load_state_dict(oracle.section("state"))
    model.backend, model.positional_encoding.dropout.p = "triton", 0.0
    out = model.to(DEVICE)(oracle.arrays["x"].to(DEVICE, torch.float32))
    assert_close(out, oracle.arrays["train_out"], 1e-5)
    out.backward(oracle.arrays["cotangent"].to(out))
    for name, want in oracle.section("grad").items():
        assert_close(model.get_parameter(name).grad, want, 1e-3, name)
    for name, want in oracle.section("after").items():
        assert_close(model.state_dict()[name], want, 1e-5, name)


def test_a_fresh_model_has_the_authors_position_table():
    oracle, model = build("fcstgnn_rul")
    want = oracle.arrays["state/positional_encoding.pe"]
    assert_close(model.positional_encoding.pe[:, :100], want[:, :100], 1e-5)


def test_the_block_leaves_out_the_patches_past_its_last_window():
    block = GraphConvpoolMPNN_block_v6(6, 3, 4, 0, 3, 2, 0.6, "max").double()
    plain = GraphBlock(3, Windowing(3, 2, 2), 0.6, "max").double()
    plain.query, plain.message = block.graph_construction.mapping, block.MPNN.theta[0]
    v = torch.randn(2, 6, 4, 6, dtype=torch.float64)
    assert_close(block(v), plain(v[:, :5]), 1e-12)
    assert block.pre_relation[0, ::4].tolist() == pytest.approx([1, 0.6, 0.36])


@pytest.mark.parametrize("name", ORACLES)
def test_twin_recovers_every_setting(name):
    oracle, model = build(name)
    oracle.check(twin(model.double()))
    model.nonlin_map.conv_block1[-1].p, model.positional_encoding.dropout.p = 0.3, 0.25
    made = twin(model)
    assert type(made) is type(model)
    assert [m.p for m in made.modules() if isinstance(m, torch.nn.Dropout)] == [0.3, 0.25]
    assert twin(model.MPNN2).stride == 2


def test_twin_refuses_a_namesake():
    with pytest.raises(InputError, match="not built as its authors' is"):
        twin(type("FC_STGNN_RUL", (torch.nn.Module,), {})())
    with pytest.raises(InputError, match="is a Linear"):
        twin(torch.nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"Conv_out": 8}, "Conv_out is 8, but must be 7"),
        ({"num_windows": 13}, "num_windows is 13, but must be 14"),
        ({"num_node": 13}, "13 sensors"),
        ({"pooling_choice": "sum"}, "pooling_choice is 'sum'"),
        ({"moving_window": [2]}, "two entries"),
        ({"moving_window": [2, 11]}, "10 patches, but a window needs 11"),
    ],
)
def test_a_wrong_size_is_named_with_the_right_one(changes, message):
    with pytest.raises(InputError, match=message):
        build("fcstgnn_rul", **changes)[1](torch.zeros(2, 10, 14, 5))


@pytest.mark.parametrize("name", ORACLES[:2])
def test_compiles_whole_and_runs_in_half_precision(name):
    oracle, model = build(name)
    model.positional_encoding.dropout.p = 0.0
    x = oracle.arrays["x"].float()
    want = model(x)
    assert_close(torch.compile(model, fullgraph=True, backend="eager")(x), want, 1e-5)
    assert_close(model.bfloat16()(x.bfloat16()), want, 0.05)
