"""Train an experiment, or resume it.

usage: trainer train CONFIG [path=value ...] [flags]

CONFIG is a bundled name (see `trainer list`), a YAML file, file.py:function,
package.module:function, or a workdir. The same command resumes the same run.

Example:
  trainer train tiny_lm data.path=book.txt num_steps=5e3 learner.optimizer=Lion
"""

from absl import flags

from trainer.cli import command, jobs


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "workdir", None, "The run's folder; by default runs/<config>-<hash>.", values
    )
    flags.DEFINE_integer("stop_at", None, "Save and exit at this step.", 0, flag_values=values)
    flags.DEFINE_list(
        "reset",
        [],
        "On resuming, restart the optimizer, the data, or optimizer,data. A rerun of the same "
        "command does not reset again; optimizer@STEP does, at that step.",
        values,
    )
    flags.DEFINE_bool(
        "debug", False, "Stop at the first value that is not finite, and name it.", values
    )
    flags.DEFINE_string(
        "profile", None, "A:B traces those steps into profile/ in the workdir.", values
    )
    jobs.define_flags(values)


def run(words: list[str], values: flags.FlagValues) -> None:
    config, *overrides = command.positional(words, "CONFIG", overrides=True)
    jobs.start(values)
    from trainer.core import processes
    from trainer.runs import loading, training

    params = processes.together(lambda: loading.load_config(config, *overrides))
    workdir = values.workdir
    if workdir is None:
        name = loading.config_name(config)
        workdir = loading.named_workdir(config) or processes.together(
            lambda: loading.default_workdir(name, params)
        )
    training.train(
        params,
        workdir,
        stop_at=values.stop_at,
        reset=values.reset,
        debug=values.debug,
        profile=values.profile,
    )
