"""Train every point of a grid, and rank them.

usage: trainer sweep CONFIG [path=value ...] --over path=a,b,c [--over ...] [flags]

Every point is checked before the first starts. A failed point does not stop the others, and the
same command resumes what is unfinished. A value that is itself a list takes brackets.

Example:
  trainer sweep tiny_lm --over learner.optimizer.learning_rate=3e-4,1e-3,3e-3 --over seed=0,1
"""

import multiprocessing
import os
import shlex
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from absl import flags

from trainer.cli import command
from trainer.cli.children import Children
from trainer.core.console import say
from trainer.core.errors import ConfigError
from trainer.runs import sweeping

_PASSED_ON = {
    "cpu_devices": "Run each point on this many virtual CPU devices in each process.",
    "processes": "Run each point in this many processes on this machine.",
}


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_multi_string(
        "over", [], "path=a,b,c: a param and its values. Repeat it for a grid.", values
    )
    flags.DEFINE_string(
        "workdir",
        None,
        "The folder of the points' workdirs; by default runs/<config>-sweep.",
        values,
    )
    flags.DEFINE_integer(
        "index", None, "Run only this point, as in an array job.", 0, flag_values=values
    )
    flags.DEFINE_string(
        "metric", None, "The eval metric to rank by, or train/NAME; by default the loss.", values
    )
    flags.DEFINE_enum(
        "mode", None, ["min", "max"], "Which is best. Usual metrics need none.", values
    )
    for name, text in _PASSED_ON.items():
        flags.DEFINE_integer(name, None, text, 1, flag_values=values)


def run(words: list[str], values: flags.FlagValues) -> int:
    config, *overrides = command.positional(words, "CONFIG", overrides=True)
    if not values.over:
        raise ConfigError("A sweep needs something to vary, as in --over seed=0,1,2.")
    combinations = sweeping.grid(values.over)
    if (values.index or 0) >= len(combinations):
        raise ConfigError(f"--index must be below {len(combinations)}, the number of points.")
    say(f"Checking {len(combinations)} points.")
    # In a process of its own, which gives the accelerators back before the first point starts.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        arguments = (config, overrides, combinations, values.metric, values.mode)
        folder, found = pool.submit(
            _check, values.cpu_devices, values.processes or 1, values.workdir, *arguments
        ).result()
    points = {index: point for index, point in enumerate(found) if values.index in (None, index)}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / sweeping.MARKER).touch()
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder}: {error.strerror}.") from None
    passed_on = [f"--{name}={values[name].value}" for name in _PASSED_ON if values[name].value]
    children, failures = Children(), {}
    for index, point in points.items():
        say(f"\nPoint {index} (of {len(found)}, from 0): {shlex.join(point.overrides)}")
        if point.continued_from is not None:
            say(f"It was trained past step {point.continued_from}, and is ranked as it was there.")
            continue
        place = f"--workdir={folder / point.folder}"
        if status := children.start(
            ["train", config, *overrides, *point.overrides, place, *passed_on]
        ).wait():
            failures[index] = status
        if children.signal_number:
            say("The sweep was stopped. The same command resumes it.")
            return 128 + children.signal_number
    print(sweeping.ranking(points, failures, folder))
    return int(bool(failures))


def _check(
    cpu_devices: int | None, processes: int, workdir: str | None, config: str, *rest: Any
) -> tuple[Path, list[sweeping.Point]]:
    command.quiet_libraries()
    if cpu_devices:
        command.stay_on_cpu()
    if cpu_devices or processes > 1:
        os.environ["JAX_NUM_CPU_DEVICES"] = str((cpu_devices or 1) * processes)
    from trainer.runs.loading import config_name
    from trainer.runs.workdir import Workdir

    folder = (
        Path("runs", f"{config_name(config)}-sweep") if workdir is None else Workdir(workdir).path
    )
    sweeping.check_folder(folder)
    return folder, sweeping.checked_points(folder, config, *rest)
