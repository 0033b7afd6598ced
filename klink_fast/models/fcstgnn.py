"""FC-STGNN: a fully connected graph over the sensors of each few neighbouring patches."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from klink_fast.nn.parts import in_parts, is_separable
from klink_fast.nn.patch_encoder import encode_patches, largest_activation
from klink_fast.nn.window_graph import graph_blocks
from klink_fast.ops.backends import check_backend
from klink_fast.reference import fcstgnn as reference


def _paper(encoder: str, *sizes: int, **others: float) -> dict[str, Any]:
    names = ("patch_length", "encoder_width", "encoder_channels", "kernel_size", "hidden_dim")
    return {"encoder": encoder, **dict(zip(names, sizes, strict=True)), **others}


#: The authors' settings, as keywords of `FCSTGNN`. Their series have 30 steps in FD001, 50 in the
#: rest of C-MAPSS, 128 in UCI-HAR and 300 in ISRUC.
PAPER_SETTINGS = {
    "FD001": _paper("plain", 5, 8, 32, 2, 8),
    "FD002": _paper("plain", 5, 8, 12, 2, 8),
    "FD003": _paper("plain", 2, 8, 6, 2, 24),
    "FD004": _paper("plain", 5, 8, 6, 2, 8),
    "HAR": _paper("pooled", 64, 48, 18, 6, 16),
    "ISRUC": _paper("pooled", 75, 24, 24, 5, 16, decay=0.8, encoder_dropout=0.4),
}


class FCSTGNN(reference.FCSTGNN):
    """FC-STGNN, whose memory grows linearly with the sensors.

    Sizes left at None follow from the data's shape; `settings` holds every keyword as resolved.

    Args:
        patch_length: time steps in a slot. It need not divide `length`.
        encoder: "plain" (two convolutions) or "pooled" (three, each halving the length).
        encoder_width: channels of the encoder's first convolution.
        encoder_channels: channels of its last.
        kernel_size: of its convolutions.
        hidden_dim: channels that a graph block gives each sensor; Z has twice as many.
        windows: (size, stride) of each graph block's window, in slots.
        decay: the factor on an edge for each slot that it spans.
        pooling: "mean" or "max", over a window's slots.
        encoder_dropout: rate after the encoder's first convolution.
        dropout: rate on the graph blocks' input.
        head_slope: of the head's ReLUs below zero. At 0, as in the paper, a case can turn them all
            off, and a regression then has a floor.
        backend: "auto", "torch" or "triton".
    """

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
        backend: str = "auto",
    ) -> None:
        check_backend(backend)
        super().__init__(
            num_sensors,
            length,
            num_outputs,
            patch_length=patch_length,
            encoder=encoder,
            encoder_width=encoder_width,
            encoder_channels=encoder_channels,
            kernel_size=kernel_size,
            hidden_dim=hidden_dim,
            windows=windows,
            decay=decay,
            pooling=pooling,
            encoder_dropout=encoder_dropout,
            dropout=dropout,
            head_slope=head_slope,
        )
        self.backend = backend

    def encode(self, patches: Tensor) -> Tensor:
        """(patches, patch length) -> (patches, 2·hidden)."""
        blocks = list(self.encoder)
        return encode_patches(patches, blocks, self.projection, self.projection_norm, self.backend)

    def relate(self, v: Tensor) -> list[Tensor]:
        """(cases, slots, sensors, 2·hidden) -> each block's (cases, windows, sensors, hidden)."""
        blocks: list[Any] = list(self.blocks)
        return graph_blocks(v, blocks, self.backend)

    def embed(self, x: Tensor) -> Tensor:
        """(cases, sensors, time) -> the features before the last layer, (cases, hidden)."""
        values = largest_activation(self.num_sensors * self.length, self.encoder)
        steps = [self.features, self._related]
        return self.head(in_parts(steps, x, values, lambda: is_separable(self)))

    @torch.no_grad()
    def graph(self, x: Tensor) -> Tensor:
        """The attention among the sensors of each slot: (slots, sensors, sensors).

        It is the mean over the cases and over the windows that hold the slot. Row i is what sensor
        i reads; the rest of its attention goes to the window's other slots.
        """
        v = self._with_positions(self.features(x))
        sensors = self.num_sensors
        total = v.new_zeros(self.slots, sensors, sensors, dtype=torch.float32)
        copies = total.new_zeros(self.slots, 1, 1)
        blocks: Any = self.blocks
        for block in blocks:
            query, size = block.query(v), block.windows.size
            cases_at_once = max(1, 2**22 // (size * sensors) ** 2)
            for start in block.windows.starts(self.slots):
                held = slice(start, start + size)
                for nodes in query[:, held].flatten(1, 2).split(cases_at_once):
                    graph = reference.correlation_graph(nodes).sum(0, dtype=total.dtype)
                    by_slot = graph.view(size, sensors, size, sensors)
                    total[held] += by_slot.diagonal(dim1=0, dim2=2).movedim(-1, 0)
                copies[held] += len(x)
        return total / copies
