"""List the bundled configs.

usage: trainer list

Example:
  trainer list
"""

from absl import flags

from trainer.cli import command
from trainer.runs.bundled import bundled_configs, summary_of


def define_flags(values: flags.FlagValues) -> None:
    """It has none."""


def run(words: list[str], values: flags.FlagValues) -> None:
    command.positional(words)
    configs = bundled_configs()
    width = max(map(len, configs)) + 2
    for name, file in configs.items():
        print(f"{name:<{width}}{summary_of(file)}")
