"""Write a checkpoint's variables to a safetensors file.

usage: trainer export WORKDIR OUT [flags]

There is one tensor for each variable path. None of the model's code is needed, or run.

Example:
  trainer export runs/my_run weights.safetensors --ema
"""

from pathlib import Path

from absl import flags

from trainer.cli import command


def define_flags(values: flags.FlagValues) -> None:
    command.define_step(values)
    command.define_ema(values)
    flags.DEFINE_enum("format", "safetensors", ["safetensors"], "What to write.", values)


def run(words: list[str], values: flags.FlagValues) -> None:
    workdir, out = command.positional(words, "WORKDIR", "OUT")
    command.stay_on_cpu()
    from trainer.runs.exporting import export_safetensors

    print(export_safetensors(workdir, Path(out), values.step, values.ema))
