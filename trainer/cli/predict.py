"""Write a classifier's or regressor's outputs for a new file.

usage: trainer predict WORKDIR FILE [path=value ...] --out FILE [flags]

FILE is of the kind that the run trained on, and needs no labels. The result has a row for each
of its examples, in order. The training data must be readable, since it says how inputs are
encoded; if it has moved, add data.path=NEW.

Example:
  trainer predict runs/my_run new_rows.csv --out predictions.csv
"""

from pathlib import Path

from absl import flags

from trainer.cli import command, jobs
from trainer.core.errors import ConfigError


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("out", None, "The file to write: .csv, .tsv or .jsonl.", values)
    command.define_step(values)
    command.define_ema(values)
    jobs.define_flags(values)


def run(words: list[str], values: flags.FlagValues) -> None:
    workdir, file, *overrides = command.positional(words, "WORKDIR", "FILE", overrides=True)
    if not values.out:
        raise ConfigError("--out is missing. Add --out predictions.csv.")
    jobs.start(values)
    from trainer.core import processes
    from trainer.runs import devices
    from trainer.runs.predicting import write_predictions
    from trainer.runs.trained import load_trained

    overrides += ["eval_ema=true"] if values.ema else []
    with devices.explained_failures():
        write_predictions(load_trained(workdir, overrides, values.step), file, Path(values.out))
    if processes.is_primary():
        print(values.out)
