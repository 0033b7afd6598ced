"""A run's figures, one row an epoch, as CSV and for TensorBoard."""

import csv
import io
import time
from pathlib import Path

from klink_fast.errors import UnavailableError

CSV_NAME = "metrics.csv"
EVENTS_NAME = "events.out.tfevents.klink_fast"


class Log:
    """Keeps the two files equal to the history. Its first write replaces what they held."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._rows = 0
        self._columns: list[str] = []

    def write(self, history: list[dict[str, float]]) -> None:
        """Add the rows of `history` that are not yet in the files."""
        rows, first = history[self._rows :], not self._rows
        if not rows:
            return
        self._columns = self._columns or list(dict.fromkeys(key for row in rows for key in row))
        contents = {CSV_NAME: self._table(rows, first), EVENTS_NAME: _events(rows, first)}
        try:
            for name, data in contents.items():
                with (self._folder / name).open("wb" if first else "ab") as file:
                    file.write(data)
        except OSError as error:
            raise UnavailableError(
                f"Cannot write the log in {self._folder}: {error.strerror}. The last checkpoint "
                "is whole, and the run can be resumed."
            ) from error
        self._rows = len(history)

    def _table(self, rows: list[dict[str, float]], first: bool) -> bytes:
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns, extrasaction="ignore", lineterminator="\n")
        if first:
            writer.writeheader()
        writer.writerows(rows)
        return text.getvalue().encode()


def _events(rows: list[dict[str, float]], first: bool) -> bytes:
    # Lighter than torch.utils.tensorboard, which also starts a thread for each run.
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    data = io.BytesIO()
    writer = RecordWriter(data)
    if first:
        writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
    for row in rows:
        event = Event(wall_time=time.time(), step=int(row["epoch"]))
        for name, value in row.items():
            if name != "epoch":
                event.summary.value.add(tag=name, simple_value=value)
        writer.write(event.SerializeToString())
    return data.getvalue()
