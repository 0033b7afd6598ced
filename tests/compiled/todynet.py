"""Each of TodyNet's kernels at its largest tile, in each layout, and at its smallest."""

import torch

from klink_fast.kernels import activation, convolution, dygin, seams, slot_features
from klink_fast.kernels.convolution import Window

CASES = [
    (torch.bfloat16, "ieee", 784, 128, True),
    (torch.float32, "tf32", 61, 128, False),
    (torch.float32, "ieee", 1, 1, True),
]


def launch_with_time_last():
    x = torch.empty(2, 64, 963, 4, 36, dtype=torch.bfloat16).permute(0, 3, 4, 2, 1)
    h, factor, own = x[:, :, :, :64], torch.empty(4, 963, 64).to(x), torch.empty(4, 963)
    convolution.convolve(h, x, factor.mT[:, :, None], Window(), "ieee")
    convolution.correlate(h, x, 1, Window(), "ieee")
    dygin.aggregate(x, x, h, factor, own, True, Window(0, 36), "ieee")
    dygin.aggregate_backward(x, x, (x, h), factor, own, True, Window(0, 36), "ieee")


def launch_all():
    launch_with_time_last()
    for dtype, precision, nodes, channels, nodes_last in CASES:

        def empty(*shape, dtype=dtype, order=(0, 1, 2, 3, 4) if nodes_last else (0, 1, 2, 4, 3)):
            layout = order if len(shape) == 5 else range(len(shape))
            return torch.empty_permuted(shape, tuple(layout), dtype=dtype)

        x, out = empty(2, 4, 10, channels, nodes), empty(2, 4, 8, 256, nodes)
        bias = torch.empty(4, 256, nodes)
        convolution.convolve(out, x, empty(4, 256, 3, channels), Window(), precision, bias, True)
        convolution.correlate(out, x, 3, Window(), precision)

        ends = empty(2, 5, 4, channels, nodes)
        seams.gather(ends, x, 2)
        seams.scatter(x, ends, 2, torch.empty(ends.shape[1:]), True)
        seams.add(x, ends, 2)

        h, factor, own = (
            empty(2, 4, 10, channels, 64).mT,
            empty(4, nodes, 64),
            torch.empty(4, nodes),
        )
        dygin.aggregate(x.mT, x.mT, h, factor, own, True, Window(-1, 8), precision)
        dygin.aggregate_backward(x.mT, x.mT, (x.mT, h), factor, own, True, Window(-1, 8), precision)

        y, table = x.flatten(1, 2), torch.empty(5, channels)
        dropout = activation.Dropout(0.5, torch.zeros(1, dtype=torch.int64))
        activation.sums(y, nodes, table[:1], activation.Dropout(), None)
        activation.sums(y, nodes, table[:3], dropout, y)
        for grad in (None, y if nodes_last else torch.empty(2, channels)):
            activation.apply(y, y, nodes, table, dropout, grad)

        for grad in (None, empty(2, 4, nodes, 64)):
            series = torch.empty(2, nodes, 32)
            slot_features.slot_features(series, empty(64, 10), 4, 4, precision, grad)
