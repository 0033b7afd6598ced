"""TodyNet (Liu et al., arXiv 2304.05078): its parameters, and its forward pass as written."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from klink_fast.errors import InputError
from klink_fast.reference.graph import topk_adjacency
from klink_fast.reference.todynet_layer import Layer, embed, pad_to_slots, slot_features

GRAPHS = ("dynamic", "static", "frozen", "none")


def node_counts(sensors: int, pool_ratio: float, layers: int) -> list[int]:
    """The nodes that enter each layer, and those that leave the last."""
    return [max(1, round(sensors * (1 - pool_ratio * depth))) for depth in range(layers + 1)]


def summarize_runs(x: Tensor, stride: int) -> Tensor:
    """Each run's mean, its deviation, and the root mean square of its changes from step to step.

    The last two keep the strength and the pitch of whatever is too fast for the means.
    (cases, sensors, time) -> (cases, 3, sensors, runs). The last reading fills the last run.
    """
    extra = -x.shape[2] % stride
    x = torch.cat([x[..., :1], x, x[..., -1:].expand(-1, -1, extra)], 2)
    runs, earlier = x[..., 1:].unflatten(2, (-1, stride)), x[..., :-1].unflatten(2, (-1, stride))
    mean = runs.mean(3, keepdim=True)
    spreads = [torch.linalg.vector_norm(runs - other, dim=3) for other in (mean, earlier)]
    return torch.stack([mean[..., 0], *(spread / stride**0.5 for spread in spreads)], 1)


def _uniform(*shape: int, inputs: float) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-(inputs**-0.5), inputs**-0.5))


def _check_counts(**counts: Sequence[int]) -> None:
    for name, values in counts.items():
        if not values or not all(isinstance(v, Integral) and v >= 1 for v in values):
            given = values[0] if len(values) == 1 else values
            raise InputError(f"{name} is {given!r}, but takes whole numbers of at least 1.")


def _own_adjacency(adjacency: Any, slots: int, sensors: int) -> Tensor:
    if hasattr(adjacency, "toarray"):
        adjacency = adjacency.toarray()
    adjacency = torch.as_tensor(adjacency).detach().to_dense().to("cpu", torch.get_default_dtype())
    if adjacency.shape not in [(*lead, sensors, sensors) for lead in [(), (1,), (slots,)]]:
        raise InputError(
            f"adjacency is {tuple(adjacency.shape)}, but must be ({sensors}, {sensors}), "
            f"or ({slots}, {sensors}, {sensors}) with a graph for each slot."
        )
    if not adjacency.isfinite().all():
        raise InputError("adjacency holds NaN or infinity; give absent edges the weight 0.")
    return adjacency.clone(memory_format=torch.contiguous_format)


class Block(nn.Module):
    """The parameters of one layer; see `Layer`. Those that a setting leaves out are None."""

    def __init__(
        self,
        channels: tuple[int, int],
        nodes: tuple[int, int] | None,
        kernel: int,
        slots: int,
        convolution: str | None,
        last: bool,
        dropout: float,
    ) -> None:
        super().__init__()
        inputs, width = channels
        self.filters = _uniform(width, inputs, kernel, inputs=inputs * kernel)
        self.bias = _uniform(width, inputs=inputs * kernel)
        self.slot_maps = _uniform(slots, width, width, inputs=width) if convolution else None
        self.eps = nn.Parameter(torch.zeros(1)) if convolution == "gin" else None
        self.slot_bias = nn.Parameter(torch.zeros(width)) if convolution == "gcn" else None
        self.taps = _uniform(*nodes[::-1], kernel, inputs=nodes[0] * kernel) if nodes else None
        self.pool_bias = _uniform(nodes[1], inputs=nodes[0] * kernel) if nodes else None
        pools_graph = nodes and convolution and not last
        self.tap_mix = _uniform(kernel, inputs=1 / 6) if pools_graph else None
        self.norm = nn.BatchNorm2d(width)
        self.dropout = nn.Dropout(dropout)

    def layer(self) -> Layer:
        """The weights, with the dropout rate as it is now."""
        kernel = self.filters.shape[2]
        return Layer(
            self.filters,
            self.bias,
            self.slot_maps,
            self.eps,
            self.slot_bias,
            self.taps,
            self.pool_bias,
            self.tap_mix,
            self.norm,
            F.relu,
            self.dropout.p if self.dropout.training else 0.0,
            ((kernel - 1) // 2, kernel // 2),
        )


class TodyNet(nn.Module):
    """A graph for each time slot, and layers of convolution, message passing and node pooling.

    Args:
        num_sensors: N.
        length: the series' usual length. No weight depends on it, and any length runs.
        num_outputs: classes, or regression targets.
        widths: each layer's channels.
        kernel_sizes: each layer's kernel, in the convolution and in the pooling.
        stride: above 1, the layers get `summarize_runs` of so many steps in place of the readings.
            They then see that much further in time, for that much less work.
        slots: the equal runs into which time is cut; the series is padded with zeros to fit.
        pool_ratio: the share of the sensors that each layer removes.
        pooling: False keeps every sensor, with no pooling convolution.
        graph: "dynamic" learns a graph for each slot and "static" one for all; "frozen" keeps the
            random ones that it starts with; "none" leaves only the convolutions.
        edges: the edges in each graph, k. By default, as many as there are sensors.
        weighted: False sets the picked edges to 1, as the authors' program does. No gradient
            reaches the embeddings then.
        adjacency: a graph to use in place of the learned one, (sensors, sensors) or
            (slots, sensors, sensors), dense or sparse. Row i holds the edges into sensor i.
        convolution: "gin" or "gcn".
        dropout: the rate after each layer.

    Attributes:
        settings: every option but `adjacency` as it was resolved, fit for JSON.
    """

    num_sensors: int
    stride: int
    slots: int
    edges: int
    weighted: bool
    adjacency: Tensor | None
    embeddings: nn.Parameter | None
    blocks: nn.ModuleList
    head: nn.Linear

    def __init__(
        self,
        num_sensors: int,
        length: int,
        num_outputs: int,
        *,
        widths: Sequence[int] = (64, 128, 256),
        kernel_sizes: Sequence[int] = (9, 5, 3),
        stride: int = 1,
        slots: int = 4,
        pool_ratio: float = 0.2,
        pooling: bool = True,
        graph: str = "dynamic",
        edges: int | None = None,
        weighted: bool = True,
        adjacency: Any = None,
        convolution: str = "gin",
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        _check_counts(num_sensors=[num_sensors], length=[length], num_outputs=[num_outputs])
        _check_counts(widths=widths, kernel_sizes=kernel_sizes, stride=[stride], slots=[slots])
        if len(widths) != len(kernel_sizes):
            raise InputError(
                f"There are {len(widths)} widths and {len(kernel_sizes)} kernel_sizes, "
                "but each layer needs one of each."
            )
        if graph not in GRAPHS:
            raise InputError(f"graph is {graph!r}, but must be one of {GRAPHS}.")
        if convolution not in ("gin", "gcn"):
            raise InputError(f"convolution is {convolution!r}, but must be 'gin' or 'gcn'.")
        if not (0 <= pool_ratio <= 1 and 0 <= dropout <= 1):
            raise InputError(f"{pool_ratio=} and {dropout=} must both lie between 0 and 1.")
        if graph == "none" and adjacency is not None:
            raise InputError("An adjacency was given, but graph='none' would ignore it.")
        most = num_sensors * (num_sensors - 1)
        self.edges = min(num_sensors, most) if edges is None else edges
        if not (hasattr(self.edges, "__index__") and 0 <= self.edges <= most):
            raise InputError(f"edges is {edges!r}, but {num_sensors} sensors allow 0 to {most}.")
        self.num_sensors, self.slots, self.weighted = num_sensors, slots, weighted
        self.stride = int(stride)
        self.settings = {
            "widths": [int(width) for width in widths],
            "kernel_sizes": [int(kernel) for kernel in kernel_sizes],
            "stride": self.stride,
            "slots": int(slots),
            "pool_ratio": float(pool_ratio),
            "pooling": bool(pooling),
            "graph": graph,
            "edges": int(self.edges),
            "weighted": bool(weighted),
            "convolution": convolution,
            "dropout": float(dropout),
        }

        own = None if adjacency is None else _own_adjacency(adjacency, slots, num_sensors)
        self.register_buffer("adjacency", own)
        self.embeddings = None
        if graph != "none" and own is None:
            # Values within ±1 start the largest products, which are the edges, near the self term.
            self.embeddings = _uniform(2, 1 if graph == "static" else slots, num_sensors, inputs=1)
            self.embeddings.requires_grad_(weighted and graph != "frozen")

        channels = [1 if stride == 1 else 3, *widths]
        nodes = node_counts(num_sensors, pool_ratio, len(widths))
        self.blocks = nn.ModuleList(
            Block(
                (channels[depth], channels[depth + 1]),
                (nodes[depth], nodes[depth + 1]) if pooling else None,
                kernel,
                slots,
                None if graph == "none" else convolution,
                depth == len(widths) - 1,
                dropout,
            )
            for depth, kernel in enumerate(kernel_sizes)
        )
        self.head = nn.Linear(widths[-1], num_outputs)

    def forward(self, x: Tensor) -> Tensor:
        """(cases, sensors, time) -> (cases, outputs)."""
        return self.head(self.embed(x))

    def forward_with_features(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The prediction, and K-Link's Z: (cases, slots, sensors, first width)."""
        return self(x), slot_features(self._padded(x), self._layers()[0], self.slots)

    def embed(self, x: Tensor) -> Tensor:
        """The features before the last linear map, (cases, last width)."""
        return embed(self._padded(x), self._adjacency(), self._layers())

    def graph(self, x: Tensor | None = None) -> Tensor:
        """The first layer's edges, (slots, sensors, sensors). They do not depend on `x`."""
        adj = self._adjacency()
        shape = (self.slots, self.num_sensors, self.num_sensors)
        return self.head.weight.new_zeros(shape) if adj is None else adj

    def edge_embeddings(self) -> tuple[Tensor, Tensor] | None:
        """θ and ψ, each (slots, sensors); None unless the graph is learned."""
        if self.embeddings is None or not self.embeddings.requires_grad:
            return None
        theta, psi = self.embeddings.expand(-1, self.slots, -1)
        return theta, psi

    def no_weight_decay(self) -> set[str]:
        """Decay would drive the embeddings of unpicked edges to zero, and fix the graph."""
        return set() if self.embeddings is None else {"embeddings"}

    def _layers(self) -> list[Layer]:
        return [block.layer() for block in self.blocks]  # type: ignore[operator]

    def _adjacency(self) -> Tensor | None:
        adj = self.adjacency
        if self.embeddings is not None:
            adj = topk_adjacency(self.embeddings[0], self.embeddings[1], self.edges, self.weighted)
        return None if adj is None else adj.expand(self.slots, -1, -1)

    def _padded(self, x: Tensor) -> Tensor:
        if x.ndim != 3 or x.shape[1] != self.num_sensors or x.shape[2] == 0:
            raise InputError(
                f"x is {tuple(x.shape)}, but this model takes (cases, {self.num_sensors}, time)."
            )
        return pad_to_slots(x if self.stride == 1 else summarize_runs(x, self.stride), self.slots)
