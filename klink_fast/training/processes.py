"""One run on several processes: each takes a share of every batch, and all hold the same weights.

The gradients are summed in one call after the backward pass. These models are small, so
DistributedDataParallel's overlap would gain little, and this call can be captured as it is.
"""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from klink_fast.errors import InputError, KLinkError
from klink_fast.nn.norm import BatchNorm, batch_norm, is_shared, share_statistics


def join() -> None:
    """Under torchrun, form the process group unless the caller has."""
    if not dist.is_available() or dist.is_initialized() or not dist.is_torchelastic_launched():
        return
    if int(os.environ["WORLD_SIZE"]) > 1:
        gpus = torch.cuda.is_available() and dist.is_nccl_available()
        dist.init_process_group("cpu:gloo,cuda:nccl" if gpus else "gloo")
        atexit.register(_leave)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def place() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def is_main_process() -> bool:
    """Whether this process is the one to write files and print."""
    join()
    return place()[0] == 0


def from_main[T](value: T) -> T:
    """The main process's `value`. Every process must call this."""
    join()
    if place()[1] == 1:
        return value
    box = [value]
    dist.broadcast_object_list(box)
    return box[0]


def on_main[T](action: Callable[[], T]) -> T:
    """Run `action` on the main process; all get its result, or its refusal."""
    outcome: Any = None
    if is_main_process():
        try:
            outcome = action()
        except KLinkError as error:
            outcome = error
    outcome = from_main(outcome)
    if isinstance(outcome, KLinkError):
        raise outcome
    return outcome


def check_agreement(facts: dict[str, Any]) -> None:
    """Refuse, on every process, a run that is not the same on all."""
    everyone: list[Any] = [None] * place()[1]
    dist.all_gather_object(everyone, facts)
    for name in everyone[0]:
        if any(other.get(name) != everyone[0][name] for other in everyone):
            raise InputError(
                f"The processes differ in {name}. Give each the same run with all of the cases; "
                "from_main(value) shares a value that was drawn at random."
            )


def can_capture_collectives() -> bool:
    return place()[1] == 1 or "nccl" in dist.get_backend()


def sum_in_place(tensors: list[Tensor]) -> None:
    """Replace each tensor by its sum over the processes."""
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
    dist.all_reduce(flat)
    parts = flat.split([tensor.numel() for tensor in tensors])
    torch._foreach_copy_(tensors, [p.view(t.shape) for p, t in zip(parts, tensors, strict=True)])


def gather(share: Tensor) -> Tensor:
    """All processes' equal shares, joined on axis 0."""
    if place()[1] == 1:
        return share
    shares = [torch.empty_like(share) for _ in range(place()[1])]
    dist.all_gather(shares, share)
    return torch.cat(shares)


def _shared_forward(norm: BatchNorm, x: Tensor) -> Tensor:
    return batch_norm(norm, x) if is_shared(norm) else BatchNorm.forward(norm, x)


@contextmanager
def shared_statistics(model: nn.Module) -> Iterator[None]:
    """Meanwhile every BatchNorm in `model` spans the processes, whoever calls it.

    `nn.SyncBatchNorm` would need a GPU, read counts back, and stay in the trained model.
    """
    norms = [module for module in model.modules() if isinstance(module, BatchNorm)]
    share_statistics(model)
    for norm in norms:
        if type(norm).forward in (BatchNorm.forward, nn.SyncBatchNorm.forward):
            vars(norm)["forward"] = partial(_shared_forward, norm)
    try:
        yield
    finally:
        for norm in norms:
            vars(norm).pop("forward", None)
            vars(norm).pop("shares_statistics", None)
