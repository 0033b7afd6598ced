"""A saved model: config.json, model.safetensors and a card, as on the Hugging Face Hub.

config.json holds the weights' SHA-256, and replacing it is the moment at which a save takes effect.
New weights are on disk before that, under a name made from their hash, and are renamed after it.
So wherever a save is cut short, the folder opens as the earlier model or as the new one.
"""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Mapping
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from torch import Tensor

from klink_fast import __version__
from klink_fast.errors import InputError, KLinkError, UnavailableError
from klink_fast.estimators.card import model_card
from klink_fast.estimators.fitted import Fitted
from klink_fast.estimators.networks import CUSTOM, Architecture, Ensemble, Factory
from klink_fast.estimators.preparation import Preparation
from klink_fast.estimators.targets import Classes, target_from_json
from klink_fast.training import write_atomically

FORMAT_VERSION = 1
LIBRARY = "klink_fast"
CONFIG, WEIGHTS, CARD = "config.json", "model.safetensors", "README.md"
_SCALING = ("conditions", "offset", "gain")


def json_bytes(value: Any) -> bytes:
    """`value` as a JSON file's contents; arrays, paths and dataclasses are taken too."""
    return (json.dumps(plain(value), indent=2, ensure_ascii=False) + "\n").encode()


def plain(value: Any) -> Any:
    """`value` in the types that JSON has. What has no such form is given by its name."""
    if is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str | int | float | None):
        return value
    return getattr(value, "__qualname__", type(value).__qualname__)


def earlier_model(folder: Path) -> dict[str, Any] | None:
    """The config of the model in `folder`, if any. Refuses a folder where a save would do harm."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, but a model is saved as a folder.")
    taken = [name for name in (CONFIG, WEIGHTS) if (folder / name).exists()]
    if not taken:
        return None
    try:
        return _read_config(folder)
    except InputError:
        raise InputError(
            f"{folder} holds a {taken[0]} that is not part of a model which this release can "
            "open, and saving would replace it. Choose another folder, or remove that file."
        ) from None


def save_model(folder: Path, estimator: str, parameters: dict[str, Any], fitted: Fitted) -> None:
    """Write `fitted` to `folder`, replacing an earlier model and no other file."""
    earlier = earlier_model(folder) or {}
    preparation = fitted.preparation
    # Timings are left to the run's log, so that equal runs give equal files.
    history = fitted.history.drop(columns="seconds", errors="ignore")
    arrays = {f"scaling.{name}": getattr(preparation, name) for name in _SCALING}
    arrays |= {f"history.{name}": column.to_numpy() for name, column in history.items()}
    if fitted.knowledge is not None:
        arrays["knowledge"] = fitted.knowledge.astype(np.float16)
    tensors = {name: torch.tensor(array) for name, array in arrays.items()}
    tensors |= fitted.network.state_dict()
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
    weights = safetensors.torch.save(tensors, {"format": "pt"})
    config = {
        "library_name": LIBRARY,
        "library_version": __version__,
        "format_version": FORMAT_VERSION,
        "estimator": estimator,
        "input": {
            "sensors": preparation.sensors,
            "sensor_names": preparation.sensor_names,
            "length": preparation.length,
            "layout": preparation.layout,
        },
        "target": fitted.target.to_json(),
        "settings": fitted.settings,
        "parameters": parameters,
        "reading": fitted.reading,
        "history": list(history),
        "weights_sha256": _hash(weights),
    }
    card = model_card(config).encode()
    config["card_sha256"] = _hash(card)
    pending = folder / f".{config['weights_sha256']}-{uuid.uuid4().hex[:8]}.pending"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(pending, weights)
        try:
            write_atomically(folder / CONFIG, json_bytes(config))
        except (OSError, KLinkError):
            pending.unlink()
            raise
        pending.replace(folder / WEIGHTS)
        # A README that the user wrote or edited is theirs.
        readme = folder / CARD
        if not readme.exists() or _hash(readme.read_bytes()) == earlier.get("card_sha256"):
            write_atomically(readme, card)
    except OSError as error:
        raise InputError(f"The model cannot be saved in {folder}: {error}.") from error


def locate(source: str | os.PathLike[str], revision: str | None = None) -> Path:
    """The folder `source`, or the downloaded copy of the Hub repository with that id."""
    path = Path(source).expanduser()
    is_id = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)
    if path.is_dir():
        return path
    # "runs/typo" looks like an id too, but is far more likely a path if "runs" exists.
    if not is_id or path.parent.is_dir():
        raise InputError(f"{source} is not a folder. Give the folder that a model was saved in.")
    from huggingface_hub import snapshot_download

    try:
        files = [CONFIG, WEIGHTS]
        return Path(snapshot_download(str(source), revision=revision, allow_patterns=files))
    except Exception as error:  # The Hub's client passes on the errors of its HTTP library.
        raise UnavailableError(
            f"{source} is not a folder here, and cannot be had from the Hugging Face Hub "
            f"({type(error).__name__})."
        ) from error


def load_model(folder: Path, factory: Factory | None) -> tuple[str, dict[str, Any], Fitted]:
    """The estimator's class name, its parameters and its fitted state, on the CPU."""
    config = _read_config(folder)
    try:
        return _rebuild(config, _read_weights(folder, config["weights_sha256"]), factory)
    except _Refusal as refusal:
        raise InputError(f"{folder} {refusal}") from None
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise InputError(
            f"{folder / CONFIG} is corrupt or does not match {WEIGHTS}: {cause[:300]}"
        ) from error


