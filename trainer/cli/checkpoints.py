"""List a run's checkpoints, with their sizes and metrics.

usage: trainer checkpoints WORKDIR [flags]

The run may be live. Nothing that its config names is imported.

Example:
  trainer checkpoints runs/my_run --verify
"""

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
    from trainer.writers.display import format_value

    workdir = Workdir.existing(path)
    expected, steps = workdir.record().get("saved_step"), workdir.store.steps()
    is_damaged = isinstance(expected, int) and expected > max(steps, default=-1)
    if is_damaged or not steps:
        say(
            f"Checkpoint {expected} was saved, but is gone."
            if is_damaged
            else "No checkpoints yet."
        )
    if steps:
        print(f"{'step':>9}  {'size':>10}  {'status':<9}  metrics")
    for step in steps:
        try:
            checkpoint = workdir.store.open(step)
            if values.verify:
                checkpoint.verify()
        except Damaged as error:
            if step in workdir.store.steps():  # Otherwise the live run has just deleted it.
                print(f"{step:>9}  {'':>10}  {'damaged':<9}  {error}")
                is_damaged = True
            continue
        manifest = checkpoint.manifest
        size = format_bytes(sum(file["size"] for file in manifest.files.values()))
        metrics = [
            f"{row['split']}/{name} {format_value(value)}"
            for row in manifest.run["progress"]["rows"]
            for name, value in row.items()
            if row["step"] == step
            and (
                name == "loss"
                if row["split"] == "train"
                else name not in ("step", "split", "examples")
            )
        ]
        status = "ok" if values.verify else "unchecked"
        print(f"{step:>9}  {size:>10}  {status:<9}  {'  '.join(metrics)}".rstrip())
    return int(is_damaged and values.verify)
