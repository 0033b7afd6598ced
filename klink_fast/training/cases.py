"""Cases as the trainer takes them, and their way to the device, one batch at a time."""

import warnings
import zlib
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from klink_fast.errors import InputError


def _as_tensor(name: str, array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return array.detach()
    try:
        array = np.ascontiguousarray(array)
        if array.flags.writeable:
            return torch.from_numpy(array)
        # PyTorch warns of read-only arrays, such as memory maps, but nothing here writes to them.
        with warnings.catch_warnings(action="ignore"):
            return torch.from_numpy(array)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a regular array of numbers.") from error


def checksum(tensors: Iterable[Tensor]) -> int:
    """The CRC-32 of the tensors' shapes and bytes."""
    total = 0
    for tensor in tensors:
        total = zlib.crc32(str(list(tensor.shape)).encode(), total)
        total = zlib.crc32(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data, total)
    return total


class Cases:
    """Scaled, finite inputs and their targets. Arrays are not copied.

    Args:
        x: (cases, sensors, time); or, with `starts`, one series (sensors, total time).
        y: class indices (cases,) if of an integer dtype; else regression targets, (cases,) or
            (cases, outputs).
        label_index: (cases,), each case's row among a `KLink`'s label prompts.
        starts: (cases,), where each window begins in the series. Windows are cut batch by batch.
        length: the time steps of a window.
    """

    def __init__(
        self,
        x: Any,
        y: Any = None,
        *,
        label_index: Any = None,
        starts: Any = None,
        length: int | None = None,
    ) -> None:
        self.x = _as_tensor("x", x)
        self.starts = None if starts is None else _as_tensor("starts", starts).long()
        if (starts is None) != (length is None):
            raise InputError("starts and length describe windows together; give both or neither.")
        if self.x.ndim != (3 if starts is None else 2) or not self.x.numel():
            wanted = "(cases, sensors, time)" if starts is None else "(sensors, total time)"
            raise InputError(f"x has shape {tuple(self.x.shape)}, but must be {wanted}, not empty.")
        self.length = self.x.shape[-1] if length is None else int(length)
        if self.starts is not None:
            last = self.x.shape[1] - self.length
            inside = (self.starts >= 0) & (self.starts <= last)
            if self.length < 1 or inside.ndim != 1 or not len(inside) or not inside.all():
                raise InputError(
                    f"starts must be (cases,), between 0 and {last}, for windows of length "
                    f"{length} in a series of {self.x.shape[1]} time steps."
                )
        self.y = self._per_case("y", y)
        self.label_index = self._per_case("label_index", label_index)
        self.classes = 0
        if self.y is not None and not self.y.is_floating_point():
            self.classes = int(self.y.max()) + 1

    def _per_case(self, name: str, array: Any) -> Tensor | None:
        if array is None:
            return None
        values = _as_tensor(name, array)
        continuous = name == "y" and values.is_floating_point()
        if values.shape[:1] != (len(self),) or values.ndim > 1 + continuous:
            raise InputError(
                f"{name} has shape {tuple(values.shape)}, but must be ({len(self)},): one a case."
            )
        if continuous:
            return values.reshape(len(self), -1)
        if values.long().min() < 0:
            raise InputError(f"{name} holds {int(values.min())}, but indices start at 0.")
        return values.long()

    def __len__(self) -> int:
        return (self.x if self.starts is None else self.starts).shape[0]

    @property
    def shape(self) -> tuple[int, int, int]:
        """(cases, sensors, time)."""
        return len(self), self.x.shape[-2], self.length

    @cached_property
    def fingerprint(self) -> list[int]:
        """What tells these cases from others in a checkpoint."""
        parts = (self.x, self.starts, self.y, self.label_index)
        return [*self.shape, checksum(part for part in parts if part is not None)]


class Batch(NamedTuple):
    x: Tensor
    y: Tensor | None
    label_index: Tensor | None


class Feed:
    """Gives batches of `cases` on `device`: `open(*fetch(index))`.

    `fetch` runs on the host and `open` may be captured. Resident cases are cut by `open`, so only
    an index changes between steps. Streamed ones are cut by `fetch` and sent over.
    """

    def __init__(self, cases: Cases, device: torch.device, streamed: bool | None = None) -> None:
        if streamed is None:
            # The activations need most of the card.
            sent = device.type == "cuda" and not cases.x.is_cuda
            streamed = sent and cases.x.nbytes > torch.cuda.mem_get_info(device)[0] / 4
        self.cases, self.device, self.streamed = cases, device, streamed
        self.home = torch.device("cpu") if streamed else device
        self._x = cases.x.to(self.home)
        self._starts, self._y, self._label_index = (
            None if part is None else part.to(self.home)
            for part in (cases.starts, cases.y, cases.label_index)
        )
        if self._starts is not None:
            self._x = self._x.unfold(1, cases.length, 1).transpose(0, 1)
        self._sent: torch.cuda.Event | None = None

    def cut(self, index: Tensor) -> Batch:
        """The cases at `index`; both are on `self.home`."""
        if self._starts is None:
            x = self._x.index_select(0, index)
        else:
            x = self._x[self._starts.index_select(0, index)].contiguous()
        y, label_index = (
            None if part is None else part.index_select(0, index)
            for part in (self._y, self._label_index)
        )
        return Batch(x, y, label_index)

    def fetch(self, index: Tensor) -> tuple[Tensor | None, ...]:
        if not self.streamed:
            return (index,)
        batch = self.cut(index)
        return self._send(batch) if self.device.type == "cuda" else batch

    def open(self, *fetched: Any) -> Batch:
        return Batch(*fetched) if self.streamed else self.cut(*fetched)

    def _send(self, batch: Batch) -> tuple[Tensor | None, ...]:
        pinned = [None if part is None else part.pin_memory() for part in batch]
        # Unchecked, the host would run an epoch ahead of the card and pin all the data.
        if self._sent is not None:
            self._sent.synchronize()
        sent = [None if p is None else p.to(self.device, non_blocking=True) for p in pinned]
        self._sent = torch.cuda.current_stream(self.device).record_event()
        return tuple(sent)
