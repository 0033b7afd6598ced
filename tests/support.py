"""Checks that many tests share."""

import json
from pathlib import Path

import numpy as np
import torch

from klink_fast.models.todynet import TodyNet

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
DRAWS = 8


def layer(channels=3, **changes):
    model = TodyNet(2, 8, 2, widths=[channels], kernel_sizes=[4], dropout=0.0).to(DEVICE)
    return model._layers()[0]._replace(**changes)


def draws_for(x):
    """Over how many draws both sides' errors are pooled.

    Of two equally good sums, one errs thrice as much as the other in a fifth of all draws. One is
    enough for a large input, and the interpreter is too slow for more.
    """
    return DRAWS if DEVICE == "cuda" and x.numel() < 2**15 else 1


def outputs_and_gradients(function, inputs, dtype, seed=1):
    """`function(*inputs)` in `dtype`, then each input's gradient under a fixed random cotangent."""
    leaves = [x.detach().to(DEVICE, dtype).requires_grad_() for x in inputs]
    out = function(*leaves)
    cotangent = torch.randn(out.shape, generator=torch.Generator().manual_seed(seed)).bfloat16()
    grads = torch.autograd.grad(out, leaves, cotangent.to(out), materialize_grads=True)
    return [out.detach(), *grads]


def assert_as_accurate(fast, plain, inputs, dtype):
    """Against float64, `fast` errs at most 3 times as much as `plain` does in the same dtype.

    Where `plain` happens to be exact, one rounding of the largest value stands for its error.
    """
    inputs = [x.to(dtype) for x in inputs]

    def pooled(function, dtype):
        seeds = range(1, 1 + draws_for(inputs[0]))
        runs = [outputs_and_gradients(function, inputs, dtype, seed) for seed in seeds]
        return [torch.stack(arrays) for arrays in zip(*runs, strict=True)]

    exact, usual, ours = pooled(plain, torch.float64), pooled(plain, dtype), pooled(fast, dtype)
    for index, (want, theirs, got) in enumerate(zip(exact, usual, ours, strict=True)):
        assert got.shape == want.shape
        rounding = torch.finfo(dtype).eps / 2 * want.abs().max()
        allowed = 3 * max((theirs - want).abs().max(), rounding)
        error = (got - want).abs().max()
        name = f"gradient {index - 1}" if index else "output"
        assert error <= allowed, f"{name}: error {error:.3g}, allowed {allowed:.3g}"


def assert_close(got, want, tolerance, name=""):
    """The largest error is within `tolerance` of the largest magnitude.

    An array that is zero in exact arithmetic, and so holds only noise, is compared absolutely.
    """
    want = torch.as_tensor(want).detach().cpu().double()
    assert got.shape == want.shape, name
    size = want.abs().max().item()
    error = (got.detach().cpu().double() - want).abs().max().item()
    assert error <= tolerance * (size if size > 1e-10 else 1), f"{name}: {error:.3g} of {size:.3g}"


class Oracle:
    """One model as its authors' program computes it: see `tests/oracles/README.md`."""

    def __init__(self, name):
        with np.load(Path(__file__).parent / f"oracles/{name}.npz", allow_pickle=False) as file:
            config = json.loads(str(file["config"]))
            self.arrays = {key: torch.from_numpy(file[key]) for key in file if key != "config"}
        self.class_name, self.kwargs = config["class"], config["kwargs"]

    def section(self, prefix):
        return {
            key.removeprefix(f"{prefix}/"): value
            for key, value in self.arrays.items()
            if key.startswith(f"{prefix}/")
        }

    def check(self, model, tolerance=1e-9):
        """`model`, with the authors' keys, gives their outputs, gradients and statistics."""
        model.double().load_state_dict(self.section("state"), strict=True)
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        x = self.arrays["x"].clone().requires_grad_()
        assert_close(model.eval()(x), self.arrays["eval_out"], tolerance, "eval_out")
        out = model.train()(x)
        assert_close(out, self.arrays["train_out"], tolerance, "train_out")
        out.backward(self.arrays["cotangent"])
        assert_close(x.grad, self.arrays["grad_x"], tolerance, "grad_x")
        grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
        assert grads.keys() == self.section("grad").keys()
        for name, want in self.section("grad").items():
            assert_close(grads[name], want, tolerance, name)
        for name, want in self.section("after").items():
            assert_close(model.state_dict()[name], want, tolerance, name)
