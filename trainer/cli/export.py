"""Write a checkpoint as a safetensors file, or as a Hugging Face folder.

usage: trainer export WORKDIR OUT [flags]

A safetensors file has one tensor for each variable path, and none of the model's code is run.
`--format hf` writes a language model for `transformers`, with its tokenizer and LoRA merged.
If a file that it needs has moved, add its new place, as in model.name=FOLDER.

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
    is_hf = values.format == "hf"
    workdir, out, *overrides = command.positional(words, "WORKDIR", "OUT", overrides=is_hf)
    command.stay_on_cpu()
    if is_hf:
        from trainer.runs.hf_export import export_hf

        print(export_hf(workdir, Path(out), values.step, values.ema, overrides))
    else:
        from trainer.runs.exporting import export_safetensors

        print(export_safetensors(workdir, Path(out), values.step, values.ema))
