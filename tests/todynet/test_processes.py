"""The fused BatchNorm under `SyncBatchNorm`, on two real processes with shares of unequal size."""

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn

from klink_fast.dropin import GNNStack
from tests.support import DEVICE, assert_close


def compare(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.backends.cudnn.allow_tf32 = False
    models = []
    for backend in ("torch", "triton"):
        torch.manual_seed(0)
        models.append(GNNStack("dyGIN2d", 2, 2, 0.2, [3, 3], 4, 4, 5, 8, 6, 2, 0, backend=backend))
    whole, shared = models[0], nn.SyncBatchNorm.convert_sync_batchnorm(models[1])
    whole.to(DEVICE), shared.to(DEVICE)
    x = (torch.randn(3, 1, 6, 8) + torch.arange(3.0)[:, None, None, None]).to(DEVICE)
    whole(x).square().sum().backward()
    shared(x.tensor_split(2)[rank]).square().sum().backward()
    for ours, theirs in zip(shared.parameters(), whole.parameters(), strict=True):
        if ours.requires_grad:
            dist.all_reduce(ours.grad)
            assert_close(ours.grad, theirs.grad, 1e-4)
    for ours, theirs in zip(shared.buffers(), whole.buffers(), strict=True):
        assert_close(ours, theirs, 1e-5)
    dist.destroy_process_group()


@pytest.mark.triton
def test_two_processes_equal_one_with_the_joined_batch(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    mp.spawn(compare, (tmp_path,), nprocs=2)
