"""HAGCN: a cosine graph for each patch, from which three stages keep ever fewer sensors."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from klink_fast.ops.backends import sum_dtype
from klink_fast.ops.batching import without_autocast
from klink_fast.reference.patches import (
    check_counts,
    check_fractions,
    check_sizes,
    cut_into_patches,
    even_patch_length,
)

#: The sensors for which the authors designed it. Its sums over neighbours are not normalised, so in
#: a larger graph they are scaled to this many, or the activations would grow with its square.
DESIGN_NODES = 14


def _directions(z: Tensor) -> Tensor:
    """Unit rows U, so that the cosine graph is U Uᵀ. A zero row has no edges."""
    return F.normalize(z, dim=-1, eps=1e-6)


def _propagate(directions: Tensor, features: Tensor) -> Tensor:
    """A·features, with A formed only where it is smaller than the features."""
    nodes, width = directions.shape[-2:]
    scaled = directions * min(1.0, DESIGN_NODES / nodes)
    if nodes <= width:
        return directions @ scaled.mT @ features
    return directions @ (scaled.mT @ features)


def _recur(lstm: Any, z: Tensor) -> Tensor:
    if z.is_cuda:
        # cuDNN gives gradients only in training mode, which changes nothing else here.
        lstm.train(torch.is_grad_enabled())
    # Under any autocast cuDNN would take float16, in which unscaled gradients vanish, and oneDNN
    # has no half-precision LSTM for a CPU with only AVX2.
    with without_autocast(z):
        return lstm(z.to(lstm.weight_ih_l0.dtype))[0]


def _perceptron(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


class _Stage(nn.Module):
    """A GIN layer and a graph convolution, after which the nodes of highest score stay."""

    def __init__(self, width: int, hidden: int, kept: int) -> None:
        super().__init__()
        self.kept = kept
        self.eps = nn.Parameter(torch.zeros(1))
        self.gin = _perceptron(width, hidden, hidden)
        self.convolution = nn.Linear(hidden, hidden)
        self.score = nn.Linear(hidden, 1)
        self.prior = _perceptron(hidden, max(1, hidden // 2), 1)

    def forward(self, directions: Tensor, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The kept rows of both (graphs, nodes, width) inputs, and the mean KL(score ‖ prior)."""
        # With a whole 1, torch 2.11's ONNX exporter fails.
        own = self.gin(_propagate(directions, features) + (1.0 + self.eps) * features)
        gathered = _propagate(directions, own)
        score, prior = (
            logits.log_softmax(1, dtype=sum_dtype(logits.dtype))
            for logits in (self.score(gathered), self.prior(own))
        )
        divergence = (score.exp() * (score - prior)).sum(1).mean()
        best = score.topk(min(self.kept, score.shape[1]), 1).indices
        directions, gathered = (
            x.gather(1, best.expand(-1, -1, x.shape[2])) for x in (directions, gathered)
        )
        return directions, F.leaky_relu(self.convolution(gathered)), divergence


class HAGCN(nn.Module):
    """HAGCN, with its recurrence kept inside one patch of one case.

    Sizes left at None follow from the data's shape; `settings` holds every keyword as resolved.

    Args:
        patch_length: time steps in a slot. It need not divide `length`.
        encoder_width: of the LSTMs, which run along the sensors, and of Z.
        hidden_dim: of the graph stages.
        head_dim: of the layer before the output.
        kept: the nodes left after each stage.
        dropout: rate after the second and third LSTM.
        kl_weight: the weight of the KL term in `forward_with_penalty`.
    """

    def __init__(
        self,
        num_sensors: int,
        length: int,
        num_outputs: int,
        *,
        patch_length: int | None = None,
        encoder_width: int = 60,
        hidden_dim: int = 64,
        head_dim: int = 32,
        kept: Sequence[int] = (10, 5, 1),
        dropout: float = 0.2,
        kl_weight: float = 100.0,
    ) -> None:
        super().__init__()
        check_sizes(num_sensors=num_sensors, length=length, num_outputs=num_outputs)
        if patch_length is None:
            patch_length = even_patch_length(length, 25)
        sizes = {
            "patch_length": patch_length,
            "encoder_width": encoder_width,
            "hidden_dim": hidden_dim,
            "head_dim": head_dim,
        }
        check_sizes(**sizes)
        check_counts("kept", kept)
        check_fractions(dropout=dropout)
        self.settings = {**sizes, "kept": list(kept), "dropout": dropout, "kl_weight": kl_weight}
        self.num_sensors, self.length, self.patch_length = num_sensors, length, patch_length
        self.slots, self.kl_weight = math.ceil(length / patch_length), kl_weight

        widths = [patch_length, encoder_width, 2 * encoder_width, encoder_width]
        self.encoder = nn.ModuleList(
            nn.LSTM(*pair, batch_first=True, bidirectional=True) for pair in pairwise(widths)
        )
        self.dropout = nn.Dropout(dropout)
        self.stages = nn.ModuleList(
            _Stage(hidden_dim if index else encoder_width, hidden_dim, nodes)
            for index, nodes in enumerate(kept)
        )
        self.head = nn.Linear(self.slots * len(kept) * hidden_dim, head_dim)
        self.output = nn.Linear(head_dim, num_outputs)

    def _features(self, x: Tensor) -> Tensor:
        """(cases, sensors, time) -> Z, (cases, slots, sensors, encoder width)."""
        z = cut_into_patches(x, self.num_sensors, self.length, self.patch_length).flatten(0, 1)
        for index, lstm in enumerate(self.encoder):
            onward, backward = _recur(lstm, z).chunk(2, -1)
            z = self.dropout(onward + backward) if index else onward + backward
        return F.leaky_relu(z).unflatten(0, (-1, self.slots))

    def _embed_features(self, z: Tensor) -> tuple[Tensor, Tensor]:
        features = z.flatten(0, 1)
        directions, readouts, divergences = _directions(features), [], []
        for stage in self.stages:
            directions, features, divergence = stage(directions, features)
            readouts.append(features.mean(1))
            divergences.append(divergence)
        readout = torch.cat(readouts, 1).view(-1, self.head.in_features)
        return self.head(readout).relu(), torch.stack(divergences).sum()

    def embed(self, x: Tensor) -> Tensor:
        """(cases, sensors, time) -> the features before the last layer, (cases, head_dim)."""
        return self._embed_features(self._features(x))[0]

    def forward_with_penalty(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The prediction, Z, and the weighted KL term, which alone trains the choice of nodes."""
        z = self._features(x)
        embedding, divergence = self._embed_features(z)
        return self.output(embedding), z, self.kl_weight * divergence

    def forward_with_features(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The prediction, and Z: (cases, slots, sensors, encoder width)."""
        return self.forward_with_penalty(x)[:2]

    def forward(self, x: Tensor) -> Tensor:
        """(cases, sensors, time) -> (cases, outputs)."""
        return self.forward_with_penalty(x)[0]

    @torch.no_grad()
    def graph(self, x: Tensor) -> Tensor:
        """The cosines between the sensors, averaged over the cases: (slots, sensors, sensors)."""
        directions = _directions(self._features(x))
        return torch.einsum("ctiw,ctjw->tij", directions, directions) / len(x)
