"""K-Link's losses as the paper writes them (Wang et al., arXiv 2403.03645), over any backbone."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from klink_fast.reference.losses import edge_mse, info_nce


class Target(nn.Module):
    """Prompt features, (..., e), and the trained map that takes them to (..., width)."""

    features: Tensor

    def __init__(self, features: Tensor, width: int) -> None:
        super().__init__()
        self.register_buffer("features", features, persistent=False)
        self.map = nn.Linear(features.shape[-1], width)

    def forward(self) -> Tensor:
        return self.map(self.features)


class Readout(nn.Module):
    """A linear map from (cases, slots, sensors, width) to (cases, width), through 8 summaries."""

    def __init__(self, nodes: int, width: int) -> None:
        super().__init__()
        self.summaries = nn.Parameter(torch.randn(8, nodes) / nodes**0.5)
        self.map = nn.Linear(8 * width, width)

    def forward(self, z: Tensor) -> Tensor:
        return self.map(torch.einsum("rn,bnd->brd", self.summaries, z.flatten(1, 2)).flatten(1))


class KLink(nn.Module):
    """The twin of `models.KLink` with a trained target, in one process; same state dict.

    Args:
        backbone: a module with `forward_with_features`.
        knowledge: the sensors' features, (slots, sensors, e), and the labels', (labels, e).
        width: of the backbone's features.
        form, sensor_weight, label_weight, edge_weight, temperature: as in `models.Alignment`.
    """

    def __init__(
        self,
        backbone: nn.Module,
        knowledge: tuple[Tensor, Tensor],
        width: int,
        *,
        form: str = "bounded",
        sensor_weight: float = 1e-4,
        label_weight: float = 1e-2,
        edge_weight: float = 1e-3,
        temperature: float = 0.1,
    ) -> None:
        super().__init__()
        sensors, labels = knowledge
        self.backbone: Any = backbone
        self.sensors, self.labels = Target(sensors, width), Target(labels, width)
        self.readout = Readout(sensors.shape[0] * sensors.shape[1], width)
        self.bounded, self.temperature = form == "bounded", temperature
        self.weights = sensor_weight, label_weight, edge_weight

    def forward(self, x: Tensor) -> Tensor:
        """(cases, sensors, time) -> (cases, outputs)."""
        return self.backbone(x)

    def forward_with_loss(self, x: Tensor, label_index: Tensor) -> tuple[Tensor, Tensor]:
        """The prediction, and the scalar to add to the task's mean loss."""
        if hasattr(self.backbone, "forward_with_penalty"):
            prediction, z, penalty = self.backbone.forward_with_penalty(x)
        else:
            (prediction, z), penalty = self.backbone.forward_with_features(x), 0
        cases, slots, sensors, _ = z.shape
        p, g, readout = self.sensors(), self.labels()[label_index], self.readout(z)
        tau = self.temperature
        if self.bounded:
            z, p, g, readout = (normalize(v, dim=-1, eps=1e-3) for v in (z, p, g, readout))
            # Scaled to what they would be at the paper's 100 cases, 10 slots and 14 sensors.
            terms = 100 * 10
            sensor = info_nce(z, p, tau).mean() * math.log(14, max(sensors, 2))
            label = info_nce(readout, g, tau, groups=label_index) * math.log(100, max(cases, 2))
            edge = edge_mse(z, p / math.sqrt(2), 1 / 2).mean()
        else:
            terms = cases * slots
            sensor = info_nce(z, p, tau, exclude_positive=True).mean()
            label = info_nce(readout, g, tau, exclude_positive=True)
            edge = edge_mse(z, p, g.square().sum(-1, keepdim=True)).mean()

        embeddings = getattr(self.backbone, "edge_embeddings", lambda: None)()
        if embeddings is not None and sensors > 1:
            theta, psi = embeddings
            gap = (theta[:, :, None] * psi[:, None] - (p @ p.mT).detach()).square()
            gap = gap * (1 - torch.eye(sensors, dtype=gap.dtype, device=gap.device))
            edge = edge + gap.sum((1, 2)).mean() / (sensors * (sensors - 1))
        sensor_weight, label_weight, edge_weight = self.weights
        loss = terms * (sensor_weight * sensor + edge_weight * edge) + label_weight * label
        return prediction, loss + penalty
