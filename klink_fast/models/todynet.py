"""TodyNet on the fused layers."""

from typing import Any

from torch import Tensor

from klink_fast.nn import todynet as stack
from klink_fast.ops.backends import check_backend
from klink_fast.ops.slot_features import slot_features
from klink_fast.ops.topk import topk_graph
from klink_fast.reference import todynet as reference
from klink_fast.reference.graph import FactoredGraph
from klink_fast.reference.todynet_layer import Layer


class TodyNet(reference.TodyNet):
    """`reference.TodyNet`, with its options, weights and numbers, computed in a faster order.

    Args:
        num_sensors: N.
        length: the series' usual length. No weight depends on it, and any length runs.
        num_outputs: classes, or regression targets.
        backend: "auto", "torch" or "triton".
        options: those of `reference.TodyNet`.
    """

    def __init__(
        self,
        num_sensors: int,
        length: int,
        num_outputs: int,
        *,
        backend: str = "auto",
        **options: Any,
    ) -> None:
        check_backend(backend)
        super().__init__(num_sensors, length, num_outputs, **options)
        self.backend = backend

    def forward_with_features(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The prediction, and K-Link's Z: (cases, slots, sensors, first width)."""
        x, layers = self._padded(x), self._layers()
        order = stack.fastest_order(x, layers, self.backend)
        # The kernel filters one channel, and summarised runs are few enough to do without it.
        fused = self.stride == 1 and order == "reordered" and stack.runs_kernels(x, self.backend)
        prediction = self.head(self._embed(x, layers, order))
        return prediction, slot_features(x, layers[0], self.slots, fused)

    def embed(self, x: Tensor) -> Tensor:
        """The features before the last linear map, (cases, last width)."""
        x, layers = self._padded(x), self._layers()
        return self._embed(x, layers, stack.fastest_order(x, layers, self.backend))

    def _embed(self, x: Tensor, layers: list[Layer], order: stack.Order) -> Tensor:
        adj: stack.Adjacency
        if self.embeddings is None or order != "reordered":
            adj = self._adjacency()
        else:
            theta, psi = self.embeddings
            factors = topk_graph(theta, psi, self.edges, self.weighted, self.backend)
            adj = FactoredGraph(*(factor.expand(self.slots, -1, -1) for factor in factors))
        return stack.embed(x, adj, layers, self.backend, order)
