"""The knowledge that K-Link aligns with: the features of every sensor's and label's prompt."""

import os
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from klink_fast.errors import InputError
from klink_fast.knowledge.encoding import DEFAULT_TEXT_ENCODER, encode
from klink_fast.knowledge.prompts import distinct_texts, label_prompt, sensor_prompt

PROMPTS = ("names", "index", "random")
DEFAULT_TASK = "time series analysis"
RANDOM_WIDTH = 768  # GPT-2's, so that the control trains a map of the same size.


class Knowledge(NamedTuple):
    """Prompt features: `sensors` is (slots, sensors, width) and `labels` is (labels, width)."""

    sensors: Tensor
    labels: Tensor


def build_knowledge(
    task: str | None,
    sensor_names: Sequence[str] | int,
    label_texts: Sequence[str],
    slots: int,
    *,
    text_encoder: str | os.PathLike[str] = DEFAULT_TEXT_ENCODER,
    prompts: str = "names",
    pooling: str = "mean",
    standardize: bool = True,
    seed: int = 0,
    device: torch.device | str = "cpu",
    progress: bool = True,
) -> Knowledge:
    """Write the prompts and encode them.

    Args:
        task: a few words, such as "human activity recognition".
        sensor_names: what each sensor measures, or how many there are if they have no names.
        label_texts: each label's description, as `label_prompts` gives them.
        slots: how many slots the backbone's features have.
        prompts: "names"; "index" for the sensors' numbers in place of their names; or "random" for
            vectors drawn from `seed` in place of the language model's.
        standardize: whether to standardise each dimension over the sensors' prompts, and over the
            labels'. Raw features are nearly parallel.
        text_encoder, pooling, device, progress: as for `encode`.
    """
    if prompts not in PROMPTS:
        raise InputError(f"prompts is {prompts!r}, but must be one of {PROMPTS}.")
    names = _names(sensor_names, prompts)
    labels = distinct_texts("label_texts", label_texts)
    if min(len(names), len(labels), slots) < 1:
        raise InputError(
            f"There are {len(names)} sensors, {len(labels)} labels and {slots} slots, "
            "but K-Link needs at least one of each."
        )
    task = " ".join((task or "").split()) or DEFAULT_TASK
    texts = [sensor_prompt(task, name, slot + 1) for slot in range(slots) for name in names]
    texts += [label_prompt(task, label) for label in labels]
    if prompts == "random":
        generator = torch.Generator().manual_seed(seed)
        features = torch.randn(len(texts), RANDOM_WIDTH, generator=generator)
    else:
        features = encode(texts, text_encoder, pooling=pooling, device=device, progress=progress)
    of_sensors, of_labels = features[: -len(labels)], features[-len(labels) :]
    if standardize:
        of_sensors, of_labels = standardized(of_sensors), standardized(of_labels)
    return Knowledge(of_sensors.unflatten(0, (slots, -1)), of_labels)


def _names(sensor_names: Sequence[str] | int, prompts: str) -> list[str]:
    if isinstance(sensor_names, int):
        count = sensor_names
        if prompts == "names":
            warnings.warn(
                "The sensors have no names, so their prompts use numbers. The language model can "
                "only relate sensors if sensor_names says what each one measures.",
                stacklevel=3,
            )
    elif prompts == "names":
        return distinct_texts("sensor_names", sensor_names)
    else:
        count = len(sensor_names)
    return [str(number + 1) for number in range(count)]


def standardized(features: Tensor) -> Tensor:
    """(prompts, width) features with zero mean and unit variance in each dimension.

    A dimension that varies only by rounding becomes zero. If all do, as for one prompt, centring
    would leave no direction at all, so the features are only scaled.
    """
    wide = features.double()
    spread, mean = torch.std_mean(wide, 0, correction=0)
    varies = spread > 1e-6 * mean.abs()
    if not varies.any():
        return normalize(features, dim=-1) * features.shape[-1] ** 0.5
    return torch.where(varies, (wide - mean) / spread, 0).to(features.dtype)


def principal_components(features: Tensor, width: int) -> Tensor:
    """(..., e) -> (..., width): the projection that best keeps the features' dot products."""
    rows = features.flatten(0, -2).double().cpu()
    if len(rows) < rows.shape[1]:
        directions = torch.linalg.svd(rows, full_matrices=False).Vh.T
    else:
        directions = torch.linalg.eigh(rows.T @ rows).eigenvectors.flip(1)
    scores = rows @ directions[:, :width]
    # A direction's sign depends on the linear algebra library; fix it by the data.
    scores *= (torch.linspace(1, 2, len(rows), dtype=rows.dtype) @ scores.pow(3)).sign()
    scores = pad(scores, (0, width - scores.shape[1]))
    return scores.reshape(*features.shape[:-1], width).to(features)


def knowledge_graph(sensors: Tensor) -> Tensor:
    """The cosines of (slots, sensors, width) features, slot by slot: (slots, sensors, sensors)."""
    unit = normalize(sensors, dim=-1)
    return unit @ unit.mT
