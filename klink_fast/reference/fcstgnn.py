"""FC-STGNN in plain PyTorch."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from klink_fast.errors import InputError
from klink_fast.reference.patches import (
    check_choice,
    check_fractions,
    check_sizes,
    convolution_block,
    cut_into_patches,
    encoded_length,
)


class Windowing(NamedTuple):
    """`number` windows of `size` slots, `stride` apart. The last stops at the series' end."""

    size: int
    stride: int
    number: int

    @classmethod
    def covering(cls, slots: int, size: int, stride: int) -> "Windowing":
        """The fewest windows that reach the last slot."""
        size = min(size, slots)
        return cls(size, stride, math.ceil((slots - size) / stride) + 1)

    def starts(self, slots: int) -> list[int]:
        """The first slot of each window."""
        return [min(index * self.stride, slots - self.size) for index in range(self.number)]

    def copies(self, x: Tensor) -> Tensor:
        """(cases, slots, ...) -> (cases, windows, size, ...)."""
        windows = x.unfold(1, self.size, self.stride).movedim(-1, 2)
        if windows.shape[1] >= self.number:
            return windows[:, : self.number]
        return torch.cat([windows, x[:, None, -self.size :]], 1)


def correlation_graph(features: Tensor) -> Tensor:
    """Each row's softmax of leaky dot products with the other nodes; a lone node gets itself.

    (..., nodes, width) -> (..., nodes, nodes).
    """
    scores = F.leaky_relu(features @ features.mT)
    if scores.shape[-1] > 1:
        diagonal = torch.eye(scores.shape[-1], dtype=torch.bool, device=scores.device)
        scores = scores.masked_fill(diagonal, -math.inf)
    return scores.softmax(-1)


def decay_table(size: int, sensors: int, decay: float, like: Tensor) -> Tensor:
    """δ^|τ_i − τ_j| for the nodes of one window: (size·sensors, size·sensors)."""
    slot = torch.arange(size * sensors, device=like.device) // sensors
    return decay ** (slot[:, None] - slot).abs().to(like.dtype)


def window_attention(query: Tensor, value: Tensor, windows: Windowing, decay: float) -> Tensor:
    """A·value in each window, where A = (correlation graph of `query` + I) ∘ decay table.

    Args:
        query: (cases, slots, sensors, width).
        value: (cases, slots, sensors, channels).

    Returns:
        (cases, windows, size, sensors, channels).
    """
    sensors = query.shape[2]
    query, value = windows.copies(query).flatten(2, 3), windows.copies(value).flatten(2, 3)
    graph = correlation_graph(query)
    out = (graph * decay_table(windows.size, sensors, decay, graph)) @ value + value
    return out.unflatten(2, (windows.size, sensors))


def position_table(slots: int, width: int) -> Tensor:
    """Sines and cosines of base 100, interleaved: (slots, width)."""
    angles = torch.arange(slots)[:, None] * 100 ** (-torch.arange(0, width, 2) / width)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)


