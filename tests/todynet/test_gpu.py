"""What only a GPU can show: real sizes, streams and CUDA graphs."""

import pytest
import torch

from klink_fast.models.todynet import TodyNet
from klink_fast.ops.backends import replayed
from klink_fast.ops.dygin import dygin_aggregate
from klink_fast.reference import dygin as reference
from tests.support import DTYPES, assert_close
from tests.todynet.test_model import assert_as_accurate_as_the_reference, twins

pytestmark = [pytest.mark.gpu, pytest.mark.triton]
FULL = {"widths": (64, 128, 256), "kernel_sizes": (9, 5, 3), "slots": 4}


def needs_memory(gibibytes):
    if torch.cuda.mem_get_info()[1] < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB on the card")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(2, 963, 144), (4, 61, 405), (16, 24, 51)], ids=str)
def test_full_widths(shape, dtype):
    fast, plain = twins(shape[1], "triton", **FULL)
    assert_as_accurate_as_the_reference(fast, plain, torch.randn(shape), dtype, training=True)


def test_each_replay_on_a_side_stream_draws_a_new_mask():
    model = TodyNet(300, 96, 3, backend="triton").cuda()
    x, stream, graph = torch.randn(4, 300, 96).cuda(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with replayed(), torch.cuda.stream(stream):
        model(x).sum().backward()
        model.zero_grad()
        with torch.cuda.graph(graph, stream=stream):
            out = model(x)
            out.sum().backward()
    torch.cuda.synchronize()
    results = []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        graph.replay()
        results.append(out.clone())
    assert not torch.equal(results[0], results[1])
    assert torch.equal(results[0], results[2])


def test_tensors_past_two_billion_elements():
    needs_memory(40)
    model, x = TodyNet(1345, 270, 5).cuda().eval(), torch.randn(64, 1345, 270).cuda()
    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
        assert_close(model(x)[-1:], model(x[-1:]), 2 * torch.finfo(torch.bfloat16).eps)


def test_five_thousand_sensors_train():
    needs_memory(75)
    model = TodyNet(5000, 144, 7).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        model(torch.randn(16, 5000, 144).cuda()).square().mean().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


def test_more_programs_than_a_grids_second_axis_holds():
    x, adj = torch.randn(20_000, 8, 2, 8).cuda(), torch.rand(4, 2, 2).cuda()
    eps = torch.zeros(1).cuda()
    want = reference.dygin_aggregate(x, adj, eps)
    assert_close(dygin_aggregate(x, adj, eps, "triton"), want, 1e-5)
    assert_close(dygin_aggregate(x.cpu(), adj.cpu(), eps.cpu()), want, 1e-5)