class _Refusal(Exception):
    """Ends a sentence that starts with the model's folder."""


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _read_config(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG
    try:
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{folder} holds no saved model: {CONFIG}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is corrupt: it is not valid JSON ({error}).") from None
    if not isinstance(config, dict) or config.get("library_name") != LIBRARY:
        raise InputError(f"{path} does not describe a model of {LIBRARY}.")
    version = config.get("format_version")
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{path} is corrupt: its format version is {version!r}.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{folder} has format version {version}, which is newer than this release reads "
            f"({FORMAT_VERSION}). Upgrade klink-fast to open it."
        )
    return config


def _read_weights(folder: Path, sha256: str) -> dict[str, Tensor]:
    pending = [path for path in folder.glob(".*.pending") if path.name.startswith(f".{sha256}")]
    cause = "its checksum differs from the one that was saved"
    for path in [*pending, folder / WEIGHTS]:
        try:
            if _hash(data := path.read_bytes()) == sha256:
                return safetensors.torch.load(data)
        except (OSError, safetensors.SafetensorError) as error:
            cause = str(error)
    raise _Refusal(f"has a missing or corrupt {WEIGHTS}: {cause}. Copy the model again.")


def _rebuild(
    config: dict[str, Any], tensors: dict[str, Tensor], factory: Factory | None
) -> tuple[str, dict[str, Any], Fitted]:
    settings, shape, parameters = config["settings"], config["input"], dict(config["parameters"])
    if (settings["backbone"] == CUSTOM) != (factory is not None):
        raise _Refusal(
            f"holds the library's own {settings['backbone']} backbone; leave backbone out."
            if factory
            else f"holds a backbone of your own, {parameters['backbone']}, whose code is not "
            "saved. Pass it again: load(folder, backbone=...)."
        )
    if factory is not None:
        parameters["backbone"] = factory
    scaling = [tensors.pop(f"scaling.{name}").numpy() for name in _SCALING]
    names, length = shape["sensor_names"], int(shape["length"])
    preparation = Preparation(names, shape["layout"], length, *scaling)
    if shape["sensors"] != preparation.sensors or (names and len(names) != preparation.sensors):
        raise ValueError(f"the weights are for {preparation.sensors} sensors.")
    target = target_from_json(config["target"])
    history = pd.DataFrame(
        {key: tensors.pop(f"history.{key}").numpy() for key in config["history"]}
    )
    knowledge = tensors.pop("knowledge").float().numpy() if "knowledge" in tensors else None
    adjacency = None if settings["adjacency_checksum"] is None else tensors["members.0.adjacency"]
    parameters["adjacency"] = None if adjacency is None else adjacency.numpy()
    architecture = Architecture(
        factory or settings["backbone"],
        preparation.sensors,
        length,
        target.outputs,
        settings["backbone_options"],
        adjacency,
    )
    members = len({key.split(".")[1] for key in tensors})
    if members != settings["members"]:
        raise ValueError(f"the weights are of {members} members.")
    network = Ensemble([architecture.blank() for _ in range(members)], isinstance(target, Classes))
    network.load_state_dict(tensors, strict=True)
    fitted = Fitted(preparation, target, network, settings, config["reading"], history, knowledge)
    return config["estimator"], parameters, fitted
