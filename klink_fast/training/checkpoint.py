"""A run's folder and its checkpoint: one safetensors file, with the rest as JSON in its header."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from klink_fast.errors import InputError, UnavailableError
from klink_fast.training.cases import checksum
from klink_fast.training.files import write_atomically
from klink_fast.training.log import CSV_NAME

FORMAT_VERSION = 1
CHECKPOINT_NAME = "checkpoint.safetensors"


class Checkpoint(NamedTuple):
    tensors: dict[str, Tensor]
    progress: dict[str, Any]


@dataclass
class Folder:
    """The folder of the run that has `identity`."""

    path: Path
    identity: dict[str, Any]
    _lock: filelock.BaseFileLock | None = None

    @property
    def file(self) -> Path:
        return self.path / CHECKPOINT_NAME

    def claim(self, resume: bool, overwrite: bool) -> None:
        """Hold the folder until `release`, or until this process ends in any way."""
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout as error:
            raise InputError(
                f"Another run is using {self.path}. Let it end, or choose another folder."
            ) from error
        except OSError as error:
            raise UnavailableError(
                f"Cannot use the folder {self.path}: {error.strerror}."
            ) from error
        self._lock = lock
        if resume and self.file.exists():
            self._read(with_tensors=False)
        elif not overwrite and (self.file.exists() or (self.path / CSV_NAME).exists()):
            ways = "Resume it, overwrite it" if self.file.exists() else "Overwrite it"
            raise InputError(f"{self.path} already holds a run. {ways}, or choose another folder.")
        for leftover in self.path.glob(f".{CHECKPOINT_NAME}.*.partial"):
            leftover.unlink()

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def save(self, checkpoint: Checkpoint) -> None:
        # Copies, since safetensors refuses tied weights and odd strides.
        tensors = {
            name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in sorted(checkpoint.tensors.items())
        }
        header = {
            "version": FORMAT_VERSION,
            "identity": self.identity,
            "progress": checkpoint.progress,
            "checksum": checksum(tensors.values()),
        }
        data = safetensors.torch.save(tensors, {"klink_fast": json.dumps(header)})
        write_atomically(self.file, data)

    def load(self) -> Checkpoint | None:
        return self._read(with_tensors=True) if self.file.exists() else None

    def _read(self, with_tensors: bool) -> Checkpoint:
        damaged = InputError(
            f"{self.file} is damaged or no checkpoint. Overwrite it to start anew."
        )
        try:
            with safetensors.safe_open(os.fspath(self.file), "pt") as file:
                header = json.loads(file.metadata()["klink_fast"])
                if header["version"] > FORMAT_VERSION:
                    raise InputError(
                        f"{self.file} has format {header['version']}, but this release reads up "
                        f"to {FORMAT_VERSION}. Upgrade klink-fast."
                    )
                self._check_identity(header["identity"])
                names = sorted(file.keys()) if with_tensors else []
                tensors = {name: file.get_tensor(name).clone() for name in names}
            if with_tensors and checksum(tensors.values()) != header["checksum"]:
                raise damaged
            return Checkpoint(tensors, header["progress"])
        except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
            raise damaged from error

    def _check_identity(self, saved: dict[str, Any]) -> None:
        # A field that a later release adds to the recipe must not bar the way; the caller's must.
        saved = {name: None for name in self.identity if name.startswith("the setting ")} | saved
        differences = [
            f"{name} differ"
            if name.endswith(" cases")
            else f"{name} was {value!r} and is now {self.identity.get(name)!r}"
            for name, value in saved.items()
            if value != self.identity.get(name)
        ]
        if differences:
            raise InputError(
                f"{self.path} holds another run: {'; '.join(differences)}. Resume it with its own "
                "settings and data, or choose another folder."
            )
