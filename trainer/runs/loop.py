"""The training loop."""

import math
import time
from typing import NoReturn

import jax

from trainer.core import processes
from trainer.core.console import say
from trainer.core.errors import DataError, RunError
from trainer.core.train_state import TrainState
from trainer.runs import metrics, resuming
from trainer.runs.callbacks import BaseCallback, Snapshot
from trainer.runs.debugging import find_non_finite
from trainer.runs.dispatch import Block, Feed
from trainer.runs.job import Job
from trainer.runs.journal import Journal
from trainer.runs.profiling import Profiler
from trainer.runs.progress import Progress
from trainer.runs.signals import StopRequest
from trainer.runs.speed import Speedometer
from trainer.runs.steps import Report
from trainer.writers.display import Display, format_value
from trainer.writers.jsonl import Row


class Loop:
    """Drives the compiled step, and stops it at each step where the host has work to do.

    Every process runs the same loop, and takes the same turns in it.
    """

    def __init__(
        self,
        job: Job,
        journal: Journal,
        profiler: Profiler,
        state: TrainState,
        progress: Progress,
        *,
        last_step: int,
        debug: bool,
    ) -> None:
        self.state, self.progress = state, progress
        program, step = job.program, job.step
        self._job, self._program, self._step, self._profiler = job, program, step, profiler
        self._journal, self._last_step, self._debug = journal, last_step, debug
        self._experiment = experiment = program.experiment
        self._recovery = experiment.recovery.Instantiate()
        self._feed = Feed(lambda at: program.data.train_batch(experiment.seed, at), step.block)
        self._display = Display(progress.step, experiment.num_steps or 0)
        self._speed = Speedometer(program, self._feed)
        self._stop = StopRequest()
        self._last_save = time.monotonic()

    def run(self) -> int:
        """Trains until the last step or a signal, and saves. Returns the signal's number, or 0."""
        store = self._journal.workdir.store
        with self._stop, self._display:
            self._read_ahead(self.progress.step, self.progress.position)
            while True:
                self._profiler.at(self.progress.step)
                if self.progress.eval_pending:
                    self._evaluate()
                store.check()
                signal, is_time_to_save = processes.largest(
                    self._stop.number, self._is_time_to_save()
                )
                is_over = (
                    signal or self.progress.step >= self._last_step or self.progress.stopped_early
                )
                if is_over or is_time_to_save or self._is_step_to_save():
                    self._save()
                if is_over:
                    store.wait()
                    return signal
                if trouble := self._train():
                    self._roll_back(trouble)

    def _train(self) -> str | None:
        """Runs one dispatch. Returns how training diverged, if it did."""
        started, progress, batch_size = (
            time.perf_counter(),
            self.progress,
            self._experiment.batch_size,
        )
        try:
            block, count = self._feed.take()
        except Exception as error:
            self._fail_after_saving(error)
        self.state, table = self._step.start(self.state, block, count)
        self._read_ahead(progress.step + count, progress.position + count * batch_size)
        reports = self._step.reports(table, count)
        self._feed.took(count, time.perf_counter() - started)
        self._speed.add(count)
        if trouble := self._account(reports, block):
            return trouble
        at_end = progress.step == self._experiment.num_steps
        if at_end or _divides(self._experiment.log_every, progress.step):
            means = metrics.means(progress.sums, self._program.model.model)
            row = {"step": progress.step, "split": "train", **means, **reports[-1].summaries}
            progress.sums = {}
            self._log([{**row, "skipped_steps": progress.skipped_steps, **self._speed.read()}])
        every = self._experiment.eval_every
        progress.eval_pending = every is not None and (at_end or _divides(every, progress.step))
        for callback in self._job.callbacks:
            if at_end or _divides(callback.every, progress.step):
                self._call(callback)
        return None

    def _account(self, reports: list[Report], block: Block) -> str | None:
        """Takes the steps into `progress` one by one, so that their grouping decides nothing."""
        progress, batch_size = self.progress, self._experiment.batch_size
        events, trouble, loss = [], None, math.nan
        for report in reports:
            previous = progress.step
            progress.step += 1
            progress.position += batch_size
            total, weight = report.sums[self._program.learner.loss_name]
            loss = total / weight if weight else 0.0
            if report.skipped:
                progress.skipped_steps += 1
                positions = [progress.position - batch_size, progress.position]
                events.append(
                    {"event": "skipped_step", "step": progress.step, "positions": positions}
                )
            # A skipped step names the metrics, so that a row of only such steps has nulls.
            metrics.add(
                progress.sums, dict.fromkeys(report.sums, (0, 0)) if report.skipped else report.sums
            )
            if trouble := self._recovery.observe(progress, loss, bool(report.skipped)):
                break
            if (
                not report.skipped
                and previous == self._journal.saved_step
                and self._is_anchor(previous)
            ):
                progress.anchor = previous  # A checkpoint is good once the step after it was.
        self._journal.add_events(events)
        if events:
            first, (start, end) = events[0]["step"], events[0]["positions"]
            more = f" and {len(events) - 1} more" if len(events) > 1 else ""
            say(f"Bad gradients: skipped step {first} (data positions {start} to {end - 1}){more}.")
        is_suspect = self._debug and (events or not math.isfinite(loss))
        if is_suspect and (cause := find_non_finite(self._program, self.state, block, previous)):
            raise RunError(f"At step {progress.step}, {cause}.")
        self._display.advance(progress.step, f"loss {format_value(loss)}")
        return trouble

    def _read_ahead(self, step: int, position: int) -> None:
        """Requests the steps from `step` up to the next one at which the host has work to do."""
        experiment, saves = self._experiment, self._experiment.checkpoint
        periods = [experiment.log_every, experiment.eval_every, saves.every, saves.keep_every]
        periods += [callback.every for callback in self._job.callbacks]
        stops = [n - step % n for n in periods if n]
        stops += [stop - step for stop in (self._last_step, *self._profiler.stops) if stop > step]
        if step < self._last_step:
            self._feed.request(position, 1 if self._debug else min(stops))

    def _evaluate(self) -> None:
        progress = self.progress
        rows: list[Row] | None = []
        if (evaluator := self._job.evaluator) is not None:
            self._display.advance(progress.step, "evaluating")
            variables = self.state.mdl_vars
            if self._experiment.eval_ema:
                variables = self._program.learner.averaged_variables(self.state)
            try:
                with self._speed.paused():
                    rows = evaluator.run(variables, progress.step, lambda: bool(self._stop))
            except Exception as error:
                self._fail_after_saving(error)
        if rows is not None:
            progress.eval_pending = False
            self._log(rows)
            if rows and self._job.stops_early(progress.rows):
                progress.stopped_early = True
                self._journal.add_events([{"event": "early_stop", "step": progress.step}])
                say("The evaluations have stopped improving, so early_stopping ends the run.")

    def _call(self, callback: BaseCallback) -> None:
        step, name = self.progress.step, type(callback).__name__
        snapshot = Snapshot(step, self.state, self._journal.workdir.path)
        try:
            with self._speed.paused():
                values = processes.together(lambda: callback(snapshot)) or {}
        except Exception as error:
            self._fail_after_saving(error)
        texts = {key: value for key, value in values.items() if isinstance(value, str)}
        numbers = {key: float(value) for key, value in values.items() if key not in texts}
        self._log([{**numbers, "step": step, "split": name}] if numbers else [])
        self._journal.add_events([{"event": name, "step": step, "text": texts}] if texts else [])
        for key, text in texts.items():
            say(f"step {step}  {name}  {key!r}: {text!r}")

    def _log(self, rows: list[Row]) -> None:
        self._journal.add_rows(self.progress, rows)
        for row in rows:
            self._display.show(row)

    def _is_time_to_save(self) -> bool:
        return time.monotonic() - self._last_save >= (
            self._experiment.checkpoint.every_seconds or math.inf
        )

    def _is_step_to_save(self) -> bool:
        step, saves = self.progress.step, self._experiment.checkpoint
        is_regular = step > 0 and (_divides(saves.every, step) or _divides(saves.keep_every, step))
        return is_regular or self._is_anchor(step) or self._journal.is_best(self.progress)

    def _is_anchor(self, step: int) -> bool:
        return self._recovery.rollback and _divides(self._experiment.checkpoint.every, step)

    def _save(self) -> None:
        if self.progress.anchor is None and self.progress.step == 0 and self._recovery.rollback:
            self.progress.anchor = 0
        self._journal.save(self.state, self.progress)
        self._last_save = time.monotonic()

    def _fail_after_saving(self, error: Exception) -> NoReturn:
        if isinstance(error, jax.errors.JaxRuntimeError):
            raise error  # The devices, or the other processes, may be past saving anything.
        self._save()
        self._journal.workdir.store.wait()
        if isinstance(error, DataError):
            raise RunError(f"{error}\nStep {self.progress.step} is saved.") from None
        raise error

    def _roll_back(self, trouble: str) -> None:
        """Returns to the last good checkpoint, and goes on with the data after the trouble."""
        failed, store = self.progress, self._journal.workdir.store
        store.wait()
        if (
            not self._recovery.rollback
            or failed.anchor is None
            or failed.rollbacks >= self._recovery.max_rollbacks
        ):
            raise RunError(f"Training diverged at step {failed.step}: {trouble}. {self._advice()}")
        del self.state  # The devices may have no room for two.
        start, _ = store.load(lambda saved: resuming.restore(self._program, saved), failed.anchor)
        progress = start.progress
        skipped = [progress.position, failed.position]
        progress.skipped_ranges = [r for r in failed.skipped_ranges if r[0] < skipped[0]] + [
            skipped
        ]
        progress.position, progress.rollbacks = failed.position, failed.rollbacks + 1
        progress.anchor, progress.streak = failed.anchor, 0
        say(
            f"Step {failed.step}: {trouble}. Back to step {progress.step}, "
            f"without data positions {skipped[0]} to {skipped[1] - 1}."
        )
        details = {"to_step": progress.step, "reason": trouble, "positions": skipped}
        self._journal.add_events([{"event": "rollback", "step": failed.step, **details}])
        self._journal.rewind(start)
        self.state, self.progress = self._program.make_state(start.arrays), progress
        self._read_ahead(progress.step, progress.position)

    def _advice(self) -> str:
        if not self._recovery.rollback:
            return "Lower the rate, find the cause with --debug, or add recovery.rollback=true."
        if self.progress.anchor is None:
            return "No multiple of checkpoint.every has been saved to return to."
        limit = self._recovery.max_rollbacks
        return f"All of recovery.max_rollbacks={limit} are used. Lower the learning rate."


def _divides(period: int | None, step: int) -> bool:
    return period is not None and step % period == 0
