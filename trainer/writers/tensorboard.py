"""TensorBoard's event files."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainer.writers.base import BaseWriter, scalars
from trainer.writers.jsonl import Row


class TensorBoard(BaseWriter):
    """Writes scalars to `tensorboard/` in the workdir.

    Each launch replaces the event file with one of the history that holds, so no step is doubled.
    """

    def open(self, workdir: Path, config: Mapping[str, Any], rows: Sequence[Row]) -> None:
        folder = workdir / "tensorboard"
        folder.mkdir(exist_ok=True)
        for old in folder.glob("events.out.tfevents.*.trainer"):
            old.unlink()
        # TensorBoard reads files in the order of their names.
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.trainer"
        self._records: Any = None
        if rows:
            self._append(rows)

    def write(self, row: Row) -> None:
        self._append([row])

    def close(self) -> None:
        if self._records is not None:
            self._records.close()

    def _append(self, rows: Sequence[Row]) -> None:
        # Imported only now, so that commands that write no rows need not wait for it.
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        def add(**fields: Any) -> None:
            self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())

        if self._records is None:
            self._records = RecordWriter(self._path.open("ab"))
            add(file_version="brain.Event:2")
            # Tells a TensorBoard that is already running to forget the replaced file.
            add(step=0, session_log=SessionLog(status=SessionLog.START))
        for row in rows:
            values = [{"tag": tag, "simple_value": value} for tag, value in scalars(row).items()]
            add(step=row["step"], summary={"value": values})
        self._records.flush()
