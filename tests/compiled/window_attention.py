import torch

from klink_fast.kernels.window_attention import backward, forward


def launch_all():
    for sensors, hidden, dtype in [
        (963, 16, torch.bfloat16),
        (963, 16, torch.float32),
        (14, 8, torch.float16),
        (963, 64, torch.bfloat16),
    ]:
        query = torch.empty(1, 3, sensors, 2 * hidden, dtype=dtype)
        value = torch.empty(1, 3, sensors, hidden, dtype=dtype)
        out, *saved = forward(query, value, 2, 1, 2, 0.7)
        backward(out, query, value, *saved, 1, 0.7)
