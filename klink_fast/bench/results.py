"""A file of measurements, by device and by row."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from klink_fast.bench.rows import Row, Target
from klink_fast.errors import InputError

FORMAT = "klink-fast benchmarks 1"


@dataclass
class Entry:
    """A row's measurements, and what made them.

    Attributes:
        sides: for each side its "ms", "first_ms", "peak_bytes" and the like; or why it has none,
            as "failed" or "disagrees".
    """

    row: Row
    sides: dict[str, dict[str, Any]]
    versions: str
    command: str

    def ratio(self, key: str, above: str, below: str) -> float | None:
        """One side's figure over another's, if both have it."""
        top, bottom = (self.sides.get(side, {}).get(key) for side in (above, below))
        return None if top is None or not bottom else float(top / bottom)

    def meets(self, target: Target) -> bool | None:
        """Whether every part of `target` holds; None if one of them was not measured."""
        own = self.sides.get(target.side, {})
        limits = [
            (target.speed and 1 / target.speed, self.ratio("ms", target.side, target.against)),
            (target.memory, self.ratio("peak_bytes", target.side, target.against)),
            (target.ms, own.get("ms")),
            (target.first_ms, own.get("first_ms")),
        ]
        held = [None if value is None else value <= most for most, value in limits if most]
        return False if False in held else None if None in held else True

    @property
    def broken(self) -> bool:
        """Whether the library failed or was wrong. Memory that ran out is only a limit."""
        ours = self.sides.get("ours", {})
        return "disagrees" in ours or not ours.get("failed", "memory").endswith("memory")


class Results:
    """The entries in the file at `path`, which need not exist yet; with None, only in memory.

    Attributes:
        devices: for each device's name its "rows", and whatever else a caller stores beside them.
    """

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self.devices: dict[str, dict[str, Any]] = self._read()
        if path is not None and not path.parent.is_dir():
            raise InputError(f"The results cannot go to {path}: its folder does not exist.")

    def entry(self, device: str, name: str) -> Entry | None:
        saved = self.devices.get(device, {}).get("rows", {}).get(name)
        return saved and Entry(**saved | {"row": Row.from_json(saved["row"])})

    def entries(self, device: str) -> list[Entry]:
        names = self.devices.get(device, {}).get("rows", {})
        return [entry for name in names if (entry := self.entry(device, name))]

    def put(self, device: str, entry: Entry) -> None:
        """Add `entry`, in place of the one of its name on this device."""
        self.store(device, "rows", entry.row.name, vars(entry) | {"row": vars(entry.row)})

    def store(self, device: str, part: str, name: str, value: Any) -> None:
        """Set one value, and save. What another run has saved meanwhile is kept."""
        if self.path is not None:
            self.devices = self._read()
        self.devices.setdefault(device, {}).setdefault(part, {})[name] = _rounded(value)
        if self.path is not None:
            from klink_fast.training.files import write_atomically

            write_atomically(self.path, self._text().encode())

    def _read(self) -> dict[str, dict[str, Any]]:
        if self.path is None or not self.path.exists():
            return {}
        try:
            saved = json.loads(self.path.read_bytes())
        except ValueError:
            saved = None
        if not isinstance(saved, dict) or saved.get("format") != FORMAT:
            raise InputError(f"{self.path} is not a file of benchmark results. Name another file.")
        return dict(saved["devices"])

    def _text(self) -> str:
        """A line for each value, so that a new run makes a readable diff."""

        def spelt(value: Any, depth: int) -> str:
            if depth == 4 or not isinstance(value, dict):
                return json.dumps(value)
            pad = "\n" + " " * depth
            lines = [f"{pad} {json.dumps(k)}: {spelt(v, depth + 1)}" for k, v in value.items()]
            return "{" + ",".join(lines) + pad + "}"

        return spelt({"format": FORMAT, "devices": self.devices}, 0) + "\n"


def _rounded(value: Any) -> Any:
    """Four digits are more than a timing has, and JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.4g}") if math.isfinite(value) else None
    return value
