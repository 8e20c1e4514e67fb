"""Write a checkpoint as a safetensors file, or as a Hugging Face folder.

usage: trainer export WORKDIR OUT [flags]

A safetensors file has one tensor for each variable path, and none of the model's code is run.
`--format hf` writes a language model for `transformers`, with its tokenizer and LoRA merged.

Example:
  trainer export runs/my_run weights.safetensors --ema
"""

from pathlib import Path

from absl import flags

from trainer.cli import command


def define_flags(values: flags.FlagValues) -> None:
    command.define_step(values)
    command.define_ema(values)
    flags.DEFINE_enum("format", "safetensors", ["safetensors", "hf"], "What to write.", values)


def run(words: list[str], values: flags.FlagValues) -> None:
    workdir, out = command.positional(words, "WORKDIR", "OUT")
    command.stay_on_cpu()
    if values.format == "hf":
        from trainer.runs.hf_export import export_hf as export
    else:
        from trainer.runs.exporting import export_safetensors as export

    print(export(workdir, Path(out), values.step, values.ema))
