"""Compare runs in one HTML page that works offline.

usage: trainer report WORKDIR ... --out FILE.html

A sweep's folder stands for all its points. The runs may be live.

Example:
  trainer report runs/baseline runs/wider --out compare.html
"""

from pathlib import Path

from absl import flags

from trainer.cli import command
from trainer.core.errors import ConfigError


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("out", "report.html", "The page to write; by default report.html.", values)


def run(words: list[str], values: flags.FlagValues) -> None:
    if not words:
        raise ConfigError("WORKDIR is missing. Name one run or more; see --help.")
    command.stay_on_cpu()
    from trainer.runs.report import write_report

    write_report(words, Path(values.out))
    print(values.out)
