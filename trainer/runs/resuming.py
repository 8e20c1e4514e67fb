"""Loads the state that a launch resumes from."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import jax

from trainer.checkpoints.sources import Checkpoint
from trainer.checkpoints.store import CheckpointStore
from trainer.core import processes
from trainer.core.errors import ConfigError, suggest
from trainer.runs import changes as changes_lib
from trainer.runs.carry_over import carry_over
from trainer.runs.changes import RESETS, Change
from trainer.runs.experiment import INCIDENTAL
from trainer.runs.program import Program
from trainer.runs.progress import Progress
from trainer.runs.workdir import Workdir


@dataclasses.dataclass
class Start:
    """What a launch starts from, and what it should tell the user.

    Attributes:
        arrays: The part of the state that was loaded, by name. The rest is made fresh.
        progress: The state on the host.
        saved: The `run` of the checkpoint that was resumed, if one was.
        changes: How the config differs from that checkpoint's.
        resets: What is being reset.
        damaged: What is wrong with each newer checkpoint.
        notes: Anything else to say.
    """

    arrays: dict[str, jax.Array]
    progress: Progress
    saved: dict[str, Any] | None = None
    changes: list[Change] = dataclasses.field(default_factory=list)
    resets: list[str] = dataclasses.field(default_factory=list)
    damaged: dict[int, str] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)


def parse_resets(reset: str | Sequence[str]) -> list[str]:
    """Checks the words of `--reset`, each of which is `NAME` or `NAME@STEP`."""
    words = sorted(set(reset.split(",") if isinstance(reset, str) else reset))
    for word in words:
        name = re.sub(r"@[0-9]+$", "", word)
        if name not in RESETS:
            raise ConfigError(f"--reset cannot reset {name!r}. {suggest(name, RESETS)}")
    return words


def resume(
    program: Program, workdir: Workdir, identity: dict[str, Any], resets: Sequence[str]
) -> Start:
    """Loads the newest whole checkpoint. It changes nothing on disk."""

    def load(checkpoint: Checkpoint) -> Start:
        due, notes = _due_resets(checkpoint, identity, resets)
        changes = changes_lib.check_resume(program, checkpoint, identity, due)
        without_slots = "optimizer" in due
        start = restore(program, workdir.store, identity, checkpoint, without_slots=without_slots)
        start.changes, start.resets = changes, due
        start.notes += notes + changes_lib.rate_jumps(program, checkpoint, changes)
        progress = start.progress
        if "data" in due:
            progress.position, progress.skipped_ranges = 0, []
        # What came before a reset cannot be returned to, nor compared with.
        if due or not program.experiment.recovery.rollback:
            progress.anchor, progress.recent_losses = None, []
        if changes_lib.under(changes, "callbacks"):
            progress.callbacks_pending = []
        return start

    start, damaged = workdir.store.load(load)
    start.damaged = damaged
    return start


def restore(
    program: Program,
    store: CheckpointStore,
    identity: dict[str, Any],
    checkpoint: Checkpoint,
    *,
    without_slots: bool = False,
) -> Start:
    """Loads all of a checkpoint that the program has a place for, straight into its shardings."""
    shardings = {
        name: like.sharding
        for name, like in program.named(program.abstract_state()).items()
        if name in checkpoint.shapes and not (without_slots and name.startswith("slots/"))
    }
    saved = checkpoint.manifest.run
    progress = Progress.restored(saved["progress"])
    notes = carry_over(progress, saved, identity, processes.on_primary(store.steps))
    return Start(checkpoint.read(shardings), progress, saved, notes=notes)


def _due_resets(
    checkpoint: Checkpoint, identity: dict[str, Any], resets: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Returns what to reset now, and notes on the rest. A rerun must not reset a second time."""
    saved, step = checkpoint.manifest.run, checkpoint.manifest.step
    changes = changes_lib.differences(saved["settings"], identity["settings"])
    is_rerun = saved["data_fingerprint"] == identity["data_fingerprint"] and all(
        change.path.startswith(INCIDENTAL) for change in changes
    )
    due, notes = set(), []
    for word in resets:
        name, _, at = word.partition("@")
        if word in saved["resets"] and (at or is_rerun):
            notes.append(
                f"--reset {word} has been applied already. "
                f"To reset again here, use --reset {name}@{step}."
            )
        elif at and int(at) != step:
            raise ConfigError(
                f"--reset {word} does not apply, as the run resumes from step {step}. "
                f"Use --reset {name}@{step}, or leave it out."
            )
        else:
            due.add(name)
    return sorted(due), notes
