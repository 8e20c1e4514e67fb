"""When a run is saved, which checkpoints stay, and the return to one of them."""

import functools
import math
import time
from collections.abc import Sequence

from trainer.core.console import say
from trainer.core.errors import ConfigError, RunError
from trainer.core.train_state import TrainState
from trainer.runs import resuming
from trainer.runs.job import Job
from trainer.runs.journal import Journal
from trainer.runs.progress import Progress
from trainer.runs.resuming import Start

# What can still happen at a step after a signal, or a failure, has had it saved.
_LATE_FIELDS = ("rows", "eval_pending", "callbacks_pending", "stopped_early")


class Saver:
    """The checkpoints of one launch.

    Attributes:
        store: Their folder.
    """

    def __init__(self, job: Job, journal: Journal, start: Start, resets: Sequence[str]) -> None:
        self.store = journal.workdir.store
        self._program, self._objective, self._journal = job.program, job.best, journal
        self._identity = {**job.identity, "resets": list(resets)}
        self._policy = job.program.experiment.checkpoint.Instantiate()
        self._rolls_back = job.program.experiment.recovery.rollback
        self._saved_step = start.progress.step if start.saved else None
        self._saved_pending = start.progress.is_pending
        self._reset_step = start.progress.step if start.resets else None
        self._saved_at = time.monotonic()
        if start.saved is None and self.can_return_to(start.progress.step):
            start.progress.anchor = start.progress.step  # There is nothing earlier to prefer.

    def is_time(self) -> bool:
        """Tells whether this process's clock calls for a save."""
        return time.monotonic() - self._saved_at >= (self._policy.every_seconds or math.inf)

    def is_due(self, progress: Progress) -> bool:
        """Tells whether this step is saved whatever the time."""
        step, policy = progress.step, self._policy
        is_regular = step > 0 and (divides(policy.every, step) or divides(policy.keep_every, step))
        was_evaluated = bool(progress.rows) and progress.rows[-1]["step"] == step
        is_best = was_evaluated and step in policy.best(self._costs(progress))
        return is_regular or is_best or self.can_return_to(step)

    def can_return_to(self, step: int) -> bool:
        """Tells whether rollbacks may use this step. One from before a reset would undo it."""
        return self._rolls_back and divides(self._policy.every, step) and step != self._reset_step

    def save(self, state: TrainState, progress: Progress) -> None:
        """Starts saving the current step. Older steps are deleted only once it is complete."""
        step = progress.step
        snapshot = progress.snapshot()
        if step != self._saved_step:
            rates = self._program.learner.rates(step - progress.skipped_steps)
            launches = self._journal.launches
            run = {**self._identity, "rates": rates, "launches": launches, "progress": snapshot}
            arrays = self._program.named(state)
            self.store.save(step, arrays, run, lambda: self._tidy(Progress(**snapshot)))
        elif self._saved_pending:
            self.store.wait()
            late = {name: snapshot[name] for name in _LATE_FIELDS}
            self._journal.write(lambda: self.store.amend(step, **late))
        self._saved_step, self._saved_pending = step, progress.is_pending
        self._saved_at = time.monotonic()

    def return_to(self, step: int) -> Start:
        """Loads an earlier step, and deletes the ones after it."""
        restore = functools.partial(resuming.restore, self._program, self.store, self._identity)
        try:
            start, _ = self.store.load(restore, step)
        except (ConfigError, RunError):
            raise RunError(
                f"A rollback needs {self.store.folder / str(step)}, which is damaged or gone. "
                "Restore it from a copy, or go on without it: lower the rate, or relax `recovery`."
            ) from None

        def drop_later_steps() -> None:
            self._journal.workdir.write_record(self._journal.launches, step)
            # Newest first, so that a kill leaves a past from which the same rollback follows.
            for later in reversed(self.store.steps()):
                if later > step:
                    self.store.delete(later)

        self._journal.write(drop_later_steps)
        self._saved_step, self._saved_pending = step, start.progress.is_pending
        return start

    def _tidy(self, saved: Progress) -> None:
        self._journal.workdir.write_record(self._journal.launches, saved.step)
        say(f"Saved checkpoint {saved.step}.")
        steps = self.store.steps()
        kept = self._policy.kept(steps, self._costs(saved)) | set(saved.pinned)
        # The newest multiple becomes the anchor as soon as a step after it has gone well.
        anchors = [saved.anchor, *[step for step in steps if self.can_return_to(step)][-1:]]
        for step in steps:
            if step not in kept and step not in anchors:
                self.store.delete(step)

    def _costs(self, progress: Progress) -> dict[int, float]:
        return self._objective.costs(progress.ranked_rows) if self._objective else {}


def divides(period: int | None, step: int) -> bool:
    return period is not None and step % period == 0
