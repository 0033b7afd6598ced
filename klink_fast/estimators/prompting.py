"""K-Link's part in a fit: the words, and the wrapper that aligns a backbone with them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from klink_fast.knowledge import label_prompts
from klink_fast.knowledge.features import principal_components
from klink_fast.models.alignment import Alignment
from klink_fast.models.klink import KLink

# Of GPT-2's 768 dimensions, so many keep the knowledge graph for the report.
KEPT_WIDTH = 128


@dataclass(frozen=True)
class Prompting:
    """What K-Link's prompts say, who encodes them, and how the backbone is aligned with them."""

    task: str | None
    sensors: list[str] | None
    label_names: Mapping[Any, str] | Sequence[str] | None
    continuous: bool
    text_encoder: str | os.PathLike[str]
    alignment: Alignment

    def describe(self, y: np.ndarray) -> tuple[list[str], np.ndarray]:
        """The labels' descriptions, and each case's index among them."""
        return label_prompts(y, self.label_names, self.continuous)

    def settings(self, label_texts: list[str] | None) -> dict[str, Any]:
        return {
            "task": self.task,
            "sensor_texts": self.sensors,
            "label_texts": label_texts,
            "text_encoder": os.fspath(self.text_encoder),
            "alignment": asdict(self.alignment),
        }

    def wrap(self, backbone: nn.Module, shape: tuple[int, int], **options: Any) -> KLink:
        """`backbone`, whose cases are `shape`, under K-Link; see `KLink.from_prompts`."""
        return KLink.from_prompts(
            backbone,
            torch.zeros(1, *shape),
            task=self.task,
            sensor_names=self.sensors,
            alignment=self.alignment,
            text_encoder=self.text_encoder,
            **options,
        )


def compact_knowledge(model: nn.Module) -> np.ndarray | None:
    """The sensors' prompt features, (slots, sensors, width), at the precision they are saved in."""
    if not isinstance(model, KLink) or model.sensors is None:
        return None
    features = model.sensors.features
    width = min(KEPT_WIDTH, features.shape[-1], features[..., 0].numel())
    components = principal_components(features, width)
    # Only directions matter, and raw features can pass float16's range.
    return (components / components.abs().max().clamp(min=1)).half().float().cpu().numpy()
