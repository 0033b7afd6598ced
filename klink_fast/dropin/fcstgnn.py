"""FC-STGNN under its authors' class names, signatures and state-dict keys, on the fast layers."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from klink_fast.errors import InputError
from klink_fast.nn.parts import in_parts, is_separable
from klink_fast.nn.patch_encoder import encode_patches, largest_activation
from klink_fast.nn.window_graph import GraphLayers, graph_blocks
from klink_fast.reference.fcstgnn import Windowing, decay_table, encoder_blocks, position_table
from klink_fast.reference.patches import check_choice, check_sizes, encoded_length


def _named(**modules: nn.Module) -> Any:
    return nn.Sequential(OrderedDict(modules))


class GraphConvpoolMPNN_block_v6(nn.Module):
    """One graph block: (cases, slots, sensors, input_dim) -> (cases, windows, sensors, output_dim).

    As in the authors' program, `time_length` is ignored, and slots past the last whole window are
    unused. Set the attribute `backend` to "torch" or "triton" to choose one.
    """

    backend = "auto"

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        num_sensors: int,
        time_length: int,
        time_window_size: int,
        stride: int,
        decay: float,
        pool_choice: str,
    ) -> None:
        super().__init__()
        check_sizes(num_sensors=num_sensors, time_window_size=time_window_size, stride=stride)
        check_choice("pool_choice", pool_choice, ("mean", "max"))
        self.num_sensors, self.output_dim, self.pool_choice = num_sensors, output_dim, pool_choice
        self.time_window_size, self.stride, self.decay = time_window_size, stride, decay
        self.graph_construction = _named(mapping=nn.Linear(input_dim, input_dim))
        self.BN = nn.BatchNorm1d(input_dim)
        theta = nn.ModuleList([nn.Linear(input_dim, output_dim)])
        self.MPNN = _named(theta=theta, bn1=nn.BatchNorm1d(output_dim))

    @property
    def pre_relation(self) -> Tensor:
        """The decay on each edge of a window. The forward pass has no need of it."""
        weight = self.graph_construction.mapping.weight
        return decay_table(self.time_window_size, self.num_sensors, self.decay, weight)

    def layers(self, slots: int) -> GraphLayers:
        """This block as `graph_blocks` takes it."""
        size = self.time_window_size
        if slots < size:
            raise InputError(f"The input has {slots} patches, but a window needs {size}.")
        return GraphLayers(
            query=self.graph_construction.mapping,
            input_norm=self.BN,
            message=self.MPNN.theta[0],
            output_norm=self.MPNN.bn1,
            windows=Windowing(size, self.stride, (slots - size) // self.stride + 1),
            decay=self.decay,
            pooling=self.pool_choice,
        )

    def forward(self, input: Tensor) -> Tensor:
        expected = (self.num_sensors, self.BN.num_features)
        if input.shape[2:] != expected:
            raise InputError(
                f"The input has shape {tuple(input.shape)}, but this block takes "
                f"(cases, patches, {expected[0]} sensors, {expected[1]} features)."
            )
        return graph_blocks(input, [self.layers(input.shape[1])], self.backend)[0]


class _PositionalEncoding(nn.Module):
    pe: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.dropout = nn.Dropout(0.1)
        self.register_buffer("pe", position_table(5000, width)[None])

    def forward(self, z: Tensor) -> Tensor:
        return self.dropout(z + self.pe[0, : z.shape[1], None].to(z.dtype))


class _Model(nn.Module):
    """(cases, patches, sensors, patch length) -> (cases, n_class).

    As in the authors' program, `indim_fea` and `time_length` are ignored. Set the attribute
    `backend` to "torch" or "triton" to choose one.
    """

    backend = "auto"
    _pooled: bool

    def __init__(
        self,
        indim_fea: int,
        Conv_out: int,
        lstmhidden_dim: int,
        lstmout_dim: int,
        conv_kernel: int,
        hidden_dim: int,
        time_length: int,
        num_node: int,
        num_windows: int,
        moving_window: Sequence[int],
        stride: Sequence[int],
        decay: float,
        pooling_choice: str,
        n_class: int,
    ) -> None:
        super().__init__()
        check_choice("pooling_choice", pooling_choice, ("mean", "max"))
        check_sizes(Conv_out=Conv_out, num_node=num_node, num_windows=num_windows)
        if min(len(moving_window), len(stride)) < 2:
            raise InputError(
                f"moving_window is {moving_window} and stride is {stride}, "
                "but each needs two entries, one for each graph block."
            )
        self._encoded_length, self._windows = Conv_out, num_windows
        width = 2 * hidden_dim
        blocks = encoder_blocks(self._pooled, lstmhidden_dim, lstmout_dim, conv_kernel, 0.0)
        self.nonlin_map = _named(**{f"conv_block{i}": block for i, block in enumerate(blocks, 1)})
        self.nonlin_map2: Any = nn.Sequential(
            nn.Linear(lstmout_dim * Conv_out, width), nn.BatchNorm1d(width)
        )
        self.positional_encoding = _PositionalEncoding(width)
        self.MPNN1, self.MPNN2 = (
            GraphConvpoolMPNN_block_v6(
                width, hidden_dim, num_node, time_length, size, step, decay, pooling_choice
            )
            for size, step in zip(moving_window[:2], stride[:2], strict=True)
        )
        self.fc = _named(
            fc1=nn.Linear(hidden_dim * num_windows * num_node, width),
            relu1=nn.ReLU(),
            fc2=nn.Linear(width, width),
            relu2=nn.ReLU(),
            fc3=nn.Linear(width, hidden_dim),
            relu3=nn.ReLU(),
            fc4=nn.Linear(hidden_dim, n_class),
        )

    def forward(self, X: Tensor) -> Tensor:
        sensors, encoder = self.MPNN1.num_sensors, list(self.nonlin_map)
        if X.ndim != 4 or X.shape[2] != sensors:
            raise InputError(
                f"X has shape {tuple(X.shape)}, but must be "
                f"(cases, patches, {sensors} sensors, patch length)."
            )
        _, slots, _, patch_length = X.shape
        if (steps := encoded_length(encoder, patch_length)) != self._encoded_length:
            raise InputError(
                f"Conv_out is {self._encoded_length}, "
                f"but must be {steps} for patches of length {patch_length}."
            )
        blocks = [self.MPNN1.layers(slots), self.MPNN2.layers(slots)]
        if (windows := blocks[0].windows.number + blocks[1].windows.number) != self._windows:
            raise InputError(
                f"num_windows is {self._windows}, but must be {windows} for {slots} patches."
            )
        projection, norm = self.nonlin_map2

        def related(X: Tensor) -> Tensor:
            z = encode_patches(X.flatten(0, 2), encoder, projection, norm, self.backend)
            v = self.positional_encoding(z.unflatten(0, (-1, slots, sensors)))
            return torch.cat(graph_blocks(v, blocks, self.backend), 1).flatten(1)

        values = largest_activation(slots * sensors * patch_length, encoder)
        return self.fc(in_parts([related], X, values, lambda: is_separable(self)))


class FC_STGNN_RUL(_Model):
    """FC-STGNN with the two-convolution encoder that its authors use for remaining life."""

    _pooled = False


class FC_STGNN_HAR(_Model):
    """FC-STGNN with the pooled encoder that its authors use for activity recognition."""

    _pooled = True


class FC_STGNN_SSC(_Model):
    """FC-STGNN with the pooled encoder and dropout that its authors use for sleep stages."""

    _pooled = True

    def __init__(
        self,
        indim_fea: int,
        Conv_out: int,
        lstmhidden_dim: int,
        lstmout_dim: int,
        conv_kernel: int,
        hidden_dim: int,
        time_length: int,
        num_node: int,
        num_windows: int,
        moving_window: Sequence[int],
        stride: Sequence[int],
        decay: float,
        pooling_choice: str,
        n_class: int,
        dropout: float,
    ) -> None:
        super().__init__(
            indim_fea,
            Conv_out,
            lstmhidden_dim,
            lstmout_dim,
            conv_kernel,
            hidden_dim,
            time_length,
            num_node,
            num_windows,
            moving_window,
            stride,
            decay,
            pooling_choice,
            n_class,
        )
        self.nonlin_map.conv_block1[-1] = nn.Dropout(dropout)


#: The classes that `twin` knows, by name.
CLASSES: dict[str, Any] = {
    each.__name__: each
    for each in (FC_STGNN_RUL, FC_STGNN_HAR, FC_STGNN_SSC, GraphConvpoolMPNN_block_v6)
}


def twin(model: Any) -> nn.Module:
    """A drop-in with the sizes and dropout rates of an instance of the authors' class.

    Its weights are fresh.
    """
    name = type(model).__name__
    if name not in CLASSES:
        raise InputError(f"The model is a {name}, but must be one of {', '.join(CLASSES)}.")
    try:
        if name == GraphConvpoolMPNN_block_v6.__name__:
            return _twin_block(model)
        return _twin_model(model, CLASSES[name])
    except AttributeError as error:
        raise InputError(f"This {name} is not built as its authors' is: {error}.") from error


def _twin_block(block: Any) -> GraphConvpoolMPNN_block_v6:
    size, table = block.time_window_size, block.pre_relation
    sensors = len(table) // size
    decay = float(table[0, sensors]) if size > 1 else 1.0
    width = block.graph_construction.mapping.in_features
    return GraphConvpoolMPNN_block_v6(
        width, block.output_dim, sensors, 0, size, block.stride, decay, block.pool_choice
    )


def _twin_model(model: Any, twin_class: Any) -> _Model:
    first, second = _twin_block(model.MPNN1), _twin_block(model.MPNN2)
    opening = model.nonlin_map.conv_block1
    closing = model.nonlin_map.conv_block3 if twin_class._pooled else model.nonlin_map.conv_block2
    channels, hidden = closing[0].out_channels, first.output_dim
    built = twin_class(
        indim_fea=0,
        Conv_out=model.nonlin_map2[0].in_features // channels,
        lstmhidden_dim=opening[0].out_channels,
        lstmout_dim=channels,
        conv_kernel=opening[0].kernel_size[0],
        hidden_dim=hidden,
        time_length=0,
        num_node=first.num_sensors,
        num_windows=model.fc.fc1.in_features // (hidden * first.num_sensors),
        moving_window=[first.time_window_size, second.time_window_size],
        stride=[first.stride, second.stride],
        decay=first.decay,
        pooling_choice=first.pool_choice,
        n_class=model.fc.fc4.out_features,
        **({"dropout": 0.0} if twin_class is FC_STGNN_SSC else {}),
    )
    built.MPNN1, built.MPNN2 = first, second
    built.nonlin_map.conv_block1[-1].p = opening[-1].p
    built.positional_encoding.dropout.p = model.positional_encoding.dropout.p
    return built
