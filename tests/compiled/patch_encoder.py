import torch

from klink_fast.kernels import patch_encoder as kernels


def launch_all():
    for inputs, channels, width, dtype in [
        (13, 12, 32, torch.bfloat16),
        (28, 12, 32, torch.float32),
        (64, 32, 64, torch.float16),
    ]:
        x, first = torch.empty(100, inputs, dtype=dtype), torch.empty(14, inputs, 16)
        rest = torch.empty(16, channels), torch.empty(channels), torch.empty(14, channels, width)
        kernels.moments_backward(x, first, *kernels.moments(x, first))
        kernels.project_backward(x, first, *rest, kernels.project(x, first, *rest))
