"""Users' own code, run every so many steps."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.config import Configurable, PositiveInt
from trainer.core.train_state import TrainState


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A run between two steps. The next step reuses the arrays' memory, so copy what you keep.

    Attributes:
        step: The number of finished steps.
        state: The train state. `state.mdl_vars` holds the variables by path.
        workdir: The run's folder.
    """

    step: int
    state: TrainState
    workdir: Path


class BaseCallback(Configurable):
    """Runs in every process, and runs again for any steps that a resume repeats.

    Attributes:
        every: Runs at each multiple of this step, and at the last.
    """

    every: PositiveInt = 1000

    def _prepare(self, program: Any) -> None:
        """Lets a built-in callback check and keep the `Program`, before the workdir is touched."""

    def __call__(self, run: Snapshot) -> Mapping[str, float | str] | None:
        """May return values to log: numbers go to `metrics.jsonl`, and text to `events.jsonl`."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__(run).")
