"""List a run's checkpoints, with their sizes and metrics.

usage: trainer checkpoints WORKDIR [flags]

The run may be live. Nothing that its config names is imported.

Example:
  trainer checkpoints runs/my_run --verify
"""

from collections.abc import Iterator
from typing import Any

from absl import flags

from trainer.cli import command
from trainer.core.console import format_bytes, say
from trainer.core.errors import Damaged


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_bool("verify", False, "Check every file and array, and exit 1 on damage.", values)


def run(words: list[str], values: flags.FlagValues) -> int:
    (path,) = command.positional(words, "WORKDIR")
    command.stay_on_cpu()
    from trainer.runs.workdir import Workdir

    workdir = Workdir.existing(path)
    expected, steps = workdir.saved_step(), workdir.store.steps()
    is_damaged = expected is not None and expected > max(steps, default=-1)
    if is_damaged:
        say(f"Checkpoint {expected} was saved, but is gone.")
    elif not steps:
        say("No checkpoints yet.")
    if steps:
        _print("step", "size", "status", "metrics")
    for step in steps:
        try:
            checkpoint = workdir.store.open(step)
            if values.verify:
                checkpoint.verify()
        except Damaged as error:
            if step in workdir.store.steps():  # Otherwise the live run has just deleted it.
                _print(step, "", "damaged", str(error))
                is_damaged = True
            continue
        manifest = checkpoint.manifest
        size = format_bytes(sum(file["size"] for file in manifest.files.values()))
        rows = [row for row in manifest.run["progress"]["rows"] if row["step"] == step]
        _print(step, size, "ok" if values.verify else "unchecked", "  ".join(_metrics(rows)))
    return int(is_damaged and values.verify)


def _print(step: int | str, size: str, status: str, rest: str) -> None:
    print(f"{step:>9}  {size:>10}  {status:<9}  {rest}".rstrip())


def _metrics(rows: list[dict[str, Any]]) -> Iterator[str]:
    """Yields the training loss, and all that evaluations and callbacks measured."""
    from trainer.writers.display import format_value

    for row in rows:
        names = ["loss"] if row["split"] == "train" else row
        for name in names:
            if name in row and name not in ("step", "split", "examples"):
                yield f"{row['split']}/{name} {format_value(row[name])}"
