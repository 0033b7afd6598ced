"""What every reader returns."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from klink_fast.data.description import Description
from klink_fast.data.windows import Windows

Cases = np.ndarray | list[np.ndarray] | Windows


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Cases, with whatever their source says about them.

    Attributes:
        X: Float32 (cases, sensors, time); a list of (sensors, time) if lengths differ; `Windows`
            for a log cut into windows. Unscaled, with NaN for a missing value.
        y: (cases,) as the file spells them, or float64 if `continuous`. None if unlabelled.
        sensor_names: The source's names for the sensors, if it has any.
        groups: (cases,), the subject or engine of each case. Validation holds out whole groups.
        name: The data set's name.
        continuous: Whether `y` is a regression target; None if it could be either.
        description: The task, sensors and labels in words, for K-Link's prompts.
        options: How the source was read. It is JSON-able, and `read(path, like=options)` reads
            another file the same way.
        ids: (cases,), for a table: each case's id, or the time or line at which a window ends.
    """

    X: Cases
    y: np.ndarray | None = None
    sensor_names: list[str] | None = None
    groups: np.ndarray | None = None
    name: str = ""
    continuous: bool | None = None
    description: Description | None = None
    options: dict[str, Any] = field(default_factory=dict)
    ids: np.ndarray | None = None

    @property
    def num_sensors(self) -> int:
        return len(self.X[0])

    def __len__(self) -> int:
        return len(self.X)

    def __repr__(self) -> str:
        lengths = [x.shape[1] for x in self.X] if isinstance(self.X, list) else [self.X.shape[2]]
        steps = " to ".join(map(str, sorted({min(lengths), max(lengths)})))
        return (
            f"Dataset({self.name!r}: {len(self)} cases, {self.num_sensors} sensors, {steps} steps)"
        )
