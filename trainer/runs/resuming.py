"""Finds the state that a launch starts from: a checkpoint, a warm start, or the seed."""

import copy
import dataclasses
from collections.abc import Collection
from typing import Any

import jax

from trainer.checkpoints.sources import Checkpoint
from trainer.core import processes
from trainer.core.errors import RunError
from trainer.runs import changes as changes_lib
from trainer.runs.changes import Change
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


def has_checkpoint(workdir: Workdir) -> bool:
    """Tells whether there is something to resume, and refuses a run whose checkpoints are gone."""

    def look() -> bool:
        if workdir.store.steps():
            return True
        if (step := workdir.record().get("saved_step")) is not None:
            raise RunError(
                f"{workdir.path} had saved step {step}, but {workdir.store.folder} holds no "
                "checkpoint now. Restore it from a copy, or start again in another --workdir."
            )
        return False

    return processes.on_primary(look)


def resume(
    program: Program, workdir: Workdir, identity: dict[str, Any], resets: Collection[str]
) -> Start:
    """Loads the newest whole checkpoint. It changes nothing on disk."""

    def load(checkpoint: Checkpoint) -> Start:
        saved = checkpoint.manifest.run
        # After a kill, the same command must carry on, not reset once more.
        same = all(saved[key] == identity[key] for key in ("rules", "data_fingerprint"))
        same &= all(saved["settings"][k] == identity["settings"][k] for k in ("learner", "seed"))
        due = [name for name in resets if not (same and name in saved["resets"])]
        changes = changes_lib.check_resume(program, checkpoint, identity, due)
        start = restore(program, checkpoint, without_slots="optimizer" in due)
        start.changes, start.resets = changes, due
        start.notes = changes_lib.rate_jumps(program, checkpoint, changes)
        if done := [name for name in resets if name not in due]:
            start.notes.append(f"--reset {','.join(done)} was applied by the last launch already.")
        if "data" in due:
            start.progress.position, start.progress.skipped_ranges = 0, []
        if due:  # What came before cannot be returned to, nor compared with.
            start.progress.anchor, start.progress.recent_losses = None, []
        return start

    start, damaged = workdir.store.load(load)
    start.damaged = damaged
    return start


def restore(program: Program, checkpoint: Checkpoint, *, without_slots: bool = False) -> Start:
    """Loads all of a checkpoint that the program has a place for, straight into its shardings."""
    shardings = {
        name: like.sharding
        for name, like in program.named(program.abstract_state()).items()
        if name in checkpoint.shapes and not (without_slots and name.startswith("slots/"))
    }
    saved = checkpoint.manifest.run
    return Start(checkpoint.read(shardings), Progress(**copy.deepcopy(saved["progress"])), saved)
