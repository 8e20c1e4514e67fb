"""The part of a run's state that lives on the host. Each checkpoint's manifest holds all of it."""

import copy
import dataclasses
from typing import Any, Self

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
        callbacks_pending: The indices of the callbacks that are due at this step and not done.
        skipped_steps: How many steps were skipped.
        streak: How many of the latest steps were skipped in a row.
        recent_losses: The losses against which a spike is judged.
        anchor: The checkpoint that a rollback would return to.
        rollbacks: How many rollbacks there have been.
        skipped_ranges: The [start, end) positions that rollbacks have left out.
        stopped_early: Whether early stopping has ended the run.
        ranked_from: The first step whose evaluation measures what the newest one does.
        pinned: The checkpoints that earlier settings kept, which retention leaves alone.
        per_process: Room for data whose state differs between processes. None of ours does.
    """

    step: int = 0
    position: int = 0
    sums: Sums = dataclasses.field(default_factory=dict)
    rows: list[Row] = dataclasses.field(default_factory=list)
    eval_pending: bool = False
    callbacks_pending: list[int] = dataclasses.field(default_factory=list)
    skipped_steps: int = 0
    streak: int = 0
    recent_losses: list[float] = dataclasses.field(default_factory=list)
    anchor: int | None = None
    rollbacks: int = 0
    skipped_ranges: list[list[int]] = dataclasses.field(default_factory=list)
    stopped_early: bool = False
    ranked_from: int = 0
    pinned: list[int] = dataclasses.field(default_factory=list)
    per_process: list[Any] = dataclasses.field(default_factory=list)

    @classmethod
    def restored(cls, snapshot: dict[str, Any]) -> Self:
        """Undoes `snapshot`, and shares nothing with it."""
        return cls(**copy.deepcopy(snapshot))

    @property
    def is_pending(self) -> bool:
        """Whether some of this step's rows are still to come."""
        return self.eval_pending or bool(self.callbacks_pending)

    @property
    def ranked_rows(self) -> list[Row]:
        """The rows among which early stopping and `keep_best` compare."""
        return [row for row in self.rows if row["step"] >= self.ranked_from]

    def skip_to(self, failed: "Progress") -> list[int]:
        """Makes this the progress after a rollback from `failed`. Returns the range left out."""
        skipped = [self.position, failed.position]
        earlier = [span for span in failed.skipped_ranges if span[0] < self.position]
        self.position, self.skipped_ranges = failed.position, [*earlier, skipped]
        self.anchor, self.rollbacks, self.streak = self.step, failed.rollbacks + 1, 0
        return skipped

    def snapshot(self) -> dict[str, Any]:
        """Returns JSON data that later steps will not change."""
        return {**dataclasses.asdict(dataclasses.replace(self, rows=[])), "rows": list(self.rows)}
