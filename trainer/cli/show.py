"""Print the resolved config.

usage: trainer show CONFIG [path=value ...] [flags]

The output is nested YAML, and a config itself.

Example:
  trainer show tiny_lm model.dim=256
"""

from absl import flags

from trainer.cli import command


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_bool("batch", False, "Print the first batch as the model will see it.", values)


def run(words: list[str], values: flags.FlagValues) -> None:
    config, *overrides = command.positional(words, "CONFIG", overrides=True)
    command.stay_on_cpu()
    import numpy as np

    from trainer.config import dumping
    from trainer.runs.experiment import build_experiment
    from trainer.runs.loading import load_config

    experiment = build_experiment(load_config(config, *overrides))
    if values.batch:
        data = experiment.data.Instantiate()
        print(data.describe(data.train_batch(experiment.seed, np.arange(experiment.batch_size))))
    else:
        print(dumping.to_yaml(dumping.to_plain(experiment.params)), end="")
