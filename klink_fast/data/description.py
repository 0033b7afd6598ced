"""A data set's task, sensors and labels in words, and the TOML file that holds them."""

import os
import re
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from klink_fast.data.files import open_text, reading
from klink_fast.data.messages import listing
from klink_fast.errors import InputError

_SHIPPED = Path(__file__).parent / "descriptions"


@dataclass(frozen=True)
class Description:
    """The words from which K-Link's prompts are made. Any part may be left out.

    Attributes:
        task: What is predicted, such as "human activity recognition".
        sensors: What each sensor measures, in sensor order, by column name, or as one text
            with `{number}` in it. On a `Dataset` it is always a list.
        labels: What each class means, by the label as text.
    """

    task: str | None = None
    sensors: list[str] | dict[str, str] | str | None = None
    labels: dict[str, str] = field(default_factory=dict)

    def matched(
        self, num_sensors: int, sensor_names: list[str] | None, classes: Iterable[str]
    ) -> "Description":
        """This description with its sensors in a data set's order and its labels in that spelling.

        A column that a table of sensors leaves out is described by its own name.
        """
        sensors = self.sensors
        if isinstance(sensors, str):
            sensors = [sensors.replace("{number}", str(i + 1)) for i in range(num_sensors)]
        if isinstance(sensors, dict):
            if sensor_names is None:
                raise InputError(
                    "The description gives sensors by name, but the data names none. "
                    'List them in order: sensors = ["...", "..."].'
                )
            if unknown := [name for name in sensors if name not in sensor_names]:
                raise InputError(
                    f"The description names the sensors {listing(unknown)}, "
                    f"but the data has {listing(sensor_names)}."
                )
            sensors = [sensors.get(name, name) for name in sensor_names]
        if sensors is not None and len(sensors) != num_sensors:
            raise InputError(
                f"The description lists {len(sensors)} sensors, but the data has {num_sensors}."
            )
        return Description(self.task, sensors, self._respelt(classes) if self.labels else {})

    def _respelt(self, classes: Iterable[str]) -> dict[str, str]:
        exact = {str(label): text for label, text in self.labels.items()}
        plain = {_plain(label): text for label, text in exact.items()}
        labels = {label: exact.get(label) or plain.get(_plain(label), "") for label in classes}
        if missing := [label for label, text in labels.items() if not text]:
            raise InputError(
                f"The description lacks the labels {listing(missing)}; it has {listing(exact)}."
            )
        return labels or exact


def _plain(label: str) -> str:
    """The archives spell one class as 1 and 1.0, or as Walking and walking."""
    with suppress(ValueError):
        return repr(float(label))
    return label.casefold()


def load_description(path: str | os.PathLike[str]) -> Description:
    """Read a TOML file with any of `task`, `sensors` and `labels`."""
    path = Path(path).expanduser()
    with reading(path):
        with open_text(path) as text:
            parts = tomllib.loads(text.read())
        if unknown := parts.keys() - {"task", "sensors", "labels"}:
            raise InputError(f"A description has task, sensors and labels, not {listing(unknown)}.")
        task, sensors, labels = parts.get("task"), parts.get("sensors"), parts.get("labels", {})
        if not isinstance(task, str | None):
            raise InputError(f"task must be text in quotes, but is {task!r}.")
        numbered = isinstance(sensors, str) and "{number}" in sensors
        if not (numbered or isinstance(sensors, list | dict | None)):
            raise InputError("sensors must be a list, a table, or one text with {number} in it.")
        if not isinstance(labels, dict):
            raise InputError('labels must be a table: [labels], then lines like 1 = "walking".')
        texts = sensors.values() if isinstance(sensors, dict) else sensors or []
        for text in [*([] if numbered else texts), *labels.values()]:
            if not isinstance(text, str) or not text.strip():
                raise InputError(
                    f"Describe each sensor and label by text in quotes, not {text!r}. "
                    'A key with a dot or a space needs quotes too: "1.0" = "walking".'
                )
    return Description(task, sensors, labels)


def shipped_description(name: str) -> Description | None:
    """The package's description of the public data set `name`, if it has one."""
    name = re.sub(r"^FD00\d$", "C-MAPSS", name).casefold()
    paths = [path for path in _SHIPPED.glob("*.toml") if path.stem.casefold() == name]
    return load_description(paths[0]) if paths else None