def encoder_blocks(
    pooled: bool, width: int, channels: int, kernel_size: int, dropout: float
) -> list[nn.Sequential]:
    """The paper's encoder for remaining life, or with `pooled` its deeper one for classes."""
    first = convolution_block(1, width, kernel_size, kernel_size // 2, pooled, dropout)
    if not pooled:
        return [first, convolution_block(width, channels, kernel_size, 1, pooled)]
    second = convolution_block(width, 2 * width, kernel_size, 2, pooled)
    return [first, second, convolution_block(2 * width, channels, kernel_size, 3, pooled)]


class GraphBlock(nn.Module):
    """One fully connected graph for each window of slots, then pooling over the window."""

    def __init__(self, hidden_dim: int, windows: Windowing, decay: float, pooling: str) -> None:
        super().__init__()
        self.windows, self.decay, self.pooling = windows, decay, pooling
        self.query = nn.Linear(2 * hidden_dim, 2 * hidden_dim)
        self.input_norm = nn.BatchNorm1d(2 * hidden_dim)
        self.message = nn.Linear(2 * hidden_dim, hidden_dim)
        self.output_norm = nn.BatchNorm1d(hidden_dim)

    def forward(self, v: Tensor) -> Tensor:
        """(cases, slots, sensors, 2·hidden) -> (cases, windows, sensors, hidden)."""
        size, sensors = self.windows.size, v.shape[2]
        nodes = self.windows.copies(v).flatten(2, 3)
        graph = correlation_graph(self.query(nodes))
        nodes = self.input_norm(nodes.flatten(0, 2)).view(nodes.shape)
        y = self.message((graph * decay_table(size, sensors, self.decay, graph)) @ nodes + nodes)
        y = F.leaky_relu(self.output_norm(y.flatten(0, 2)))
        y = y.unflatten(0, (-1, self.windows.number, size, sensors))
        return y.mean(2) if self.pooling == "mean" else y.max(2).values


def _automatic_sizes(sensors: int, length: int, encoder: str | None) -> dict[str, Any]:
    """The paper's FD002 sizes for short or wide data, and its UCI-HAR sizes for the rest."""
    if encoder is None:
        encoder = "plain" if length <= 64 or sensors > 64 else "pooled"
    check_choice("encoder", encoder, ("plain", "pooled"))
    if encoder == "plain":
        sizes = (min(length, max(2, math.ceil(length / 10))), 8, 12, 2, 8)
    else:
        sizes = (math.ceil(length / min(max(round(length / 64), 2), 16)), 48, 18, 6, 16)
    names = ("patch_length", "encoder_width", "encoder_channels", "kernel_size", "hidden_dim")
    return {"encoder": encoder, **dict(zip(names, sizes, strict=True))}


class FCSTGNN(nn.Module):
    """The twin of `klink_fast.models.FCSTGNN`, which documents the arguments."""

    positions: Tensor

    def __init__(
        self,
        num_sensors: int,
        length: int,
        num_outputs: int,
        *,
        patch_length: int | None = None,
        encoder: str | None = None,
        encoder_width: int | None = None,
        encoder_channels: int | None = None,
        kernel_size: int | None = None,
        hidden_dim: int | None = None,
        windows: Sequence[Sequence[int]] = ((2, 1), (2, 2)),
        decay: float = 0.7,
        pooling: str = "mean",
        encoder_dropout: float = 0.0,
        dropout: float = 0.1,
        head_slope: float = 0.0,
    ) -> None:
        super().__init__()
        check_sizes(num_sensors=num_sensors, length=length, num_outputs=num_outputs)
        check_choice("pooling", pooling, ("mean", "max"))
        check_fractions(decay=decay, encoder_dropout=encoder_dropout, dropout=dropout)
        check_fractions(head_slope=head_slope)
        _check_windows(windows)
        given: dict[str, Any] = {
            "patch_length": patch_length,
            "encoder_width": encoder_width,
            "encoder_channels": encoder_channels,
            "kernel_size": kernel_size,
            "hidden_dim": hidden_dim,
        }
        given = {name: size for name, size in given.items() if size is not None}
        check_sizes(**given)
        sizes = _automatic_sizes(num_sensors, length, encoder) | given
        self.settings = sizes | {
            "windows": [list(pair) for pair in windows],
            "decay": decay,
            "pooling": pooling,
            "encoder_dropout": encoder_dropout,
            "dropout": dropout,
            "head_slope": head_slope,
        }
        self.num_sensors, self.length = num_sensors, length
        self.patch_length, hidden = sizes["patch_length"], sizes["hidden_dim"]
        self.slots = math.ceil(length / self.patch_length)

        channels, pooled = sizes["encoder_channels"], sizes["encoder"] == "pooled"
        blocks = encoder_blocks(
            pooled, sizes["encoder_width"], channels, sizes["kernel_size"], encoder_dropout
        )
        self.encoder = nn.Sequential(*blocks)
        features = channels * encoded_length(blocks, self.patch_length)
        self.projection = nn.Linear(features, 2 * hidden)
        self.projection_norm = nn.BatchNorm1d(2 * hidden)
        self.register_buffer("positions", position_table(self.slots, 2 * hidden))
        self.dropout = nn.Dropout(dropout)
        coverings = [Windowing.covering(self.slots, *pair) for pair in windows]
        self.blocks = nn.ModuleList(GraphBlock(hidden, each, decay, pooling) for each in coverings)
        self.head = nn.Sequential(
            nn.Linear(hidden * num_sensors * sum(each.number for each in coverings), 2 * hidden),
            nn.LeakyReLU(head_slope),
            nn.Linear(2 * hidden, 2 * hidden),
            nn.LeakyReLU(head_slope),
            nn.Linear(2 * hidden, hidden),
            nn.LeakyReLU(head_slope),
        )
        self.output = nn.Linear(hidden, num_outputs)

    def encode(self, patches: Tensor) -> Tensor:
        """(patches, patch length) -> (patches, 2·hidden)."""
        return self.projection_norm(self.projection(self.encoder(patches[:, None]).flatten(1)))

    def relate(self, v: Tensor) -> list[Tensor]:
        """(cases, slots, sensors, 2·hidden) -> each block's (cases, windows, sensors, hidden)."""
        return [block(v) for block in self.blocks]

    def features(self, x: Tensor) -> Tensor:
        """(cases, sensors, time) -> Z, (cases, slots, sensors, 2·hidden)."""
        patches = cut_into_patches(x, self.num_sensors, self.length, self.patch_length)
        return self.encode(patches.flatten(0, 2)).unflatten(0, (-1, self.slots, self.num_sensors))

    def _with_positions(self, z: Tensor) -> Tensor:
        return self.dropout(z + self.positions[:, None].to(z.dtype))

    def _related(self, z: Tensor) -> Tensor:
        return torch.cat(self.relate(self._with_positions(z)), 1).flatten(1)

    def embed(self, x: Tensor) -> Tensor:
        """(cases, sensors, time) -> the features before the last layer, (cases, hidden)."""
        return self.head(self._related(self.features(x)))

    def forward_with_features(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The prediction, and Z: (cases, slots, sensors, 2·hidden)."""
        z = self.features(x)
        return self.output(self.head(self._related(z))), z

    def forward(self, x: Tensor) -> Tensor:
        """(cases, sensors, time) -> (cases, outputs)."""
        return self.output(self.embed(x))


def _check_windows(windows: Any) -> None:
    pairs = windows if isinstance(windows, Sequence) else ()
    if not pairs or not all(isinstance(pair, Sequence) and len(pair) == 2 for pair in pairs):
        raise InputError(
            f"windows is {windows!r}, but must list (size, stride) pairs, as in ((2, 1), (2, 2))."
        )
    for size, stride in pairs:
        check_sizes(**{"A window's size": size, "A window's stride": stride})
        if stride > size:
            raise InputError(
                f"windows has the size {size} with the stride {stride}, which would skip readings; "
                "a stride may be the size at most."
            )
