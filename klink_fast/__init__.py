"""TodyNet and K-Link, graph networks for multivariate time series, on fused kernels.

Names load on first use, so importing the package costs nothing and needs no GPU or network.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from klink_fast.dropin.accelerate import accelerate
    from klink_fast.estimators import (
        KLinkClassifier,
        KLinkRegressor,
        TodyNetClassifier,
        TodyNetRegressor,
        load,
    )

__version__ = "0.1.0"
__all__ = [
    "KLinkClassifier",
    "KLinkRegressor",
    "TodyNetClassifier",
    "TodyNetRegressor",
    "accelerate",
    "load",
]

_SUBPACKAGES = ("data", "dropin", "knowledge", "models", "nn", "ops", "reference", "report")


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"{__name__}.{name}")
    if name in __all__:
        home = "dropin" if name == "accelerate" else "estimators"
        return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
