"""The drop-in TodyNet classes against the authors' recorded numbers and their equations."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import klink_fast
from klink_fast import dropin
from klink_fast.errors import InputError
from klink_fast.reference.dygin import dygin_aggregate, normalize
from klink_fast.reference.graph import FactoredGraph
from tests.support import Oracle, assert_close

ORACLES = ["gin_divisible", "gin_padded", "gin_short_slot", "gcn_one_group"]


def stack(kind="dyGIN2d", kernels=(3, 3), slots=2, nodes=7, **options):
    return dropin.GNNStack(
        kind, len(kernels), slots, 0.2, kernels, 5, 6, 4, 12, nodes, 3, **options
    )


@pytest.mark.parametrize("pool_first", [None, False, True])
@pytest.mark.parametrize("name", ORACLES)
def test_gives_the_authors_numbers(force, name, pool_first):
    if pool_first is not None:
        force(pool_first)
    oracle = Oracle(f"todynet_{name}")
    oracle.check(dropin.GNNStack(**oracle.kwargs | {"dropout": 0.0}))


@pytest.mark.parametrize("name", ORACLES)
def test_the_layers_used_alone_give_the_authors_numbers(name):
    oracle = Oracle(f"todynet_{name}")
    model = dropin.GNNStack(**oracle.kwargs).double().eval()
    model.load_state_dict(oracle.section("state"))
    x, adj = oracle.arrays["x"], model.g_constr("cpu")
    extra = -x.shape[3] % model.num_graphs
    x = nn.functional.pad(x, (extra // 2, extra - extra // 2))
    layers = zip(model.tconvs, model.gconvs, model.diffpool, model.bns, strict=True)
    for tconv, gconv, pool, norm in layers:
        x, adj = pool(gconv(tconv(x), adj), adj)
        x = norm(x).relu()
    assert_close(model.linear(x.mean((2, 3))), oracle.arrays["eval_out"], 1e-9)


def test_layers_without_loops_and_with_a_bias():
    x, adj = torch.randn(2, 3, 5, 8), torch.randn(2, 5, 5)
    gin, gcn = dropin.DenseGINConv2d(3, 4, 2, eps=0.3), dropin.DenseGCNConv2d(3, 4, 2, bias=False)
    want = gin.mlp(dygin_aggregate(x, adj, -torch.ones(1)), False)
    assert_close(gin(x, adj, add_loop=False), want.transpose(2, 3).flatten(3), 1e-5)
    want = normalize(adj) @ gcn.lin(x, False)
    assert_close(gcn(x, adj, add_loop=False), want.transpose(2, 3).flatten(3), 1e-5)
    maps, slots = dropin.Group_Linear(3, 4, 2, bias=True), torch.randn(2, 3, 2, 5, 4)
    want = maps.group_mlp(slots.transpose(1, 2).flatten(1, 2)).unflatten(1, (2, 4))
    assert_close(maps(slots, True), want.transpose(1, 2), 1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"kernels": (3,)},
        {"kernels": (3, 5, 3, 3, 1)},
        {"kernels": (4, 2)},
        {"kernels": (4, 2), "slots": 1},
        {"kind": "dyGCN2d", "slots": 3},
        {"nodes": 1},
        {"activation": nn.PReLU()},
    ],
    ids=str,
)
def test_runs_where_the_authors_program_may_not_and_every_order_agrees(force, options):
    model = stack(dropout=0.0, **options).double()
    x = torch.randn(3, 1, model.num_nodes, 13, dtype=torch.float64)
    written = model(x)
    force()
    out = model(x)
    assert_close(out, written, 1e-9)
    out.sum().backward()
    assert all((p.grad is not None) == p.requires_grad for p in model.parameters())


@given(nodes=st.integers(1, 120), levels=st.sampled_from([0, 1, 3, 1000]))
def test_the_kept_graph_is_the_authors(nodes, levels):
    graph = dropin.multi_shallow_embedding(nodes, nodes, 2)
    for embedding in (graph.emb_s, graph.emb_t):
        embedding.data.copy_((torch.randn_like(embedding) * levels).round())
    kept = graph.graph()
    assert torch.equal(kept.dense() if isinstance(kept, FactoredGraph) else kept, graph("cpu"))


def test_a_wide_graph_is_factored_once():
    graph = dropin.multi_shallow_embedding(400, 400, 2)
    assert graph.graph().P.shape[2] <= 48
    assert graph.graph() is graph.graph()


def test_a_graph_picked_in_inference_mode_can_be_trained_on():
    model, x = stack(), torch.randn(2, 1, 7, 12)
    model.g_constr.emb_s.neg_()
    with torch.inference_mode():
        model.eval()(x)
    model.train()(x).sum().backward()
    assert model.diffpool[0].re_param.grad.any()


def test_a_compiled_model_follows_loaded_embeddings_and_refuses_stale_ones():
    model, other, x = stack(kernels=(3,)).eval(), stack(kernels=(3,)), torch.randn(2, 1, 7, 12)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    compiled(x)
    model.load_state_dict(other.state_dict())
    assert_close(compiled(x), other.eval()(x), 1e-6)
    model.g_constr.emb_s.neg_()
    with pytest.raises(RuntimeError, match="refresh"):
        compiled(x)


def as_the_authors(model):
    """A copy whose class has the authors' name but is not ours."""
    foreign = copy.deepcopy(model).requires_grad_()
    foreign.__class__ = type(type(model).__name__, (type(model),), {})
    return foreign


