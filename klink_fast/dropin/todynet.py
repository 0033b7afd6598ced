"""The authors' TodyNet model, on the fused layers."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from klink_fast.dropin.fixed_graph import multi_shallow_embedding
from klink_fast.dropin.todynet_layers import (
    Dense_TimeDiffPool2d,
    DenseGCNConv2d,
    DenseGINConv2d,
    Group_Linear,
)
from klink_fast.errors import InputError
from klink_fast.nn.todynet import embed, fastest_order
from klink_fast.ops.backends import check_backend
from klink_fast.reference.todynet import node_counts
from klink_fast.reference.todynet_layer import Layer, pad_to_slots

_CONVOLUTIONS = {"dyGIN2d": DenseGINConv2d, "dyGCN2d": DenseGCNConv2d}


class GNNStack(nn.Module):
    """TodyNet with the authors' arguments, state dict and numbers.

    The submodules hold the weights. The layers are fused, so hooks on them are not called.

    Args:
        gnn_model_type: "dyGIN2d" or "dyGCN2d".
        num_layers: the depth.
        groups: the time slots.
        pool_ratio: the share of the sensors that each layer removes.
        kern_size: each layer's kernel.
        in_dim: the first layer's channels.
        hidden_dim: those of the layers between.
        out_dim: the last layer's.
        seq_len: the usual length; any length runs.
        num_nodes: the sensors.
        num_classes: the outputs.
        dropout: the rate after each layer.
        activation: ReLU by default, which is the one that the kernels fuse.
        backend: "auto", "torch" or "triton".
    """

    def __init__(
        self,
        gnn_model_type: str,
        num_layers: int,
        groups: int,
        pool_ratio: float,
        kern_size: Sequence[int],
        in_dim: int,
        hidden_dim: int,
        out_dim: int,
        seq_len: int,
        num_nodes: int,
        num_classes: int,
        dropout: float = 0.5,
        activation: nn.Module | None = None,
        *,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        check_backend(backend)
        if gnn_model_type not in _CONVOLUTIONS:
            raise InputError(
                f"gnn_model_type is {gnn_model_type!r}, but must be 'dyGIN2d' or 'dyGCN2d'."
            )
        if num_layers < 1 or len(kern_size) != num_layers:
            raise InputError(
                f"num_layers is {num_layers} and kern_size is {list(kern_size)}, "
                "but there must be at least one layer, and a kernel for each."
            )
        if min(groups, num_nodes, *kern_size) < 1:
            raise InputError(f"{groups=}, {num_nodes=} and {kern_size=} must all be at least 1.")
        self.num_nodes, self.num_graphs, self.num_layers = num_nodes, groups, num_layers
        self.num_feats = seq_len + -seq_len % groups
        self.left_num_nodes = nodes = node_counts(num_nodes, pool_ratio, num_layers)
        self.dropout, self.backend = dropout, backend

        widths = [1, *[in_dim, *[hidden_dim] * num_layers][: num_layers - 1], out_dim]
        shapes = list(zip(widths, widths[1:], kern_size, strict=False))
        if num_layers == 1:
            shapes.append((hidden_dim, out_dim, kern_size[0]))  # Unused, but in their state dict.
        self.g_constr = multi_shallow_embedding(num_nodes, num_nodes, groups)
        self.tconvs = nn.ModuleList(
            nn.Conv2d(inputs, width, (1, kernel), padding=(0, (kernel - 1) // 2))
            for inputs, width, kernel in shapes
        )
        convolution = _CONVOLUTIONS[gnn_model_type]
        self.gconvs = nn.ModuleList(convolution(width, width, groups) for _, width, _ in shapes)
        self.bns = nn.ModuleList(nn.BatchNorm2d(width) for _, width, _ in shapes)
        self.diffpool = nn.ModuleList(
            Dense_TimeDiffPool2d(nodes[depth], nodes[depth + 1], kernel, (kernel - 1) // 2)
            for depth, kernel in enumerate(kern_size)
        )
        self.activation = nn.ReLU() if activation is None else activation
        self.linear = nn.Linear(out_dim, num_classes)

        # DistributedDataParallel would wait for the gradients of these.
        self.diffpool[-1].re_param.requires_grad_(False)
        for modules in (self.tconvs, self.gconvs, self.bns):
            modules[num_layers:].requires_grad_(False)

    def reset_parameters(self) -> None:
        """Draw every weight afresh, but keep the graph."""
        module: Any
        for module in (*self.tconvs, *self.gconvs, *self.bns, *self.diffpool, self.linear):
            module.reset_parameters()

    def forward(self, inputs: Tensor) -> Tensor:
        """(cases, 1, sensors, time) -> (cases, classes)."""
        if inputs.ndim != 4 or inputs.shape[1:3] != (1, self.num_nodes) or not inputs.shape[3]:
            raise InputError(
                f"inputs is {tuple(inputs.shape)}, "
                f"but this model takes (cases, 1, {self.num_nodes}, time)."
            )
        x = pad_to_slots(inputs.squeeze(1), self.num_graphs)
        layers = [self._layer(depth) for depth in range(self.num_layers)]
        order = fastest_order(x, layers, self.backend)
        return self.linear(embed(x, self.g_constr.graph(), layers, self.backend, order))

    def _layer(self, depth: int) -> Layer:
        parts: Any = (self.tconvs[depth], self.gconvs[depth], self.bns[depth], self.diffpool[depth])
        tconv, gconv, norm, pool = parts
        gin, kernel = isinstance(gconv, DenseGINConv2d), tconv.kernel_size[1]
        # With an even kernel their series shrinks, which only a single slot can bear.
        after = (kernel - 1) // 2 if self.num_graphs == 1 else kernel // 2
        return Layer(
            tconv.weight.squeeze(2),
            tconv.bias,
            (gconv.mlp if gin else gconv.lin).slot_maps(),
            gconv.eps if gin else None,
            None if gin else gconv.bias,
            pool.time_conv.weight.squeeze(2),
            pool.time_conv.bias,
            pool.re_param.squeeze(1) if depth < self.num_layers - 1 else None,
            norm,
            self.activation,
            self.dropout if self.training else 0.0,
            ((kernel - 1) // 2, after),
        )


def _map_sizes(maps: Any) -> tuple[int, int, int]:
    rows, inputs = maps.group_mlp.weight.shape[:2]
    return inputs, rows // maps.group_mlp.groups, maps.group_mlp.groups


def _twin_pool(pool: Any) -> Dense_TimeDiffPool2d:
    clusters, nodes, _, kernel = pool.time_conv.weight.shape
    return Dense_TimeDiffPool2d(nodes, clusters, kernel, pool.time_conv.padding[1])


def _twin_stack(model: Any) -> GNNStack:
    depth = model.num_layers
    slots, nodes, _ = model.g_constr.emb_s.shape
    filters = [tconv.weight for tconv in model.tconvs]
    kernels = [weight.shape[3] for weight in filters[:depth]]
    fast = GNNStack(
        "dyGIN2d" if hasattr(model.gconvs[0], "mlp") else "dyGCN2d",
        depth,
        slots,
        0.0,
        kernels,
        len(filters[0]),
        filters[-1].shape[1],
        model.linear.in_features,
        model.num_feats,
        nodes,
        model.linear.out_features,
        model.dropout,
        model.activation,
    )
    # The ratio is not kept, so the pooling layers take their sizes from the weights.
    fast.left_num_nodes = list(model.left_num_nodes)
    fast.diffpool = nn.ModuleList(_twin_pool(pool) for pool in model.diffpool)
    fast.diffpool[-1].re_param.requires_grad_(False)
    return fast


def _twin_embedding(model: Any) -> multi_shallow_embedding:
    slots, nodes, _ = model.emb_s.shape
    edges = int(model(model.emb_s.device)[0].count_nonzero())
    return multi_shallow_embedding(nodes, edges, slots)


def _twin_gin(model: Any) -> DenseGINConv2d:
    trained = isinstance(model.eps, nn.Parameter)
    return DenseGINConv2d(*_map_sizes(model.mlp), getattr(model, "init_eps", 0), trained)


#: How to build each class from an instance of the authors', by name.
CLASSES: dict[str, Callable[[Any], nn.Module]] = {
    "GNNStack": _twin_stack,
    "multi_shallow_embedding": _twin_embedding,
    "Group_Linear": lambda model: Group_Linear(
        *_map_sizes(model), model.group_mlp.bias is not None
    ),
    "DenseGINConv2d": _twin_gin,
    "DenseGCNConv2d": lambda model: DenseGCNConv2d(*_map_sizes(model.lin), model.bias is not None),
    "Dense_TimeDiffPool2d": _twin_pool,
}


def twin(model: Any) -> nn.Module:
    """A drop-in with the sizes of an instance of the authors' class, and fresh weights."""
    return CLASSES[type(model).__name__](model)
