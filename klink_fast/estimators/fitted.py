"""What a fit leaves: all that prediction, the report and a saved folder need."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from klink_fast.errors import InputError
from klink_fast.estimators.networks import Ensemble
from klink_fast.estimators.preparation import Preparation
from klink_fast.estimators.readings import BLOCK, blocks
from klink_fast.estimators.targets import Classes, Quantity
from klink_fast.training import Predictor


@dataclass(eq=False)
class Fitted:
    """A trained network, with the way from the user's data to it and back.

    Attributes:
        settings: Every setting of the fit, resolved and JSON-able.
        reading: How the training file was read: `read(path, like=reading)` does the same.
        history: A row for each member and epoch.
        knowledge: (slots, sensors, width), the leading components of the sensors' prompt features.
    """

    preparation: Preparation
    target: Classes | Quantity
    network: Ensemble
    settings: dict[str, Any]
    reading: dict[str, Any]
    history: pd.DataFrame
    knowledge: np.ndarray | None

    def __post_init__(self) -> None:
        self.network.eval()
        self._predictors = {name: Predictor(self.network, name) for name in ("forward", "embed")}

    def run(self, X: Any, method: str = "forward") -> np.ndarray:
        """The network's `method` on raw `X`, which is prepared a block at a time."""
        prepare, predictor = self.preparation, self._predictors[method]
        X = prepare.admit(X)
        parts = [
            predictor(prepare.array(X[part])) for part in blocks(X, prepare.length, 16 * BLOCK)
        ]
        out = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if not (finite := np.isfinite(out)).all():
            raise InputError(
                f"The model's output overflows for case {np.argwhere(~finite)[0, 0]}: its readings "
                "lie far outside those of training. Use NaN, not a huge number, for a gap."
            )
        return out
