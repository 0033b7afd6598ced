"""HierCorrPool: one graph for each case, pooled into a few clusters."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from klink_fast.errors import InputError
from klink_fast.nn.norm import BatchNorm, batch_norm
from klink_fast.reference.fcstgnn import correlation_graph
from klink_fast.reference.patches import (
    check_counts,
    check_fractions,
    check_sizes,
    convolution_block,
    cut_into_patches,
    encoded_length,
)

#: The most weights that a model may have. Adam needs 16 bytes for each.
MAX_WEIGHTS = 250_000_000


class _Pooling(nn.Module):
    """Softly assigns the nodes to clusters, then passes one message among the clusters."""

    def __init__(self, nodes: int, width: int, clusters: int, new_width: int) -> None:
        super().__init__()
        self.summary = nn.Linear(width, clusters)
        self.assignment = nn.Linear(nodes + clusters, clusters)
        self.message = nn.Linear(width, new_width)

    def forward(self, graph: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """(cases, nodes, nodes) and (cases, nodes, width) -> the same for the clusters."""
        summary = self.summary(graph @ features).sigmoid()
        shares = self.assignment(torch.cat([graph, summary], -1)).mT.softmax(-1)
        graph = shares @ graph @ shares.mT
        return graph, F.leaky_relu(self.message(graph @ shares @ features))


class HierCorrPool(nn.Module):
    """HierCorrPool, for up to about 160 sensors.

    Its encoder mixes all sensors, so its weights grow with their square, and a node is a slice of
    the encoder's channels: only K-Link's alignment ties node i to sensor i.
    Sizes left at None follow from the data's shape; `settings` holds every keyword as resolved.

    Args:
        patch_length: time steps in a patch. It need not divide `length`.
        hidden_dim: channels for each sensor in the encoder's first convolution.
        embedding_dim: the size of the pieces in which the encoder's output is dealt to the nodes;
            `hidden_dim` by default. The head is three times as wide.
        clusters: the nodes left after each pooling.
        dropout: rate after the encoder's first convolution.
        leaky_output: end with a leaky ReLU, as the authors' program does. It squashes negative
            targets and logits a hundredfold.
    """

    def __init__(
        self,
        num_sensors: int,
        length: int,
        num_outputs: int,
        *,
        patch_length: int | None = None,
        hidden_dim: int = 10,
        embedding_dim: int | None = None,
        clusters: Sequence[int] = (6,),
        dropout: float = 0.35,
        leaky_output: bool = False,
    ) -> None:
        super().__init__()
        check_sizes(num_sensors=num_sensors, length=length, num_outputs=num_outputs)
        if patch_length is None:
            patch_length = max(min(10, math.ceil(length / 5)), math.ceil(length / 32))
        if embedding_dim is None:
            embedding_dim = hidden_dim
        check_sizes(patch_length=patch_length, hidden_dim=hidden_dim, embedding_dim=embedding_dim)
        check_counts("clusters", clusters)
        check_fractions(dropout=dropout)
        self.settings = {
            "patch_length": patch_length,
            "hidden_dim": hidden_dim,
            "embedding_dim": embedding_dim,
            "clusters": list(clusters),
            "dropout": dropout,
            "leaky_output": leaky_output,
        }
        self.num_sensors, self.length, self.patch_length = num_sensors, length, patch_length
        self.embedding_dim, self.leaky_output = embedding_dim, leaky_output

        with torch.device("meta"):
            self._build(hidden_dim, clusters, dropout, num_outputs)
        weights = sum(weight.numel() for weight in self.parameters())
        if weights > MAX_WEIGHTS:
            raise InputError(
                f"HierCorrPool would have {weights:,} weights for {num_sensors} sensors and "
                f"patches of {patch_length} in {length} steps, and its limit is {MAX_WEIGHTS:,}. "
                "The backbones 'fcstgnn', 'todynet' and 'hagcn' fit such data."
            )
        self._build(hidden_dim, clusters, dropout, num_outputs)

    def _build(self, hidden: int, clusters: Sequence[int], dropout: float, outputs: int) -> None:
        sensors, piece = self.num_sensors, self.embedding_dim
        channels = sensors * hidden
        self.encoder = nn.ModuleList(
            [
                convolution_block(sensors * self.patch_length, channels, 8, 4, True, dropout),
                convolution_block(channels, 2 * channels, 8, 4, True),
                convolution_block(2 * channels, 4 * channels, 8, 4, True),
            ]
        )
        patches = math.ceil(self.length / self.patch_length)
        width = 4 * hidden * encoded_length(self.encoder, patches)
        if width % piece:
            raise InputError(f"embedding_dim is {piece}, but must divide a node's width, {width}.")
        widths = [width, *[3 * width] * len(clusters)]
        if len(clusters) > 1:
            widths[1] = 2 * width
        self.poolings = nn.ModuleList(
            map(_Pooling, [sensors, *clusters], widths, clusters, widths[1:])
        )
        self.head = nn.Linear(3 * width * clusters[-1], 3 * piece)
        self.output = nn.Linear(3 * piece, outputs)

    def _nodes(self, x: Tensor) -> Tensor:
        """(cases, sensors, time) -> (cases, nodes, width)."""
        x = cut_into_patches(x, self.num_sensors, self.length, self.patch_length).flatten(2).mT
        for layer in (layer for block in self.encoder for layer in block.children()):
            x = batch_norm(layer, x) if isinstance(layer, BatchNorm) else layer(x)
        pieces = x.mT.flatten(1).unflatten(1, (-1, self.num_sensors, self.embedding_dim))
        return pieces.transpose(1, 2).flatten(2)

    def _embed_nodes(self, features: Tensor) -> Tensor:
        graph = correlation_graph(features)
        graph = graph + torch.eye(self.num_sensors, dtype=graph.dtype, device=graph.device)
        for pooling in self.poolings:
            graph, features = pooling(graph, features)
        return F.leaky_relu(self.head(features.flatten(1)))

    def embed(self, x: Tensor) -> Tensor:
        """(cases, sensors, time) -> the features before the last layer, (cases, width)."""
        return self._embed_nodes(self._nodes(x))

    def forward_with_features(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The prediction, and Z with its one slot: (cases, 1, sensors, width)."""
        nodes = self._nodes(x)
        y = self.output(self._embed_nodes(nodes))
        return F.leaky_relu(y) if self.leaky_output else y, nodes[:, None]

    def forward(self, x: Tensor) -> Tensor:
        """(cases, sensors, time) -> (cases, outputs)."""
        return self.forward_with_features(x)[0]

    @torch.no_grad()
    def graph(self, x: Tensor) -> Tensor:
        """What each node reads from the others, averaged over the cases: (1, sensors, sensors)."""
        return correlation_graph(self._nodes(x)).mean(0, keepdim=True)
