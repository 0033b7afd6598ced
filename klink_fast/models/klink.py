"""K-Link (Wang et al., arXiv 2403.03645): a backbone's graph aligned with a language model's."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import normalize

from klink_fast.errors import InputError
from klink_fast.knowledge.encoding import DEFAULT_TEXT_ENCODER
from klink_fast.knowledge.features import (
    Knowledge,
    build_knowledge,
    knowledge_graph,
    principal_components,
)
from klink_fast.models.alignment import Alignment
from klink_fast.ops.backends import check_backend, sum_dtype
from klink_fast.ops.batching import FEW_ROWS, without_autocast
from klink_fast.ops.edge_mse import edge_mse
from klink_fast.ops.info_nce import info_nce

# The shape for which the paper tuned its weights: FD002's.
PAPER_CASES, PAPER_SLOTS, PAPER_SENSORS = 100, 10, 14
READOUT_SUMMARIES = 8
# A ReLU can zero a whole feature vector, and the gradient of its direction is 1 / this.
SHORTEST = 1e-3


class KLink(nn.Module):
    """A backbone, and the losses that align it with `knowledge` in training.

    Predictions are the backbone's alone, so `backbone` is all that needs saving. The knowledge is
    not part of the state dict.

    Args:
        backbone: a module with `forward_with_features`; see `Backbone`.
        knowledge: from `build_knowledge`; None if no loss has weight.
        alignment: the settings, or the name of some in `ALIGNMENTS`.
        example: (cases, sensors, time) input, from which the features' shape is learned.
        backend: "auto", "torch" or "triton", for the sensor and edge losses.

    Attributes:
        gather_negatives: whether, in training under `torch.distributed`, the label loss takes its
            negatives from all processes. Turn it off if they train different models.
    """

    def __init__(
        self,
        backbone: nn.Module,
        knowledge: Knowledge | None,
        alignment: Alignment | str | Mapping[str, Any] = "default",
        *,
        example: Tensor,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        check_backend(backend)
        self.backbone: Any = backbone
        self.alignment = settings = Alignment.of(alignment)
        self.backend = backend
        self.gather_negatives = True
        self.sensors: _Target | None = None
        self.labels: _Target | None = None
        self.readout: _Readout | None = None
        if not settings.active:
            return
        self.shape = slots, sensors, width = feature_shape(backbone, example)
        given = None if knowledge is None else tuple(knowledge.sensors.shape[:-1])
        if knowledge is None or given != (slots, sensors):
            raise InputError(
                f"The backbone's features have {slots} slots and {sensors} sensors, "
                f"but the knowledge's (slots, sensors) are {given}."
            )
        if settings.sensor_weight or settings.edge_weight:
            self.sensors = _Target(knowledge.sensors, width, settings.target)
        if settings.label_weight or (settings.edge_weight and settings.form == "printed"):
            self.labels = _Target(knowledge.labels, width, settings.target)
        if settings.label_weight:
            self.readout = _Readout(slots * sensors, width)
        self.label_count = len(knowledge.labels)
        for head in (self.sensors, self.labels, self.readout):
            if head is not None:
                head.to(example.device, sum_dtype(example.dtype))

    @classmethod
    def from_prompts(
        cls,
        backbone: nn.Module,
        example: Tensor,
        *,
        task: str | None = None,
        sensor_names: Sequence[str] | None = None,
        label_texts: Sequence[str],
        alignment: Alignment | str | Mapping[str, Any] = "default",
        text_encoder: str | os.PathLike[str] = DEFAULT_TEXT_ENCODER,
        seed: int = 0,
        device: torch.device | str = "cpu",
        progress: bool = True,
        backend: str = "auto",
    ) -> "KLink":
        """K-Link with knowledge built to fit `backbone`. The arguments are `build_knowledge`'s."""
        settings, knowledge = Alignment.of(alignment), None
        if settings.active:
            slots, sensors, _ = feature_shape(backbone, example)
            if isinstance(sensor_names, str):
                raise InputError(f"sensor_names is one text, but must be a list of {sensors}.")
            if sensor_names is not None and len(sensor_names) != sensors:
                raise InputError(
                    f"sensor_names has {len(sensor_names)} names, but there are {sensors} sensors."
                )
            knowledge = build_knowledge(
                task,
                sensors if sensor_names is None else sensor_names,
                label_texts,
                slots,
                text_encoder=text_encoder,
                prompts=settings.prompts,
                pooling=settings.pooling,
                standardize=settings.standardize,
                seed=seed,
                device=device,
                progress=progress,
            )
        return cls(backbone, knowledge, settings, example=example, backend=backend)

    def forward(self, x: Tensor, label_index: Tensor | None = None) -> Any:
        """The backbone's prediction; with `label_index`, `forward_with_loss`, for DDP's sake."""
        return self.backbone(x) if label_index is None else self.forward_with_loss(x, label_index)

    def forward_with_loss(self, x: Tensor, label_index: Tensor) -> tuple[Tensor, Tensor]:
        """The prediction, and the scalar to add to the task's mean loss.

        Args:
            x: (cases, sensors, time).
            label_index: (cases,), each case's row of the knowledge's labels.
        """
        if hasattr(self.backbone, "forward_with_penalty"):
            prediction, z, penalty = self.backbone.forward_with_penalty(x)
        elif self.alignment.active:
            (prediction, z), penalty = self.backbone.forward_with_features(x), None
        else:
            return self.backbone(x), x.new_zeros(())
        terms = list(self.losses(z, label_index).values())
        if penalty is not None:
            terms.append(penalty)
        return prediction, sum(terms[1:], terms[0])

    def losses(self, z: Tensor, label_index: Tensor) -> dict[str, Tensor]:
        """Those of the "label", "sensor", "edge" and "graph" losses that have weight, weighted.

        Args:
            z: (cases, slots, sensors, width), the backbone's features.
            label_index: (cases,).
        """
        if not self.alignment.active:
            return {}
        self._check(z, label_index)
        settings, terms = self.alignment, {}
        bounded = settings.form == "bounded"
        _, slots, sensors, _ = z.shape
        offset: Tensor | float = 0.5
        cases: Tensor | int = len(z)
        if self.labels is not None or not bounded:
            own, counts = self._count(label_index.long(), sum_dtype(z.dtype))
            cases = counts.sum()
        if self.labels is not None:
            g = self.labels()
            if not bounded:
                offset = (own * g.square().sum(-1)).sum(-1, keepdim=True)
            if self.readout is not None:
                label = self._label_loss(self.readout(z), g, own, counts)
                terms["label"] = settings.label_weight * label
        if self.sensors is None:
            return terms

        p = self.sensors()
        # The paper sums over cases and slots, and InfoNCE starts at the log of its row count.
        if bounded:
            z, p = _unit(z), _unit(p)
            scale: Tensor | int = PAPER_CASES * PAPER_SLOTS
            chance = math.log(PAPER_SENSORS) / math.log(max(sensors, 2))
        else:
            scale, chance = cases * slots, 1
        if settings.sensor_weight:
            sensor = info_nce(z, p, settings.temperature, not bounded, backend=self.backend)
            terms["sensor"] = settings.sensor_weight * chance * scale * sensor.mean()
        if settings.edge_weight:
            # A node is concat(p, g). Both have unit length if bounded, and the edges are halved.
            edge = edge_mse(z, p * 0.5**0.5 if bounded else p, offset, backend=self.backend)
            terms["edge"] = settings.edge_weight * scale * edge.mean()
            embeddings = getattr(self.backbone, "edge_embeddings", lambda: None)()
            if embeddings is not None and sensors > 1:
                terms["graph"] = (
                    settings.edge_weight * scale * _graph_loss(*embeddings, p=p.detach())
                )
        return terms

    @torch.no_grad()
    def knowledge_graph(self) -> Tensor:
        """The cosines between the sensors' targets as they now are: (slots, sensors, sensors)."""
        if self.sensors is None:
            raise InputError("There is no knowledge graph: sensor_weight and edge_weight are 0.")
        return knowledge_graph(self.sensors())

    def _check(self, z: Tensor, label_index: Tensor) -> None:
        if z.shape[1:] != self.shape:
            raise InputError(
                f"The features' (slots, sensors, width) are {tuple(z.shape[1:])}, but were "
                f"{self.shape} for the example. K-Link needs the same for every batch."
            )
        if not isinstance(label_index, Tensor):
            raise InputError(f"label_index is a {type(label_index).__name__}, not a tensor.")
        if label_index.shape != z.shape[:1] or label_index.is_floating_point():
            raise InputError(
                f"label_index is {label_index.dtype} of shape {tuple(label_index.shape)}, "
                f"but must hold one whole number for each of the {len(z)} cases."
            )

    def _count(self, label_index: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Each case's label, one-hot, and how many cases of all processes have each label."""
        own = torch.zeros(
            len(label_index), self.label_count, dtype=dtype, device=label_index.device
        )
        own = own.scatter(1, label_index[:, None], 1)
        counts = own.sum(0)
        if (
            self.training
            and self.gather_negatives
            and dist.is_available()
            and dist.is_initialized()
        ):
            dist.all_reduce(counts)
        return own, counts

    def _label_loss(self, readout: Tensor, g: Tensor, own: Tensor, counts: Tensor) -> Tensor:
        """InfoNCE of each case's readout against the labels of the batch's cases.

        A key depends only on its label, so each label stands once, weighted by its count. Then the
        counts are all that processes need to exchange, whatever their batches' sizes.
        """
        readout, g = readout.to(own.dtype), g.to(own.dtype)
        if self.alignment.form == "bounded":
            readout, g = _unit(readout), _unit(g)
            copies = own.addcmul(counts, 1 - own)
            chance: Tensor | int = math.log(PAPER_CASES) / counts.sum().clamp_min(2).log()
        else:
            copies, chance = torch.where(counts.sum() > 1, counts - own, own), 1
        with without_autocast(readout):
            logits = readout @ g.T / self.alignment.temperature
        return ((logits + copies.log()).logsumexp(-1) - (logits * own).sum(-1)).mean() * chance


def feature_shape(backbone: nn.Module, example: Tensor) -> tuple[int, int, int]:
    """The (slots, sensors, width) of the backbone's features. No statistic of it changes."""
    features = getattr(backbone, "forward_with_features", None)
    if features is None:
        raise InputError(
            f"{type(backbone).__name__} has no forward_with_features(x). K-Link needs it to return "
            "the prediction and the features, (cases, slots, sensors, width)."
        )
    modes = [(module, module.training) for module in backbone.modules()]
    backbone.eval()
    try:
        with torch.no_grad():
            result = features(example[:1])
    finally:
        for module, training in modes:
            module.training = training
    z = result[1] if isinstance(result, tuple | list) and len(result) == 2 else None
    if not isinstance(z, Tensor) or z.ndim != 4 or len(z) != 1:
        given = f"features of shape {tuple(z.shape)}" if isinstance(z, Tensor) else "no such pair"
        raise InputError(
            "forward_with_features must return the prediction and the features, "
            f"(cases, slots, sensors, width), but for one case it gave {given}."
        )
    return z.shape[1], z.shape[2], z.shape[3]


class _Target(nn.Module):
    """Prompt features at the backbone's width."""

    features: Tensor

    def __init__(self, features: Tensor, width: int, target: str) -> None:
        super().__init__()
        if target == "frozen":
            features = principal_components(features, width)
        self.register_buffer("features", features.detach(), persistent=False)
        self.map = nn.Linear(features.shape[-1], width) if target == "trained" else nn.Identity()

    def forward(self) -> Tensor:
        target = self.map(self.features)
        return target.to(sum_dtype(target.dtype))


class _Readout(nn.Module):
    """A linear map from all of a case's features to one vector, in two factors.

    In one factor it would have 22 million weights on TodyNet at 1345 sensors; so, 76 thousand.
    """

    def __init__(self, nodes: int, width: int) -> None:
        super().__init__()
        self.summaries = nn.Parameter(torch.randn(READOUT_SUMMARIES, nodes) / nodes**0.5)
        self.map = nn.Linear(READOUT_SUMMARIES * width, width)

    def forward(self, z: Tensor) -> Tensor:
        """(cases, slots, sensors, width) -> (cases, width)."""
        summaries = self.summaries.to(z.dtype).expand(len(z), -1, -1).bmm(z.flatten(1, 2))
        return self.map(summaries.flatten(1).to(self.summaries.dtype))


def _unit(x: Tensor) -> Tensor:
    return normalize(x, dim=-1, eps=SHORTEST)


def _graph_loss(theta: Tensor, psi: Tensor, *, p: Tensor) -> Tensor:
    """The mean over slots and i ≠ j of (θ[i]·ψ[j] − p[i]·p[j])², in O(sensors · width²).

    Args:
        theta, psi: (slots, sensors).
        p: (slots, sensors, width).
    """
    theta, psi, sensors = theta.to(p.dtype), psi.to(p.dtype), p.shape[1]
    with without_autocast(p):
        if sensors <= FEW_ROWS:
            gap = torch.baddbmm(p @ p.mT, theta[:, :, None], psi[:, None], alpha=-1)
            gap.diagonal(0, 1, 2).zero_()
            return gap.square().sum() / (len(p) * sensors * (sensors - 1))
        shared = ((theta[:, None] @ p) * (psi[:, None] @ p)).sum((1, 2))
        knowledge = (p.mT @ p).square().sum((1, 2))
    all_pairs = theta.square().sum(1) * psi.square().sum(1) - 2 * shared + knowledge
    diagonal = (theta * psi - p.square().sum(2)).square().sum(1)
    return (all_pairs - diagonal).mean() / (sensors * (sensors - 1))
