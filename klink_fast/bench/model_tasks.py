"""The workloads of whole models: training steps with dropout on, and inference."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from klink_fast import dropin, reference
from klink_fast.bench import fits
from klink_fast.bench.op_tasks import attention_flops
from klink_fast.bench.task import Setup, Task, Workload, single
from klink_fast.knowledge import Knowledge
from klink_fast.models.fcstgnn import FCSTGNN, PAPER_SETTINGS
from klink_fast.models.klink import KLink
from klink_fast.models.todynet import TodyNet
from klink_fast.reference.patches import encoded_length
from klink_fast.reference.todynet_layer import Layer

#: Gives the model, on the CPU, and the FLOPs of its forward pass.
Builder = Callable[..., tuple[Any, float]]


def _sizes(setup: Setup) -> tuple[int, int, int]:
    return setup.shape.sensors, setup.shape.length, setup.shape.outputs


def _todynet_flops(setup: Setup, layers: list[Layer]) -> float:
    """Both convolutions, with the nodes mixed before the channels widen."""
    products, nodes = 0, setup.shape.sensors
    for layer in layers:
        width, inputs, kernel = layer.filters.shape
        clusters = nodes if layer.taps is None else len(layer.taps)
        products += kernel * inputs * clusters * (width + nodes * (layer.taps is not None))
        nodes = clusters
    return 2 * setup.shape.batch * setup.shape.length * products


def todynet(setup: Setup, **options: Any) -> tuple[Any, float]:
    model = (TodyNet if setup.ours else reference.TodyNet)(*_sizes(setup), **options)
    return model, _todynet_flops(setup, model._layers())


def fcstgnn_options(setup: Setup, **options: Any) -> dict[str, Any]:
    """The paper's settings for its own data sets, and FD002's encoder under any given."""
    return (
        PAPER_SETTINGS.get(setup.shape.name, PAPER_SETTINGS["FD002"] if options else {}) | options
    )


def fcstgnn(setup: Setup, **options: Any) -> tuple[Any, float]:
    """Only the graph blocks' arithmetic is counted."""
    kind = FCSTGNN if setup.ours else reference.FCSTGNN
    model: Any = kind(*_sizes(setup), **fcstgnn_options(setup, **options))
    hidden = model.settings["hidden_dim"]
    flops = [attention_flops(setup, model.slots, block.windows, hidden) for block in model.blocks]
    return model, sum(flops)


class _Reshaped(nn.Module):
    """A drop-in model behind the input (cases, sensors, time)."""

    def __init__(self, model: nn.Module, reshape: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.reshape = model, reshape

    def forward(self, x: Tensor) -> Tensor:
        return self.model(self.reshape(x))


class _PlainStack(reference.TodyNet):
    """The reference on a drop-in model's weights. Its graph is picked beforehand too."""

    def __init__(self, setup: Setup, stack: dropin.GNNStack) -> None:
        sizes: Any = {"widths": [1], "kernel_sizes": [1], "pooling": False}
        super().__init__(*_sizes(setup), adjacency=stack.g_constr("cpu"), **sizes)
        del self.blocks, self.head
        self.stack = stack

    def forward(self, x: Tensor) -> Tensor:
        return self.stack.linear(self.embed(x))

    def _layers(self) -> list[Layer]:
        return [self.stack._layer(depth) for depth in range(self.stack.num_layers)]


def _dropin_todynet(setup: Setup) -> tuple[Any, float]:
    sensors, length, outputs = _sizes(setup)
    stack = dropin.GNNStack("dyGIN2d", 3, 4, 0.2, [9, 5, 3], 64, 128, 256, length, sensors, outputs)
    with torch.random.fork_rng(devices=[]):
        plain = _PlainStack(setup, stack)
    model = _Reshaped(stack, lambda x: x[:, None]) if setup.ours else plain
    return model, _todynet_flops(setup, plain._layers())


def _dropin_fcstgnn(setup: Setup) -> tuple[Any, float]:
    """For FD002's shape. Under one seed, the drop-in draws the reference's weights."""
    with torch.random.fork_rng(devices=[], enabled=setup.ours):
        plain, flops = fcstgnn(setup._replace(code="reference"))
    if not setup.ours:
        return plain, flops
    names = ("encoder_width", "encoder_channels", "kernel_size", "hidden_dim")
    sizes = [plain.settings[name] for name in names]
    patch, windows = plain.patch_length, sum(block.windows.number for block in plain.blocks)
    encoder: list[Any] = [patch, encoded_length(plain.encoder, patch), *sizes]
    graph: list[Any] = [plain.slots, plain.num_sensors, windows, [2, 2], [1, 2], 0.7, "mean"]
    arguments: list[Any] = [*encoder, *graph, setup.shape.outputs]
    model = dropin.FC_STGNN_RUL(*arguments)
    return _Reshaped(model, lambda x: x.unflatten(2, (-1, patch)).transpose(1, 2)), flops


def _batch(setup: Setup) -> tuple[Tensor, Tensor]:
    """Readings, and each case's label index."""
    sensors, length, batch = setup.shape[:3]
    index = torch.arange(batch, device=setup.device) % fits.label_count(setup.shape)
    return setup.random(batch, sensors, length), index


def step(build: Builder, setup: Setup, **options: Any) -> Task:
    """Forward, the task's loss, backward and Adam."""
    model, flops = build(setup, **options)

    def loss(x: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        prediction = model(x)
        return fits.task_loss(prediction, index), prediction.detach()

    return Task(loss, _batch(setup), flops, model.to(setup.device), "step")


def klink_step(build: Builder, setup: Setup, **options: Any) -> Task:
    """The same under K-Link, with random features for the prompts'."""
    if setup.code == "bare":
        return step(build, setup, **options)
    backbone, flops = build(setup, **options)
    inputs, knowledge = _batch(setup), fits.random_knowledge(backbone, setup.shape)
    model: Any
    if setup.ours:
        model = KLink(backbone.to(setup.device), Knowledge(*knowledge), example=inputs[0])
    else:
        model = reference.KLink(backbone, knowledge, fits.feature_width(backbone))

    def loss(x: Tensor, index: Tensor) -> tuple[Tensor, ...]:
        prediction, added = model.forward_with_loss(x, index)
        return fits.task_loss(prediction, index) + added, prediction.detach(), added.detach()

    return Task(loss, inputs, flops, model.to(setup.device), "step")


def inference(build: Builder, setup: Setup, **options: Any) -> Task:
    """A batch in evaluation mode, with statistics that are not the initial ones."""
    model, flops = build(setup, **options)
    for name, buffer in model.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            buffer.add_(torch.rand_like(buffer) / 4)
    model = model.to(setup.device).eval()
    return Task(single(model), _batch(setup)[:1], flops, model, "inference")


WORKLOADS: dict[str, Workload] = {
    "todynet-step": partial(step, todynet),
    "todynet-inference": partial(inference, todynet),
    "dropin-todynet-step": partial(step, _dropin_todynet),
    "fcstgnn-step": partial(step, fcstgnn),
    "fcstgnn-inference": partial(inference, fcstgnn),
    "dropin-fcstgnn-step": partial(step, _dropin_fcstgnn),
    "klink-todynet-step": partial(klink_step, todynet),
    "klink-fcstgnn-step": partial(klink_step, fcstgnn),
    # A whole run is checked, and an epoch is judged, by the step that it repeats.
    "todynet-epoch": partial(step, todynet),
    "todynet-fit": lambda setup, **_: step(todynet, setup),
    "klink-fit": lambda setup, **_: klink_step(fcstgnn, setup),
}
