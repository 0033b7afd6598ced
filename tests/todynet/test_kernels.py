"""The kernels inside TodyNet's layers, one at a time."""

import pytest
import torch
from torch import nn

from klink_fast.nn.activation import finish_layer
from klink_fast.ops.convolution import Route, convolve_channels, convolve_nodes
from klink_fast.ops.dygin import Mixing, aggregate
from klink_fast.ops.seams import with_ends
from klink_fast.ops.slot_features import slot_features
from tests.support import DEVICE, DTYPES, assert_as_accurate, assert_close, layer

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("nan_buffers")]
dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def both(function):
    return [lambda *tensors, on=on: function(on, *tensors) for on in (True, False)]


@dtypes
@pytest.mark.parametrize("nodes_last", [True, False])
def test_channel_convolution(dtype, nodes_last):
    def convolve(triton, x, weight, *rest):
        return convolve_channels(x, weight, Route(triton, nodes_last), *rest)

    shapes = [(2, 2, 7, 19, 21), (2, 67, 4, 19), (2, 67, 21), (2, 3, 3, 67, 21), (3, 3, 67, 21)]
    assert_as_accurate(*both(convolve), [torch.randn(shape) for shape in shapes], dtype)


@pytest.mark.parametrize("triton", [True, False])
@pytest.mark.parametrize("steps", [1, 4], ids=["apart", "overlapping"])
def test_the_ends_of_each_slot(triton, steps):
    def ours(x):
        whole, ends = with_ends(x, steps, triton)
        return torch.cat([2 * whole.flatten(), ends.flatten()])

    def written(x):
        padded = nn.functional.pad(x, (0, 0, 0, 0, 0, 0, 1, 1))
        ends = torch.cat([padded[:, :-1, -steps:], padded[:, 1:, :steps]], 2)
        return torch.cat([2 * x.flatten(), ends.flatten()])

    assert_as_accurate(ours, written, [torch.randn(2, 3, 5, 70, 19)], torch.float32)


@dtypes
def test_node_convolution(dtype):
    def convolve(triton, x, taps, bias):
        return convolve_nodes(x, taps, Route(triton, False), bias, (1, 2))

    shapes = [(9, 1, 5, 7, 11), (9, 4, 11), (9,)]
    assert_as_accurate(*both(convolve), [torch.randn(shape) for shape in shapes], dtype)


@pytest.mark.parametrize(("steps", "margins"), [(5, (1, 2)), (1, (3, 3))])
def test_aggregation_over_windows_that_overlap(steps, margins):
    def windows(triton, x, p, q, own):
        return aggregate(x, Mixing(p, q, own, True), margins, triton)

    shapes = [(1, 3 * steps, 40, 7), (3, 7, 2), (3, 7, 2), (3, 7)]
    assert_as_accurate(*both(windows), [torch.randn(shape) for shape in shapes], torch.float32)


@dtypes
@pytest.mark.parametrize("average", [True, False])
def test_activation(dtype, average):
    def finish(triton, x, weight, bias):
        norm = nn.BatchNorm2d(5).to(x)
        del norm.weight, norm.bias
        norm.weight, norm.bias = weight, bias
        return finish_layer(x, 290, layer(norm=norm), average, triton)

    x = 3 + torch.randn(2, 15, 5, 304)
    assert_as_accurate(*both(finish), [x, torch.randn(5), torch.randn(5)], dtype)


def test_statistics_survive_a_large_offset():
    x, ours = 1e4 + torch.randn(2, 9, 3, 16, device=DEVICE), layer()
    finish_layer(x, 16, ours, True, True)
    assert_close(ours.norm.running_var, 0.9 + 0.1 * x.double().var((0, 1, 3)), 1e-5)


@dtypes
def test_slot_features(dtype):
    x = torch.randn(2, 67, 9, device=DEVICE).bfloat16()

    def features(triton, filters, bias):
        return slot_features(x.to(bias.dtype), layer(filters=filters, bias=bias), 3, triton)

    assert_as_accurate(*both(features), [torch.randn(70, 1, 4), torch.randn(70)], dtype)


@pytest.mark.parametrize("triton", [True, False])
def test_dropout_has_its_rate_independence_and_seed(triton):
    dropping = layer(16, dropout=0.3)
    dropping.norm.eval()
    x = torch.ones(4, 32, 16, 64, device=DEVICE, requires_grad=True)

    def draw(seed, average=False):
        if seed is not None:
            torch.manual_seed(seed)
        return finish_layer(x, 64, dropping, average, triton)

    out = draw(1)
    following = draw(None)
    assert torch.equal(out, draw(1))
    assert_close(out[out > 0].unique(), torch.tensor([1 / 0.7]), 1e-4)
    assert_close(draw(1, average=True), out.mean((1, 3)), 1e-5)
    assert_close(torch.autograd.grad(out.sum(), x)[0], out, 1e-5)

    kept = ((out > 0).double() - 0.7) / (0.3 * 0.7) ** 0.5
    others = [kept.roll(shift, axis) for axis in range(4) for shift in (1, 2, 3)]
    others += [torch.ones_like(kept), ((following > 0).double() - 0.7) / (0.3 * 0.7) ** 0.5]
    for other in others:
        assert (kept * other).mean().abs() < 4.5 / kept.numel() ** 0.5


def test_ops_are_registered_properly():
    def tensors(*shapes, grad=True):
        return [torch.randn(shape, device=DEVICE, requires_grad=grad) for shape in shapes]

    ops = torch.ops.klink_fast
    x, table = tensors((1, 2, 3, 4), (3, 3), grad=False)
    convolution = tensors((1, 1, 4, 2, 3), (1, 3, 2, 2), (1, 3, 3), (1, 2, 1, 3, 3), (2, 1, 3, 3))
    series, seams = tensors((1, 2, 3, 2, 3), (1, 3, 3, 2, 3), grad=False)
    for op, arguments in [
        (ops.dygin_aggregate, (*tensors((1, 4, 2, 3), (2, 3, 2), (2, 3, 2), (2, 3)), True, [1, 1])),
        (ops.slot_convolution, (*convolution, [0, 0], True, True)),
        (ops.gather_seams, (series, 2, 1)),
        (ops.add_seams, (series, seams, 2)),
        (ops.activation, (x, 3, table, 0.0, None, None)),
        (ops.activation_sums, (x, 3, table, 0.0, None, None)),
        (ops.slot_features, (x[0], *tensors((3, 4)), 2, 1, None)),
    ]:
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}
