"""`train`: checks everything, takes the workdir, finds the first state, and runs the loop."""

import concurrent.futures
import contextlib
import dataclasses
import os
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config import Params, dumping, imports
from trainer.config.params import class_of
from trainer.core import processes
from trainer.core.console import say
from trainer.core.errors import ConfigError, some
from trainer.core.train_state import TrainState
from trainer.runs import changes, devices, resuming
from trainer.runs.carry_over import example_offset
from trainer.runs.experiment import Experiment
from trainer.runs.first_state import check_first_values, first_start
from trainer.runs.job import Job
from trainer.runs.journal import Journal
from trainer.runs.loading import default_workdir
from trainer.runs.lock import locked
from trainer.runs.loop import Loop
from trainer.runs.profiling import Profiler, parse_span
from trainer.runs.resuming import Start
from trainer.runs.saving import Saver
from trainer.runs.signals import raise_stopped
from trainer.runs.workdir import Workdir
from trainer.writers.jsonl import Row

_PATIENCE_SECONDS = 15


@dataclasses.dataclass(frozen=True)
class Result:
    """Where a run stands when `train` returns.

    Attributes:
        workdir: Its folder.
        step: The number of finished steps.
        state: The train state, on the devices. Its variables are a flat dict, by path.
        rows: The rows of `metrics.jsonl`.
    """

    workdir: Path
    step: int
    state: TrainState = dataclasses.field(repr=False)
    rows: list[Row] = dataclasses.field(repr=False)


def train(
    params: Params[Experiment],
    workdir: str | os.PathLike[str] | None = None,
    *,
    stop_at: int | None = None,
    reset: Sequence[str] = (),
    debug: bool = False,
    profile: str | None = None,
) -> Result:
    """Trains an experiment, or resumes it if the workdir has a checkpoint.

    Args:
        params: An `Experiment`'s Params.
        workdir: The run's folder; by default `runs/experiment-<hash of the config>`.
        stop_at: Saves and returns at this step, and changes nothing else about the run.
        reset: Which of `optimizer` and `data` to restart on this resume. The same call after a
            kill does not reset again; `optimizer@STEP` does, at that step.
        debug: Whether to stop at the first step that is not finite, and name the cause.
        profile: `A:B` traces the steps from A to B into `profile/` in the workdir.

    Raises:
        ConfigError: For a mistake in the config or the data, before the workdir changes.
        RunError: If the run cannot go on.
        KeyboardInterrupt: After saving, on Ctrl-C.
        SystemExit: After saving, on SIGTERM.
    """
    _check_arguments(params, stop_at, reset, profile)
    resets = resuming.parse_resets(reset)
    devices.use_compile_cache()
    with devices.explained_failures(), contextlib.ExitStack() as held:
        folder = Workdir(default_workdir("experiment", params) if workdir is None else workdir)
        flags = {"--stop_at": stop_at, "--reset": resets, "--debug": debug, "--profile": profile}
        _check_same_job({"--workdir": str(folder.path), **flags, **dumping.to_plain(params)})
        processes.on_primary(folder.check_usable)

        def lock() -> None:
            processes.on_primary(lambda: held.enter_context(locked(folder)))

        # An old workdir is locked at once, so that a second job gets nowhere near the devices.
        # A new one is created only when nothing is left to refuse.
        if is_old := processes.on_primary(folder.holds_run):
            lock()
        offset = processes.on_primary(lambda: example_offset(params, folder))
        job = processes.together(lambda: Job(params, is_new_run=not is_old, example_offset=offset))
        _check_same_job({"the data's content": job.identity["data_fingerprint"]})
        span = parse_span(profile, job.program.experiment.num_steps or 0)
        start = _find_start(job, folder, resets)
        if not is_old:
            lock()
            if processes.on_primary(folder.has_checkpoint):  # Another job has come and gone.
                start = _find_start(job, folder, resets)
        held.callback(folder.store.settle)
        journal = held.enter_context(contextlib.closing(Journal(job, folder)))
        profiler = Profiler(span, folder.path / "profile", start.progress.step)
        held.callback(profiler.close)
        loop = Loop(
            job, journal, Saver(job, journal, start, resets), profiler, start.progress, debug=debug
        )
        return _run(job, journal, loop, start, stop_at)