@pytest.mark.parametrize("options", [{}, {"kernels": (5,), "kind": "dyGCN2d"}], ids=str)
def test_accelerate_shares_the_weights(options):
    theirs, x = as_the_authors(stack(**options).double().eval()), torch.randn(2, 1, 7, 12).double()
    state = torch.get_rng_state()
    fast = klink_fast.accelerate(theirs)
    assert torch.equal(state, torch.get_rng_state())
    assert type(fast) is dropin.GNNStack
    assert not fast.training
    assert_close(fast(x), theirs(x), 1e-12)
    shared = theirs.state_dict(keep_vars=True)
    assert all(value is shared[key] for key, value in fast.state_dict(keep_vars=True).items())
    assert klink_fast.accelerate(fast) is fast


def test_accelerate_takes_layers_and_fc_stgnn():
    model, oracle = stack(), Oracle("fcstgnn_rul")
    parts = [model.g_constr, model.gconvs[0], model.gconvs[0].mlp, model.diffpool[0]]
    for part in [*parts, dropin.DenseGCNConv2d(2, 3, 2)]:
        assert type(klink_fast.accelerate(as_the_authors(part))) is type(part)
    theirs, x = as_the_authors(dropin.FC_STGNN_RUL(**oracle.kwargs).eval()), oracle.arrays["x"]
    assert_close(klink_fast.accelerate(theirs)(x.float()), theirs(x.float()), 1e-6)


def test_mistakes_are_named():
    with pytest.raises(InputError, match="must be one of GNNStack"):
        klink_fast.accelerate(nn.Linear(2, 2))
    altered = as_the_authors(stack())
    altered.extra = nn.Linear(1, 1)
    with pytest.raises(InputError, match=r"differs in extra\.bias"):
        klink_fast.accelerate(altered)
    with pytest.raises(InputError, match="gnn_model_type is 'GAT'"):
        stack("GAT")
    with pytest.raises(InputError, match=r"takes \(cases, 1, 7, time\)"):
        stack()(torch.zeros(2, 7, 12))
    with pytest.raises(InputError, match="adj has 4 slots, but this layer has 2"):
        dropin.DenseGINConv2d(3, 4, 2)(torch.zeros(1, 3, 5, 8), torch.zeros(4, 5, 5))
