"""K-Link's loss kernels: FC-STGNN's wide shape, and the widest that each kernel takes."""

import torch

from klink_fast.kernels import edge_mse, info_nce
from klink_fast.ops.edge_mse import _outputs


def rows(width, dtype):
    return torch.empty(2, 12, 963, width, dtype=dtype), torch.empty(12, 963, width, dtype=dtype)


def launch_all():
    per_case = torch.empty(2, 12)
    for width, dtype, offset in [(32, torch.bfloat16, per_case), (256, torch.float32, None)]:
        z, k = rows(width, dtype)
        loss, grams, sums = _outputs(z, k, offset)
        edge_mse.forward(z, k, offset, loss, grams, sums)
        edge_mse.backward(z, k, offset, grams, sums, per_case, (z, k))
    for width, dtype, groups in [
        (32, torch.bfloat16, None),
        (64, torch.float16, None),
        (128, torch.float32, torch.arange(963)),
    ]:
        q, k = rows(width, dtype)
        _, *saved = info_nce.forward(q, k, groups, 0.1, exclude_positive=groups is not None)
        info_nce.backward(q, k, groups, 0.1, saved, per_case)