def _find_start(job: Job, workdir: Workdir, resets: Sequence[str]) -> Start:
    if processes.on_primary(workdir.has_checkpoint):
        start = resuming.resume(job.program, workdir, job.identity, resets)
        # More patience, or none, lets a run that stopped early go on.
        start.progress.stopped_early &= job.stops_early(start.progress.ranked_rows)
        return start
    if resets:
        raise ConfigError(
            f"--reset has nothing to reset: {workdir.path} has no checkpoint. Name the run to "
            "resume with --workdir, or leave --reset out."
        )
    return first_start(job.program, job.identity)


def _run(job: Job, journal: Journal, loop: Loop, start: Start, stop_at: int | None) -> Result:
    progress, workdir = start.progress, journal.workdir
    num_steps = job.program.experiment.num_steps or 0
    last_step = num_steps if stop_at is None else min(stop_at, num_steps)
    has_steps = progress.step < last_step and not progress.stopped_early
    has_work = has_steps or progress.is_pending or start.saved is None
    if has_work:
        for line in [f"workdir  {workdir.path}", *job.summary, *_describe_start(start)]:
            say(line)
    elif unused := [*map(str, start.changes), *(f"--reset {name}" for name in start.resets)]:
        say(f"No step is left to run, so this has no effect: {some(unused, 8)}.")
    if progress.stopped_early and progress.step < num_steps:
        say(
            f"early_stopping has ended the run: {job.describe_best(progress.ranked_rows)}. "
            "To go on, raise early_stopping.patience, or add early_stopping=null."
        )
    journal.open(start, is_launch=has_work)
    compiling = job.step.compiled if has_steps else None
    loop.load(start)
    if start.saved is None:
        check_first_values(loop.state.mdl_vars)
    if compiling:
        if concurrent.futures.wait([compiling], timeout=_PATIENCE_SECONDS).not_done:
            say("Compiling the step. Later launches will find it in the cache.")
        compiling.result()
    signal = loop.run(last_step) if has_work else 0
    progress, place = loop.progress, shlex.quote(str(workdir.path))
    if progress.stopped_early or (progress.step == num_steps and not progress.is_pending):
        say(f"{'Finished' if has_work else 'Already finished'} at step {progress.step}: {place}")
    else:
        # The workdir alone would lack the flags that chose the devices.
        how = "again" if signal else "without --stop_at"
        say(f"Stopped at step {progress.step} of {num_steps}: {place}")
        say(f"To go on, run the same command {how}.")
    if 0 < progress.step == progress.skipped_steps:
        say("Every step was skipped, so nothing was learned.")
        say("To find the cause, start again in a new --workdir, with --debug.")
    if signal:
        raise_stopped(signal)
    return Result(workdir.path, progress.step, loop.state, progress.rows)


def _describe_start(start: Start) -> list[str]:
    if start.saved is None:
        return start.notes
    lines = [f"Resuming from step {start.progress.step}."]
    lines += [f"  changed {change}" for change in start.changes]
    return lines + [f"  reset the {name}" for name in start.resets] + start.notes


def _check_arguments(params: Any, stop_at: Any, reset: Any, profile: Any) -> None:
    if file := imports.importing.get():
        raise ConfigError(
            f"{file} calls trainer.train when it is imported, as it is now for a name in it. "
            'Put that call under `if __name__ == "__main__":`.'
        )
    if not isinstance(params, Params) or not issubclass(class_of(params), Experiment):
        raise ConfigError("train needs an Experiment's Params, as from trainer.load_config(...).")
    if stop_at is not None and not (isinstance(stop_at, int | np.integer) and stop_at >= 0):
        raise ConfigError(f"stop_at must be a step, such as 100, but got {stop_at!r}.")
    if not (isinstance(reset, Collection) and all(isinstance(word, str) for word in reset)):
        raise ConfigError(f"reset must be names, such as ['optimizer'], but got {reset!r}.")
    if not isinstance(profile, str | None):
        raise ConfigError(f"profile must be text, such as '10:20', but got {profile!r}.")


def _check_same_job(settings: dict[str, Any]) -> None:
    first, *others = processes.gather(settings)
    for index, other in enumerate(others, 1):
        if found := list(changes.differences(first, other)):
            lines = [
                f"  {c.path}: {dumping.to_text(c.old)} and {dumping.to_text(c.new)}" for c in found
            ]
            raise ConfigError(
                "\n".join([f"Processes 0 and {index} were given different configs:", *lines])
            )
