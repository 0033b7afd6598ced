"""Every kernel on seeded random shapes, layouts and dtypes. `--shapes 1000` tries that many."""

import math
import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import normalize

from klink_fast import ops, reference
from klink_fast.nn.activation import finish_layer
from klink_fast.ops.convolution import Route, convolve_channels, convolve_nodes
from klink_fast.ops.dygin import Mixing, aggregate
from klink_fast.ops.patch_encoder import kernels_fit, patch_moments, patch_projection
from klink_fast.ops.seams import with_ends
from klink_fast.ops.slot_features import slot_features
from klink_fast.ops.window_attention import Windowing, window_attention
from tests.support import DEVICE, DTYPES, layer, outputs_and_gradients

pytestmark = [
    pytest.mark.triton,
    pytest.mark.usefixtures("nan_buffers"),
    # The interpreter warns of the padding rows, which are never stored.
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
# On top of three times PyTorch's error, which on a few values can be nothing by chance.
MARGINS = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Draw(random.Random):
    def size(self, most, least=1):
        """Even in its logarithm, but often beside the edge of a tile."""
        size = math.exp(self.uniform(math.log(least), math.log(most + 1)))
        if self.random() < 0.3:
            size = 2 ** round(math.log2(size)) + self.randint(-1, 1)
        return min(max(int(size), least), most)

    def flag(self):
        return self.random() < 0.5

    def tensor(self, *shape):
        """With its axes in any order in memory."""
        order = self.sample(range(len(shape)), len(shape))
        return torch.empty_permuted(shape, order).normal_()


def topk(draw):
    sensors, slots = draw.size(400, 2), draw.size(3)
    k = draw.size(min(sensors * (sensors - 1), 4 * sensors))
    inputs = [draw.tensor(slots, sensors) for _ in range(2)]

    def edges(triton, *embeddings):
        # In any other dtype the products would tie differently.
        pick = partial(ops.topk_graph, backend="triton") if triton else reference.topk_graph
        return pick(*(x.float() for x in embeddings), k).dense()

    return edges, inputs


def dygin(draw):
    nodes, slots, steps, carry = draw.size(150), draw.size(3), draw.size(9), draw.flag()
    margins, factored = (draw.randint(0, 3), draw.randint(0, 3)), draw.flag()
    width = draw.size(70) if factored else nodes
    x = draw.tensor(draw.size(2), slots * steps, draw.size(40), nodes)
    graph = [draw.tensor(slots, nodes, width) / width**0.5 for _ in range(1 + factored)]

    def windows(triton, x, own, p, q=None):
        return aggregate(x, Mixing(p, q, own, carry), margins, triton)

    return windows, [x, draw.tensor(slots, nodes), *graph]


def channel_convolution(draw):
    cases, slots, taps, nodes = draw.size(2), draw.size(3), draw.size(5), draw.size(150)
    inputs, outputs, route = draw.size(70), draw.size(140), partial(Route, nodes_last=draw.flag())
    shapes = [
        (cases, slots, taps - 1 + draw.size(4), inputs, nodes),
        (slots, outputs, taps, inputs),
        (slots, outputs, nodes),
        (cases, slots + 1, taps - 1, outputs, nodes),
        (slots + 1, taps - 1, outputs, nodes),
    ]

    def convolve(triton, x, weight, *rest):
        return convolve_channels(x, weight, route(triton), *rest)

    given = draw.randint(2, 5 if taps > 1 else 3)
    return convolve, [draw.tensor(*shape) for shape in shapes[:given]]


def slot_ends(draw):
    x = draw.tensor(draw.size(3), draw.size(3), draw.size(9), draw.size(140), draw.size(150))
    steps = draw.randint(1, x.shape[2])

    def ends(triton, x):
        whole, ends = with_ends(x, steps, triton)
        return torch.cat([2 * whole.flatten(), ends.flatten()])

    return ends, [x]


def node_convolution(draw):
    taps, nodes, clusters = draw.size(7), draw.size(100), draw.size(100)
    padding = draw.choice([(0, 0), ((taps - 1) // 2, taps // 2)])
    x = draw.tensor(draw.size(3), draw.size(2), taps - 1 + draw.size(4), draw.size(70), nodes)

    def convolve(triton, x, taps, bias):
        return convolve_nodes(x, taps, Route(triton, False), bias, padding)

    return convolve, [x, torch.randn(clusters, taps, nodes), torch.randn(clusters)]


def activation(draw):
    real, channels, average = draw.size(400), draw.size(70), draw.flag()
    nodes_last = draw.flag()
    shape = draw.size(3), draw.size(20, 4), channels, Route(True, nodes_last).padded(real)
    x = torch.empty_permuted(shape, (0, 1, 2, 3) if nodes_last else (0, 1, 3, 2)).normal_(1)

    def finish(triton, x, weight, bias):
        norm = nn.BatchNorm2d(channels).to(x)
        del norm.weight, norm.bias
        norm.weight, norm.bias = weight, bias
        return finish_layer(x, real, layer(norm=norm), average, triton)

    return finish, [x, torch.randn(channels), torch.randn(channels)]


def slot_means(draw):
    slots, taps, channels = draw.size(4), draw.size(11), draw.size(80)
    x = draw.tensor(draw.size(2), draw.size(150), slots * draw.size(8)).to(DEVICE, torch.bfloat16)

    def features(triton, filters, bias):
        first = layer(filters=filters, bias=bias, padding=((taps - 1) // 2, taps // 2))
        return slot_features(x.to(bias.dtype), first, slots, triton)

    return features, [draw.tensor(channels, 1, taps), torch.randn(channels)]


def patch_encoder(draw):
    while not kernels_fit(*(sizes := [draw.size(64) for _ in range(4)])):
        pass
    (inputs, units, channels, width), steps = sizes, draw.size(6)
    # On these grids u is exact in any dtype, so no rounding takes a value across a ReLU's corner.
    x = (2 * draw.tensor(draw.size(600), inputs)).round().to(DEVICE) / 2
    shapes = [(steps, inputs, units), (units, channels), (channels,), (steps, channels, width)]

    def encode(triton, first, second, bias, third):
        rows = x.to(first.dtype)
        if triton:
            parts = *patch_moments(rows, first), patch_projection(rows, first, second, bias, third)
        else:
            u = (rows @ first).relu()
            out, u = torch.einsum("spc,scw->pw", (u @ second + bias).relu(), third), u.flatten(0, 1)
            parts = u.mean(0), u.T @ u / len(u), out
        return torch.cat([part.flatten() for part in parts])

    return encode, [draw.tensor(*shape).round() / 4 for shape in shapes]


def attention(draw):
    slots, decay = draw.size(5), draw.random()
    windows = Windowing.covering(slots, draw.size(3), draw.size(3))
    shape = draw.size(2), slots, draw.size(140, 2)

    def attend(triton, query, value):
        function = partial(window_attention, backend="triton") if triton else plain
        return function(query, value, windows, decay)

    plain, width = reference.fcstgnn.window_attention, draw.size(128)
    return attend, [draw.tensor(*shape, width) / width**0.25, draw.tensor(*shape, draw.size(64))]


def features(draw, widths):
    slots, rows = draw.size(3), draw.size(300, 2)
    z, k = draw.tensor(draw.size(3), slots, rows, widths[0]), draw.tensor(slots, rows, widths[1])
    return [normalize(z, dim=-1), normalize(k, dim=-1)]


def edge_mse(draw):
    def loss(triton, z, k):
        return (
            ops.edge_mse(z, k, 0.5, backend="triton") if triton else reference.edge_mse(z, k, 0.5)
        )

    return loss, features(draw, (draw.size(64), draw.size(64)))


def info_nce(draw):
    exclude_positive = draw.flag()

    def loss(triton, q, k):
        function = partial(ops.info_nce, backend="triton") if triton else reference.info_nce
        return function(q, k, 0.2, exclude_positive)

    return loss, features(draw, [draw.size(128)] * 2)


PROBLEMS = [
    topk,
    dygin,
    channel_convolution,
    node_convolution,
    activation,
    slot_means,
    patch_encoder,
    attention,
    edge_mse,
    info_nce,
    slot_ends,
]


def pytest_generate_tests(metafunc):
    seeds = range(metafunc.config.getoption("shapes"))
    names = [f"{PROBLEMS[seed % len(PROBLEMS)].__name__}-{seed}" for seed in seeds]
    metafunc.parametrize("seed", seeds, ids=names)


def test_a_kernel_agrees_with_pytorch(seed):
    draw = Draw(seed)
    torch.manual_seed(seed)
    function, inputs = PROBLEMS[seed % len(PROBLEMS)](draw)
    dtype = draw.choice(DTYPES)
    inputs = [x.to(dtype) for x in inputs]
    exact, usual, ours = (
        outputs_and_gradients(partial(function, triton), inputs, kind)
        for triton, kind in [(False, torch.float64), (False, dtype), (True, dtype)]
    )
    for index, (want, theirs, got) in enumerate(zip(exact, usual, ours, strict=True)):
        assert got.shape == want.shape
        size = want.abs().max() if want.abs().max() > 1e-10 else 1
        allowed = 3 * (theirs - want).abs().max() + MARGINS[dtype] * size
        shapes = [tuple(x.shape) for x in inputs]
        assert (got - want).abs().max() <= allowed, f"array {index}, {dtype}, {shapes}"
