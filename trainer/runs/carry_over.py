"""What a run remembers of its past, when it goes on under another config."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

from trainer.checkpoints.retention import Checkpointing
from trainer.config import Params
from trainer.core.errors import Damaged, some
from trainer.runs.changes import Change, differences, under
from trainer.runs.experiment import Experiment, resolve_without_data
from trainer.runs.metrics import Objective
from trainer.runs.progress import Progress
from trainer.runs.workdir import Workdir

_CHANGES_NO_EVAL = r"(dropout\w*|remat|fuse_attention)$"


def example_offset(params: Params[Experiment], workdir: Workdir) -> int:
    """Returns how many more examples the finished steps held than they would at this batch size."""
    given = resolve_without_data(params)
    store, steps = workdir.store, workdir.store.steps()
    if not steps and given.init_from is not None and given.init_from.fork:
        store = Workdir(given.init_from.path).store
        steps = [step for step in store.steps() if given.init_from.step in (None, step)]
    for step in reversed(steps):
        with contextlib.suppress(Damaged):  # Loading the checkpoint reports that.
            saved = store.open(step).manifest.run
            shrinkage = saved["settings"]["batch_size"] - given.batch_size
            return saved.get("example_offset", 0) + step * shrinkage
    return 0


def carry_over(
    progress: Progress, saved: dict[str, Any], now: dict[str, Any], steps: Sequence[int]
) -> list[str]:
    """Stops `progress` from comparing what the changes have made unlike. Returns notes on that.

    Args:
        progress: A checkpoint's progress, which is changed in place.
        saved: That checkpoint's identity.
        now: This launch's.
        steps: The steps that have a checkpoint.
    """
    changes = [c for c in differences(saved["settings"], now["settings"]) if not c.is_move]
    if under(changes, "model", "batch_size", "learner.loss_name", "data"):
        progress.recent_losses = []
    causes = _eval_changes(changes, saved, now)
    notes = []
    if pinned := _orphans(progress, saved, now, steps, is_new_measure=bool(causes)):
        progress.pinned = sorted({*progress.pinned, *pinned})
        notes.append(
            "These checkpoints were kept under the earlier settings, and stay until you delete "
            f"them: {some(pinned, 8)}."
        )
    if causes and any("examples" in row for row in progress.ranked_rows):
        progress.ranked_from = progress.step + (not progress.eval_pending)
        if now["eval_fingerprints"]:
            notes.append(
                f"Earlier evaluations no longer compare, as {some(causes)} changed. "
                "early_stopping and checkpoint.keep_best start afresh."
            )
    return notes


def _eval_changes(changes: list[Change], saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    params = [change.path for change in under(changes, "model", "eval_examples", "eval_ema")]
    before, after = saved.get("eval_fingerprints", {}), now["eval_fingerprints"]
    return [path for path in params if not re.search(_CHANGES_NO_EVAL, path)] + [
        f"the eval set {name!r}" for name in after if before.get(name, after[name]) != after[name]
    ]


def _orphans(
    progress: Progress,
    saved: dict[str, Any],
    now: dict[str, Any],
    steps: Sequence[int],
    *,
    is_new_measure: bool,
) -> list[int]:
    """Returns the steps that `keep_every` or `keep_best` kept, and would now let go."""
    names = ("keep_every", "keep_best", "best_metric", "best_mode")
    old, new = (
        Checkpointing(**{name: run["settings"]["checkpoint"][name] for name in names})
        for run in (saved, now)
    )
    steps = [step for step in steps if step <= progress.step]
    orphans = old.regular(steps) - new.regular(steps)
    objective = Objective.of_best(old)
    if objective and (is_new_measure or objective != Objective.of_best(new)):
        orphans |= old.best_of(steps, objective.costs(progress.ranked_rows))
    return sorted(orphans)
