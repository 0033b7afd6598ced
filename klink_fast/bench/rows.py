"""What a benchmark measures, as plain data."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, Self

from klink_fast.errors import InputError

#: In "fp32" the library is called exactly as eager PyTorch is. In the other two it gets the fused
#: Adam and the CUDA graph that the best baseline has, but no `torch.compile`.
PRECISIONS = ("fp32", "tf32", "bf16")

SEEDS = 10
#: Who can run a row.
SIDES = {
    "ours": "the library",
    "eager": "the reference in fp32, with PyTorch's defaults; for a file, pandas or NumPy",
    "best": "the reference with autocast or TF32, torch.compile, fused Adam and a CUDA graph",
    "flex": "FlexAttention, otherwise as best",
    "untied": "torch.topk on all the scores, without the reference's rule for ties",
    "compiled": "the library under torch.compile",
    "bare": "the library's bare step: without K-Link, or without the trainer",
    "ten-seeds": "the library on ten seeds at once, by the seed",
}


class Shape(NamedTuple):
    """A data set's sizes and a batch size. One output means regression."""

    sensors: int
    length: int
    batch: int
    outputs: int = 5
    name: str = ""


#: For a workload that takes no data.
NO_SHAPE = Shape(1, 1, 1, name="none")


class Target(NamedTuple):
    """What a row aims for. It is shown beside the measurement, and no test depends on it.

    Attributes:
        speed: the least speed-up of `side` over `against`.
        memory: the largest share of the peak memory of `against`.
        ms, first_ms: the most time for a warm call, and for the first.
    """

    speed: float | None = None
    against: str = "best"
    memory: float | None = None
    side: str = "ours"
    ms: float | None = None
    first_ms: float | None = None


NEVER_SLOWER = (Target(1, "eager"),)


@dataclass(frozen=True)
class Row:
    """A workload at one shape and precision. `options` are the workload's own keywords."""

    workload: str
    shape: Shape
    precision: str = "fp32"
    options: dict[str, Any] = field(default_factory=dict)
    targets: tuple[Target, ...] = NEVER_SLOWER

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise InputError(f"precision is {self.precision!r}, but must be one of {PRECISIONS}.")
        for name, size in zip(Shape._fields, self.shape[:4], strict=False):
            if not isinstance(size, int) or size < 1:
                raise InputError(f"{name} is {size!r}, but must be a whole number from 1.")

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        """The row that `vars(row)` was, before it went through JSON."""
        targets = tuple(Target(*target) for target in saved["targets"])
        shape = Shape(*saved["shape"])
        return cls(saved["workload"], shape, saved["precision"], saved["options"], targets)

    @property
    def name(self) -> str:
        """Such as "todynet-step/PEMS-SF/b16/bf16/slots=8"."""
        shape = self.shape
        if shape == NO_SHAPE:
            return self.workload
        size = shape.name or f"{shape.sensors}x{shape.length}"
        options = [
            f"{name}={'-'.join(map(str, value)) if isinstance(value, list) else value}"
            for name, value in self.options.items()
        ]
        return "/".join([self.workload, size, f"b{shape.batch}", self.precision, *options])

    @property
    def is_fit(self) -> bool:
        """Whether a measurement is a whole process, from its start to its end."""
        return self.workload.endswith("-fit")

    @property
    def is_epoch(self) -> bool:
        """Whether the library's time is that of a step inside the trainer."""
        return self.workload.endswith("-epoch")

    @property
    def is_on_host(self) -> bool:
        """Whether the work is on files or processes, so that tensors' memory says nothing of it."""
        return self.workload.startswith(("read-", "model-", "process-"))

    def checks(self, side: str) -> bool:
        """Whether a side is compared with the reference before its time counts."""
        return side in ("ours", "flex", "untied", "compiled") and "eager" in self.sides(False)

    def sides(self, best: bool) -> list[str]:
        """The library, the baselines, and whoever else a target names. `best` allows compiling."""
        whole_run = self.is_fit or self.is_epoch
        named = {side for target in self.targets for side in (target.side, target.against)}
        usual = () if self.is_on_host else ("eager",) if whole_run else ("eager", "best")
        wanted = {"ours", *usual, *named}
        wanted -= set() if best else {"best", "flex", "compiled"}
        return [side for side in SIDES if side in wanted]


def select(rows: Iterable[Row], patterns: Sequence[str]) -> list[Row]:
    """The rows whose name holds one of `patterns`, in any letter case; `*` matches anything."""
    rows = list(rows)
    found = {
        pattern: {row.name for row in rows if fnmatchcase(row.name.lower(), f"*{pattern.lower()}*")}
        for pattern in patterns or ["*"]
    }
    for pattern, names in found.items():
        if not names:
            workloads = ", ".join(dict.fromkeys(row.workload for row in rows))
            raise InputError(f"No row's name holds {pattern!r}. The workloads are {workloads}.")
    chosen = set().union(*found.values())
    return [row for row in rows if row.name in chosen]
