"""What K-Link, the estimators and the report ask of a model."""

from typing import Protocol

from torch import Tensor


class Backbone(Protocol):
    """Any `nn.Module` with these two methods can be trained under K-Link.

    The library's own backbones are built as `Model(num_sensors, length, num_outputs, ...)`, and add
    `embed(x)`, the (cases, width) features before the last layer, and `graph(x)`, the
    (slots, sensors, sensors) edges that the model uses, averaged over the cases.
    """

    def forward(self, x: Tensor) -> Tensor:
        """(cases, sensors, time) -> (cases, outputs)."""

    def forward_with_features(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The prediction, and the features Z that K-Link aligns: (cases, slots, sensors, width)."""
