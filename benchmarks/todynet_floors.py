"""Count the FLOPs, bytes and peak memory of TodyNet's step and inference, with no GPU.

    python -m benchmarks.todynet_floors [SENSORS LENGTH [BATCH]]

The step runs on fake tensors in bfloat16. An operation's bytes are those of its inputs and outputs,
each moved once, and its floor is the longer of its two times on an H100. Memory is that of the live
tensors; an operation's own scratch space and cuDNN's are not seen.
"""

import math
import os
import sys
import weakref
from collections import defaultdict

os.environ["TRITON_INTERPRET"] = "1"  # So that the model takes the kernels' route; none runs.

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from klink_fast.models import TodyNet
from klink_fast.nn.parts import PART_BYTES

FLOPS_PER_SECOND, BYTES_PER_SECOND = 790e12, 3.0e12
ROWS = {
    "convolution": "Pooling convolution (cuDNN)",
    "convolution_backward": "Pooling convolution (cuDNN)",
    "slot_convolution": "Channel convolution, and its input's gradient",
    "slot_correlation": "Channel convolution's weight gradient",
    "dygin_aggregate": "DyGIN",
    "dygin_aggregate_backward": "DyGIN backward",
    "activation_sums": "BatchNorm's sums, and the final mean",
    "activation": "BatchNorm, ReLU and dropout, both ways",
}


def flops(op, args, kwargs, out):
    match op.overloadpacket.__name__:
        case "slot_convolution":
            x, weight, _, _, _, padding, *_ = args
            steps = x.shape[2] + sum(padding) - weight.shape[2] + 1
            return 2 * len(x) * steps * x.shape[4] * weight.numel()
        case "slot_correlation":
            return 2 * args[0].numel() * args[2] * args[1].shape[3]
        case "dygin_aggregate":
            return 2 * out[0].numel() * args[1].shape[2] * (1 if args[2] is None else 2)
        case "dygin_aggregate_backward":
            return 4 * args[0].numel() * args[3].shape[2] * (1 if args[4] is None else 2)
    count = flop_registry.get(op.overloadpacket)
    return count(*args, **kwargs, out_val=out) if count else 0


def size(tensor):
    """The bytes of its distinct elements."""
    distinct = math.prod(n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
    return distinct * tensor.element_size()


def bytes_moved(name, args, made):
    """Those of the inputs and outputs; but the seams' kernels touch only each slot's ends."""
    if name == "gather_seams":
        return 2 * size(made[0])
    if name == "add_seams":
        return 3 * size(args[1])
    read = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
    return sum(map(size, {id(t): t for t in read + made}.values()))


class Tally(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.rows = defaultdict(lambda: [0, 0, 0, 0.0])
        self.live, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        made = [leaf for leaf in tree_leaves(out) if isinstance(leaf, torch.Tensor)]
        self.live.update({t.untyped_storage(): t.untyped_storage().nbytes() for t in made})
        self.peak = max(self.peak, sum(self.live.values()))
        name = op.overloadpacket.__name__
        writes = made or name == "add_seams"
        if writes and not op.is_view and "empty" not in name and name != "_unsafe_view":
            work, moved = flops(op, args, kwargs or {}, out), bytes_moved(name, args, made)
            costs = (1, work, moved, max(work / FLOPS_PER_SECOND, moved / BYTES_PER_SECOND))
            for row in (ROWS.get(name, "Seams, weights, graph and Adam"), "All"):
                self.rows[row] = [a + b for a, b in zip(self.rows[row], costs, strict=True)]
        return out


def count(sensors, length, batch, training):
    """The tally of a training step, or of inference."""
    with FakeTensorMode(), Tally() as tally, torch.set_grad_enabled(training):
        model = TodyNet(sensors, length, 7, backend="triton").train(training)
        optimiser = torch.optim.Adam(model.parameters(), fused=True)
        for _ in range(2):  # The second step has Adam's state.
            tally.rows.clear()
            with torch.autocast("cpu", torch.bfloat16):
                out = model(torch.empty(batch, sensors, length))
            if training:
                out.sum().backward()
                optimiser.step()
                optimiser.zero_grad()
    return tally


def main(sensors=963, length=144, batch=16):
    PART_BYTES["cpu"] = PART_BYTES["cuda"]  # The fake tensors say "cpu".
    step, inference = (count(sensors, length, batch, training) for training in (True, False))
    rows = [*dict.fromkeys(ROWS.values()), "Seams, weights, graph and Adam", "All"]
    costs = {row: step.rows[row] for row in rows} | {"Inference, all": inference.rows["All"]}
    print("| Kernel | Calls | TFLOP | GB | Floor, ms |\n|---|--:|--:|--:|--:|")
    for row, (calls, work, moved, floor) in costs.items():
        print(f"| {row} | {calls} | {work / 1e12:.2f} | {moved / 1e9:.1f} | {floor * 1e3:.1f} |")
    print(f"\nPeak memory: {step.peak / 2**30:.1f} GiB; inference {inference.peak / 2**30:.2f} GiB")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
