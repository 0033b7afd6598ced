"""The drop-in twin of a model that was built from the authors' classes."""

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

from klink_fast.dropin import fcstgnn, todynet
from klink_fast.errors import InputError

_TWINS = {name: module.twin for module in (todynet, fcstgnn) for name in module.CLASSES}


def _share(model: nn.Module, fast: nn.Module) -> None:
    theirs, ours = model.state_dict(keep_vars=True), fast.state_dict(keep_vars=True)
    shapes = [{(key, value.shape) for key, value in state.items()} for state in (theirs, ours)]
    if differing := sorted({key for key, _ in shapes[0] ^ shapes[1]}):
        raise InputError(
            f"This {type(model).__name__} is not built as its authors' is: "
            f"it differs in {', '.join(differing)}."
        )
    for key, value in theirs.items():
        if not ours[key].requires_grad:
            value.requires_grad_(False)
        owner, _, name = key.rpartition(".")
        setattr(fast.get_submodule(owner), name, value)
    originals = dict(model.named_modules())
    fast.train(model.training)
    for name, module in list(fast.named_modules()):
        original = originals.get(name, module)
        module.training = original.training
        # The module itself, so that its epsilon, its momentum and SyncBatchNorm carry over.
        if isinstance(original, BatchNorm):
            fast.set_submodule(name, original)


def accelerate(model: nn.Module) -> nn.Module:
    """The drop-in twin of an instance of one of the authors' TodyNet or FC-STGNN classes.

    The two share their parameters and buffers, so an optimiser of either trains both. Parameters
    that the authors' program never gives a gradient stop asking for one.
    """
    name = type(model).__name__
    if type(model).__module__.startswith(f"{__package__}."):
        return model
    if name not in _TWINS:
        raise InputError(f"The model is a {name}, but must be one of {', '.join(_TWINS)}.")
    # The twin's own weights are thrown away, and drawing them must not change the user's run.
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        try:
            fast = _TWINS[name](model)
        except AttributeError as error:
            raise InputError(f"This {name} is not built as its authors' is: {error}.") from error
    _share(model, fast)
    # Moves no shared tensor; it lets the twin derive what it keeps from them, where they are.
    return fast.to(next(model.parameters()).device)
