"""Print the resolved config.

usage: trainer show CONFIG [path=value ...] [flags]

The output is nested YAML, and a config itself.

Example:
  trainer show tiny_lm model.dim=256
"""

from absl import flags

from trainer.cli import command
from trainer.core.errors import ConfigError


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_bool(
        "changed", False, "Print only what differs from the defaults, and where it was set.", values
    )
    flags.DEFINE_bool("docs", False, "Print each param's type and meaning.", values)
    flags.DEFINE_bool("batch", False, "Print the first batch as the model will see it.", values)


def run(words: list[str], values: flags.FlagValues) -> None:
    config, *overrides = command.positional(words, "CONFIG", overrides=True)
    if len(views := [f"--{name}" for name in values if values[name].value]) > 1:
        raise ConfigError(f"{' and '.join(views)} print different things. Give one at a time.")
    command.stay_on_cpu()
    import numpy as np

    from trainer.config import describing, dumping
    from trainer.runs.carry_over import example_offset
    from trainer.runs.experiment import build_experiment
    from trainer.runs.loading import load_config, named_workdir
    from trainer.runs.workdir import Workdir

    params = load_config(config, *overrides)
    folder = named_workdir(config)
    experiment = build_experiment(params, example_offset(params, Workdir(folder)) if folder else 0)
    if values.changed:
        print(describing.changed(params, experiment.params), end="")
    elif values.docs:
        print(describing.documented(experiment.params), end="")
    elif values.batch:
        data = experiment.data.Instantiate()
        print(data.describe(data.train_batch(experiment.seed, np.arange(experiment.batch_size))))
    else:
        print(dumping.to_yaml(dumping.to_plain(experiment.params)), end="")
