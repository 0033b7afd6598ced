"""A fitted model as one ONNX file that takes raw readings."""

import copy
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from klink_fast.errors import InputError, UnavailableError
from klink_fast.estimators.fitted import Fitted
from klink_fast.estimators.preparation import fill_gaps
from klink_fast.estimators.targets import Quantity
from klink_fast.reference.todynet import TodyNet
from klink_fast.training import write_atomically


class _Deployed(nn.Module):
    """Scaling, gap filling, the ensemble and the target's units, at the model's length."""

    boundaries: Tensor
    offset: Tensor
    gain: Tensor

    def __init__(self, fitted: Fitted) -> None:
        super().__init__()
        self.network, self.target = copy.deepcopy(fitted.network).cpu(), fitted.target
        module: Any
        for module in self.network.modules():
            if isinstance(module, TodyNet):
                _fix_graph(module)
            if hasattr(module, "backend"):
                module.backend = "auto"
        preparation = fitted.preparation
        self.register_buffer("boundaries", torch.tensor(preparation.boundaries()).float())
        self.register_buffer("offset", torch.tensor(preparation.offset).float())
        self.register_buffer("gain", torch.tensor(preparation.gain).float())

    def forward(self, x: Tensor, conditions: Tensor | None = None) -> Tensor:
        """x is (cases, sensors, time), and conditions (cases, time)."""
        offset, gain = self.offset, self.gain
        if conditions is not None:
            nearest = (conditions[..., None] > self.boundaries).sum(-1)
            offset, gain = offset[nearest], gain[nearest]
        out = self.network(fill_gaps((x - offset.mT) * gain.mT))
        target = self.target
        return out * target.scale + target.offset if isinstance(target, Quantity) else out


def _fix_graph(model: Any) -> None:
    """The learned graph no longer changes, and ONNX has no stable sort to pick it with."""
    if model.embeddings is not None:
        model.adjacency, model.embeddings = model.graph().detach().contiguous(), None


def export_onnx(fitted: Fitted, path: Path) -> None:
    """Write `fitted` to `path`, with its labels and sensor names as metadata."""
    if path.exists() and path.suffix != ".onnx":
        raise InputError(f"{path} exists and is not an .onnx file. Choose another name.")
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise UnavailableError("ONNX export needs more packages: pip install onnx onnxscript")
    preparation, cases = fitted.preparation, torch.export.Dim("cases")
    inputs = {"x": torch.zeros(3, preparation.sensors, preparation.length)}
    if len(preparation.conditions) > 1:
        inputs["conditions"] = torch.zeros(3, preparation.length)
    with _quietly():
        program = torch.onnx.export(
            _Deployed(fitted).eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["probabilities" if fitted.network.classifies else "prediction"],
            dynamic_shapes={name: {0: cases} for name in inputs},
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    metadata = program.model.metadata_props
    metadata["sensor_names"] = json.dumps(preparation.sensor_names)
    metadata["classes"] = json.dumps(fitted.target.to_json().get("classes"))
    # The exporter notes each node's source lines, with this machine's paths.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, program.model_proto.SerializeToString())


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter talks of torchvision and of its own deprecations, and fails at great length."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).partition("\n")[0][:200]
        raise UnavailableError(f"PyTorch cannot export this backbone to ONNX: {cause}") from error
    finally:
        logger.setLevel(level)
