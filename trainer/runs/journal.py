"""The logs and records that a launch writes into its workdir, from the primary process."""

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
from trainer.core.files import read_or_empty, write_atomically
from trainer.runs.job import Job
from trainer.runs.program import Program
from trainer.runs.progress import Progress
from trainer.runs.resuming import Start
from trainer.runs.workdir import Workdir, now
from trainer.writers import BaseWriter, jsonl
from trainer.writers.jsonl import Row

_PACKAGES = ("mesh-trainer", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


class Journal:
    """Keeps `config.yaml`, `run.json`, the rows and the events in step with the run.

    Attributes:
        launches: The launches so far, this one included. Only the primary process knows them.
    """

    def __init__(self, job: Job, workdir: Workdir) -> None:
        self.workdir = workdir
        self.launches: list[dict[str, Any]] = []
        self._program, self._identity = job.program, job.identity
        self._writers: list[BaseWriter] = []
        self._past_events: set[str] = set()

    def open(self, start: Start, *, is_launch: bool) -> None:
        """Makes the workdir agree with the state that was loaded, and records the launch."""
        self.write(lambda: self._open(start, is_launch))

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

        if rows:
            self.write(append)

    def add_events(self, events: Sequence[Row]) -> None:
        """Logs events that follow from the run's state. Replayed steps don't log theirs again."""

        def append() -> None:
            for event in events:
                if (line := jsonl.encode(event)) not in self._past_events:
                    self._past_events.add(line)
                    self._log(**event)

        if events:
            self.write(append)

    def rewind(self, progress: Progress) -> None:
        """Drops the rows that came after an earlier step."""
        self.write(lambda: self._replace_rows(progress.rows))

    def write(self, action: Callable[[], object]) -> None:
        """Runs `action` in the primary process, and fails all of them if it cannot write."""

        def attempt() -> None:
            try:
                if processes.is_primary():
                    action()
            except OSError as error:
                raise RunError(
                    f"Could not write to {error.filename or self.workdir.path}: "
                    f"{error.strerror or error}. Saved checkpoints are intact. Free some space or "
                    "mend the folder, then run the same command again."
                ) from None

        processes.together(attempt)

    def _open(self, start: Start, is_launch: bool) -> None:
        workdir, step, saved = self.workdir, start.progress.step, start.saved
        workdir.remove_leftovers()
        workdir.store.check_writable()
        for event in jsonl.read(workdir.events_file):
            self._past_events.add(jsonl.encode({k: v for k, v in event.items() if k != "time"}))
        self._recall_launches(start)
        self._account_for_newer_checkpoints(start)
        if is_launch:
            self.launches.append(_describe_launch(self._program, start))
        workdir.write_record(self.launches, step if saved else None)
        workdir.write_config((saved if saved and not is_launch else self._identity)["config"])
        on_disk = read_or_empty(workdir.metrics_file)
        if not on_disk.startswith(self._replace_rows(start.progress.rows).encode()):
            self._report_restored("metrics.jsonl", step)
        if is_launch and saved:
            self._log("resume", step, changes=list(map(str, start.changes)), reset=start.resets)
        elif is_launch:
            self._log("start", step)

    def _recall_launches(self, start: Start) -> None:
        recorded = self.workdir.record().get("launches", [])
        # The checkpoint's copy is checked, so it outranks the file for the launches that it knows.
        known = start.saved["launches"] if start.saved else []
        self.launches = known + recorded[len(known) :]
        if recorded[: len(known)] != known:
            self._report_restored("run.json", start.progress.step)
        if recorded and not start.saved:
            say("The last launch ended before its first checkpoint, so this one starts over.")

    def _account_for_newer_checkpoints(self, start: Start) -> None:
        expected = self.workdir.saved_step() or 0
        if expected > start.progress.step and expected not in start.damaged:
            say(f"Checkpoint {expected} was saved, but is gone.")
            self._log("missing_checkpoint", expected)
        for step, reason in start.damaged.items():
            place = self.workdir.store.set_aside(step, self.workdir.path / "damaged")
            say(f"Moved checkpoint {step} to {place}.")
            self._log("damaged_checkpoint", step, reason=reason)

    def _report_restored(self, file: str, step: int) -> None:
        say(f"{file} was missing or changed, and is restored from checkpoint {step}.")
        self._log("restored_file", step, file=file)

    def _log(self, event: str, step: int, **details: Any) -> None:
        row = {"event": event, "step": step, **details, "time": now()}
        jsonl.append(self.workdir.events_file, row)

    def _replace_rows(self, rows: Sequence[Row]) -> str:
        text = "".join(map(jsonl.encode, rows))
        write_atomically(self.workdir.metrics_file, text)
        self.close()
        for params in self._program.experiment.writers:
            writer = params.Instantiate()
            writer.open(self.workdir.path, self._identity["settings"], rows)
            self._writers.append(writer)
        return text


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
