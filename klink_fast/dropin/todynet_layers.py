"""The layers of the authors' TodyNet. Activations are (cases, channels, nodes, time)."""

import torch
from torch import Tensor, nn

from klink_fast.errors import InputError
from klink_fast.ops.dygin import check_graph, mixing, propagate
from klink_fast.ops.layout import contiguous
from klink_fast.ops.pooling import pool_graph

# With fewer nodes, a CPU convolves faster if they are contiguous. With more, the gradient is slow.
_NODES_LAST_BELOW = 384


class Group_Linear(nn.Module):
    """A map of the channels for each slot."""

    def __init__(
        self, in_channels: int, out_channels: int, groups: int = 1, bias: bool = False
    ) -> None:
        super().__init__()
        self.out_channels, self.groups = out_channels, groups
        self.group_mlp = nn.Conv2d(
            in_channels * groups, out_channels * groups, 1, groups=groups, bias=bias
        )

    def reset_parameters(self) -> None:
        """Draw the weights afresh."""
        self.group_mlp.reset_parameters()

    def slot_maps(self) -> Tensor:
        """The weights as (slots, out, in)."""
        return self.group_mlp.weight.reshape(self.groups, self.out_channels, -1)

    def forward(self, x: Tensor, is_reshape: bool) -> Tensor:
        """-> (cases, out, slots, nodes, steps), the layout that x has too if `is_reshape`."""
        inputs = self.group_mlp.weight.shape[1]
        if is_reshape:
            fits = x.ndim == 5 and x.shape[1:3] == (inputs, self.groups)
        else:
            fits = x.ndim == 4 and x.shape[1] == inputs and x.shape[3] % self.groups == 0
        if not fits:
            raise InputError(
                f"x is {tuple(x.shape)}, but this layer takes {inputs} channels "
                f"in {self.groups} equal slots ({is_reshape=})."
            )
        slots = x if is_reshape else x.unflatten(3, (self.groups, -1)).transpose(2, 3)
        out = torch.einsum("goc,bcgns->bogns", self.slot_maps(), slots)
        if self.group_mlp.bias is None:
            return out
        return out + self.group_mlp.bias.view(self.groups, -1).T[:, :, None, None].to(out.dtype)


def _in_time_order(slots: Tensor) -> Tensor:
    return slots.transpose(2, 3).flatten(3)


class DenseGINConv2d(nn.Module):
    """DyGIN: the neighbours, (1 + ε) times the node and the previous slot, then a slot's map."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        groups: int = 1,
        eps: float = 0,
        train_eps: bool = True,
    ) -> None:
        super().__init__()
        self.init_eps = eps
        start = torch.full((1,), float(eps))
        self.eps = nn.Parameter(start) if train_eps else nn.Buffer(start)
        self.mlp = Group_Linear(in_channels, out_channels, groups)

    def reset_parameters(self) -> None:
        """Draw the weights afresh, and restore ε."""
        self.mlp.reset_parameters()
        nn.init.constant_(self.eps, self.init_eps)

    def forward(self, x: Tensor, adj: Tensor, add_loop: bool = True) -> Tensor:
        """`adj` is (slots, nodes, nodes), not normalised. Without `add_loop`, 1 + ε is 0."""
        check_graph(x, adj, self.mlp.groups)
        eps = self.eps if add_loop else torch.full_like(self.eps, -1)
        return _in_time_order(self.mlp(propagate(x, mixing(adj, eps)).transpose(2, 3), True))


class DenseGCNConv2d(nn.Module):
    """A graph convolution with each slot's own graph and map."""

    def __init__(
        self, in_channels: int, out_channels: int, groups: int = 1, bias: bool = True
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels = in_channels, out_channels
        self.bias = nn.Parameter(torch.zeros(out_channels)) if bias else None
        self.lin = Group_Linear(in_channels, out_channels, groups)

    def reset_parameters(self) -> None:
        """Draw the weights afresh."""
        self.lin.reset_parameters()
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, adj: Tensor, add_loop: bool = True) -> Tensor:
        """`adj` is (slots, nodes, nodes), not normalised. `add_loop` adds I to it first."""
        check_graph(x, adj, self.lin.groups)
        # Without loops, this is GIN's map with no weight on the node and no previous slot.
        mix = mixing(adj, None if add_loop else adj.new_full((1,), -1))._replace(carry=False)
        out = _in_time_order(self.lin(propagate(x, mix).transpose(2, 3), True))
        return out if self.bias is None else out + self.bias[:, None, None].to(out.dtype)


class Dense_TimeDiffPool2d(nn.Module):
    """Temporal graph pooling: a convolution in time over the nodes, and M A Mᵀ."""

    def __init__(self, pre_nodes: int, pooled_nodes: int, kern_size: int, padding: int) -> None:
        super().__init__()
        self.re_param = nn.Parameter(torch.empty(kern_size, 1))
        self.time_conv = nn.Conv2d(pre_nodes, pooled_nodes, (1, kern_size), padding=(0, padding))
        nn.init.kaiming_uniform_(self.re_param, nonlinearity="relu")

    def reset_parameters(self) -> None:
        """Draw the weights afresh."""
        self.time_conv.reset_parameters()
        nn.init.kaiming_uniform_(self.re_param, nonlinearity="relu")

    def forward(self, x: Tensor, adj: Tensor) -> tuple[Tensor, Tensor]:
        """The pooled series, and the pooled graph (slots, clusters, clusters)."""
        nodes = self.time_conv.in_channels
        if x.ndim != 4 or x.shape[2] != nodes:
            raise InputError(
                f"x is {tuple(x.shape)}, but this layer takes (cases, channels, {nodes}, time)."
            )
        pooled, _ = pool_graph(self.time_conv.weight.squeeze(2), self.re_param.squeeze(1), adj)
        x = contiguous(x.mT).mT if x.is_cpu and nodes < _NODES_LAST_BELOW else x
        return self.time_conv(x.transpose(1, 2)).transpose(1, 2), pooled
