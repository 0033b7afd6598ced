import torch

from klink_fast.kernels import topk
from klink_fast.reference.graph import factor_width


def launch_all():
    for sensors, k, dtype in [(1, 0, torch.float16), (1345, 1345, torch.float32)]:
        theta = torch.empty(4, sensors, dtype=dtype)
        adjacency, rows = topk.adjacency(theta, theta, k, weighted=k > 0)
        topk.adjacency_backward(adjacency, theta, theta, rows)
        topk.factors_backward(*topk.factors(theta, theta, k, factor_width(sensors, k), k > 0))
    theta = torch.empty(4, 5000, dtype=torch.bfloat16)
    topk.factors_backward(*topk.factors(theta, theta, 5000, factor_width(5000, 5000), True))
