"""Everything that a launch writes into its workdir. Only the primary process touches the logs."""

import contextlib
import importlib.metadata
import platform
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax

from trainer.core import processes
from trainer.core.console import say
from trainer.core.errors import RunError
from trainer.core.files import write_atomically
from trainer.core.train_state import TrainState
from trainer.runs.job import Job
from trainer.runs.program import Program
from trainer.runs.progress import Progress
from trainer.runs.resuming import Start
from trainer.runs.workdir import Workdir, now
from trainer.writers import BaseWriter, jsonl
from trainer.writers.jsonl import Row

_PACKAGES = ("mesh-trainer", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


class Journal:
    """Writes the rows, events, records and checkpoints of one launch.

    Attributes:
        saved_step: The newest step that is saved, or being saved.
    """

    def __init__(self, job: Job, workdir: Workdir, resets: Sequence[str]) -> None:
        self.workdir = workdir
        self.saved_step: int | None = None
        self._program, self._objective = job.program, job.best
        self._identity = {**job.identity, "resets": list(resets)}
        self._policy = job.program.experiment.checkpoint.Instantiate()
        self._writers: list[BaseWriter] = []
        self._launches: list[dict[str, Any]] = []
        self._saved_without_eval = False

    def open(self, start: Start, *, is_launch: bool) -> None:
        """Makes the workdir agree with the state that was loaded, and records the launch."""
        if start.saved is not None:
            self.saved_step, self._saved_without_eval = (
                start.progress.step,
                start.progress.eval_pending,
            )
        self._write(lambda: self._open(start, is_launch))

    def close(self) -> None:
        while self._writers:
            with contextlib.suppress(OSError):  # The write that failed has said so.
                self._writers.pop().close()

    def add_rows(self, progress: Progress, rows: Sequence[Row]) -> None:
        progress.rows += rows

        def append() -> None:
            for row in rows:
                jsonl.append(self.workdir.metrics_file, row)
                for writer in self._writers:
                    writer.write(row)

        self._write(append)

    def add_events(self, events: Sequence[dict[str, Any]]) -> None:
        """Logs events that follow from the run's state, and so recur when steps are replayed."""

        def append() -> None:
            for event in events:
                self.workdir.log_event(once=True, **event)

        if events:
            self._write(append)

    def is_best(self, progress: Progress) -> bool:
        """Tells whether the current step has just been evaluated as one of the best so far."""
        if (
            self._objective is None
            or not progress.rows
            or progress.rows[-1]["step"] != progress.step
        ):
            return False
        return progress.step in self._policy.best(self._objective.costs(progress.rows))

    def save(self, state: TrainState, progress: Progress) -> None:
        """Starts saving the current step. Older steps are deleted only once it is complete."""
        store, step, snapshot = self.workdir.store, progress.step, progress.snapshot()
        rates = self._program.learner.rates(step - progress.skipped_steps)
        run = {**self._identity, "rates": rates, "launches": self._launches, "progress": snapshot}
        if step == self.saved_step:
            # The arrays are there. At most, an evaluation that a signal cut short is now done.
            if self._saved_without_eval and not progress.eval_pending:
                store.wait()
                outcome = {key: snapshot[key] for key in ("rows", "eval_pending", "stopped_early")}
                self._write(lambda: store.amend(step, **outcome))
                self._saved_without_eval = False
            return

        def after() -> None:
            say(f"Saved checkpoint {step}.")
            self.workdir.write_record(self._launches, step)
            steps = store.steps()
            costs = self._objective.costs(snapshot["rows"]) if self._objective else {}
            kept = self._policy.kept(steps, costs)
            if self._program.experiment.recovery.rollback:
                kept |= {
                    snapshot["anchor"],
                    *[s for s in steps if s % (self._policy.every or 1) == 0][-1:],
                }
            for old in steps:
                if old not in kept:
                    store.delete(old)

        store.save(step, self._program.named(state), run, after)
        self.saved_step, self._saved_without_eval = step, progress.eval_pending

    def rewind(self, start: Start) -> None:
        """Drops the checkpoints and rows that came after a step, for a rollback."""
        step = start.progress.step
        self.saved_step, self._saved_without_eval = step, start.progress.eval_pending

        def drop() -> None:
            self.workdir.write_record(self._launches, step)
            for later in reversed(self.workdir.store.steps()):
                if later > step:
                    self.workdir.store.delete(later)
            self._replace_rows(start.progress.rows)

        self._write(drop)

    def _open(self, start: Start, is_launch: bool) -> None:
        workdir, step = self.workdir, start.progress.step
        record = workdir.record()
        workdir.remove_leftovers()
        # The checkpoint's copy is checked, so it outranks the file for the launches that it knows.
        known = list(start.saved["launches"]) if start.saved else []
        self._launches = known + record.get("launches", [])[len(known) :]
        if start.saved is None and self._launches:
            say("The last launch ended before its first checkpoint, so this one starts over.")
        elif start.saved and record.get("launches", [])[: len(known)] != known:
            self._report_damage("run.json", step)
        expected = record.get("saved_step")
        if isinstance(expected, int) and expected > step and expected not in start.damaged:
            say(f"Checkpoint {expected} was saved, but is gone.")
            workdir.log_event("missing_checkpoint", expected)
        if is_launch:
            self._launches.append(_describe_launch(self._program, start))
        for damaged, reason in start.damaged.items():
            place = workdir.store.set_aside(damaged, workdir.path / "damaged")
            say(f"Moved checkpoint {damaged} to {place}.")
            workdir.log_event("damaged_checkpoint", damaged, reason=reason)
        workdir.write_record(self._launches, self.saved_step)
        workdir.write_config(
            self._identity["config"] if is_launch else (start.saved or {})["config"]
        )
        on_disk = workdir.metrics_file.read_bytes() if workdir.metrics_file.is_file() else b""
        if not on_disk.startswith(self._replace_rows(start.progress.rows).encode()):
            self._report_damage("metrics.jsonl", step)
        if is_launch:
            changes = [str(change) for change in start.changes]
            details = {"changes": changes, "reset": start.resets} if start.saved else {}
            workdir.log_event("resume" if start.saved else "start", step, **details)

    def _report_damage(self, file: str, step: int) -> None:
        say(f"{file} was missing or changed, and is restored from checkpoint {step}.")
        self.workdir.log_event("restored_file", step, file=file)

    def _replace_rows(self, rows: Sequence[Row]) -> str:
        text = "".join(map(jsonl.encode, rows))
        write_atomically(self.workdir.metrics_file, text)
        self.close()
        for params in self._program.experiment.writers:
            writer = params.Instantiate()
            writer.open(self.workdir.path, self._identity["settings"], rows)
            self._writers.append(writer)
        return text

    def _write(self, action: Callable[[], None]) -> None:
        def attempt() -> None:
            try:
                if processes.is_primary():
                    action()
            except OSError as error:
                raise RunError(
                    f"Could not write to {self.workdir.path}: {error.strerror}. Saved checkpoints "
                    "are intact. Free some space or mend the folder, then run the command again."
                ) from None

        processes.together(attempt)


def _describe_launch(program: Program, start: Start) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue  # A checkout runs without being installed.
    return {
        "step": start.progress.step,
        "time": now(),
        "command": shlex.join(sys.argv),
        "changes": {
            change.path: {"old": change.old, "new": change.new} for change in start.changes
        },
        "reset": start.resets,
        "mesh": program.sizes,
        "processes": jax.process_count(),
        "device": jax.devices()[0].device_kind,
        "versions": versions,
        "git_commit": _git_commit(),
    }


def _git_commit() -> str | None:
    """Returns the commit of the repository in which the job was started, if there is one."""
    try:
        found = subprocess.run(
            ["git", "rev-parse", "HEAD"], capture_output=True, text=True, timeout=10
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return found.stdout.strip() if found.returncode == 0 else None
