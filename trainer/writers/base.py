"""The interface through which metrics reach other tools."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainer.config import Configurable
from trainer.writers.jsonl import Row


class BaseWriter(Configurable):
    """Receives each metrics row, in the one process that writes the logs."""

    def check(self) -> None:
        """May refuse to start, by raising `ConfigError`. It runs before the workdir changes."""

    def open(self, workdir: Path, config: Mapping[str, Any], rows: Sequence[Row]) -> None:
        """Starts or restarts the log. It is called at each launch, and again after a rollback.

        Args:
            workdir: The run's folder.
            config: The resolved config, as plain data.
            rows: The whole history that holds. Any later rows that were written are void, and
                their steps will come again.
        """

    def write(self, row: Row) -> None:
        """Takes one row: `step`, `split` and numbers by name."""
        raise NotImplementedError(f"{type(self).__name__} must define write(row).")

    def close(self) -> None:
        """Ends the log. It follows each `open`, unless the process is killed."""


def scalars(row: Row) -> dict[str, float]:
    """Returns a row's numbers as `<split>/<name>`."""
    return {
        f"{row['split']}/{name}": value
        for name, value in row.items()
        if name not in ("step", "split") and value is not None
    }
