"""Evaluate a checkpoint, and print one JSON object.

usage: trainer eval WORKDIR [path=value ...] [flags]

The run may be live, and may have trained on another mesh.

Example:
  trainer eval runs/my_run data.path=other_book.txt --step 500
"""

from absl import flags

from trainer.cli import command, jobs


def define_flags(values: flags.FlagValues) -> None:
    command.define_step(values)
    command.define_ema(values)
    jobs.define_flags(values)


def run(words: list[str], values: flags.FlagValues) -> None:
    workdir, *overrides = command.positional(words, "WORKDIR", overrides=True)
    jobs.start(values)
    from trainer.core import processes
    from trainer.runs import devices
    from trainer.runs.trained import load_trained
    from trainer.writers import jsonl

    overrides += ["eval_ema=true"] if values.ema else []
    with devices.explained_failures():
        result = load_trained(workdir, overrides, values.step).evaluate()
    if processes.is_primary():
        print(jsonl.encode(result), end="")
