"""The part of a run's state that lives on the host. Each checkpoint's manifest holds all of it."""

import dataclasses
from typing import Any

from trainer.runs.metrics import Sums
from trainer.writers.jsonl import Row


@dataclasses.dataclass
class Progress:
    """Where a run stands. Its fields are part of the checkpoint format.

    Attributes:
        step: The number of finished steps.
        position: The next position in the training stream.
        sums: Each metric's weighted sum and weight since the last train row.
        rows: Every row of `metrics.jsonl` so far, from which a resume writes that file again.
        eval_pending: Whether this step's evaluation is due and not done.
        skipped_steps: How many steps were skipped.
        streak: How many of the latest steps were skipped in a row.
        recent_losses: The losses against which a spike is judged.
        anchor: The checkpoint that a rollback would return to.
        rollbacks: How many rollbacks there have been.
        skipped_ranges: The [start, end) positions that rollbacks have left out.
        stopped_early: Whether early stopping has ended the run.
        per_process: Room for data whose state differs between processes. None of ours does.
    """

    step: int = 0
    position: int = 0
    sums: Sums = dataclasses.field(default_factory=dict)
    rows: list[Row] = dataclasses.field(default_factory=list)
    eval_pending: bool = False
    skipped_steps: int = 0
    streak: int = 0
    recent_losses: list[float] = dataclasses.field(default_factory=list)
    anchor: int | None = None
    rollbacks: int = 0
    skipped_ranges: list[list[int]] = dataclasses.field(default_factory=list)
    stopped_early: bool = False
    per_process: list[Any] = dataclasses.field(default_factory=list)

    def snapshot(self) -> dict[str, Any]:
        """Returns JSON data that later steps will not change."""
        return {**dataclasses.asdict(dataclasses.replace(self, rows=[])), "rows": list(self.rows)}
