"""The training loop."""

import contextlib
import functools
import math
import time
from collections.abc import Iterator

import jax

from trainer.checkpoints import checksums
from trainer.core import processes
from trainer.core.console import say
from trainer.core.errors import DataError, RunError
from trainer.core.train_state import TrainState
from trainer.runs import metrics
from trainer.runs.callbacks import Snapshot
from trainer.runs.debugging import find_non_finite
from trainer.runs.feed import Feed
from trainer.runs.job import Job
from trainer.runs.journal import Journal
from trainer.runs.profiling import Profiler
from trainer.runs.progress import Progress
from trainer.runs.resuming import Start
from trainer.runs.saving import Saver, divides
from trainer.runs.signals import StopRequest
from trainer.runs.speed import Speedometer
from trainer.runs.steps import Report
from trainer.writers.display import Display, format_value
from trainer.writers.jsonl import Row


class Loop:
    """Drives the compiled step, and stops it at each step where the host has work to do.

    Every process runs the same loop, and takes the same turns in it.
    """

    state: TrainState

    def __init__(
        self,
        job: Job,
        journal: Journal,
        saver: Saver,
        profiler: Profiler,
        progress: Progress,
        *,
        debug: bool,
    ) -> None:
        self.progress = progress
        self._job, self._journal, self._saver, self._profiler = job, journal, saver, profiler
        self._program, self._experiment = program, experiment = job.program, job.program.experiment
        self._debug = debug
        self._recovery = experiment.recovery.Instantiate()
        self._feed = Feed(lambda at: program.data.train_batch(experiment.seed, at), job.step.block)
        self._display = Display(progress.step, experiment.num_steps or 0)
        self._stop = StopRequest()

    def load(self, start: Start) -> None:
        """Takes over the arrays that were loaded, and makes the rest of the state."""
        self.state, self.progress = self._program.make_state(start.arrays), start.progress
        start.arrays.clear()

    def run(self, last_step: int) -> int:
        """Trains until `last_step` or a signal, and saves. Returns the signal's number, or 0."""
        self._last_step, self._speed = last_step, Speedometer(self._program, self._feed)
        saver = self._saver
        checksums.prepare(jax.tree.leaves(self.state))  # The first save may be a preemption's.
        with self._stop, self._display:
            self._read_ahead(self.progress.step, self.progress.position)
            while True:
                progress = self.progress
                with self._speed.paused():
                    self._profiler.at(progress.step)
                with self._saved_on_failure():
                    self._call_callbacks()
                    self._evaluate()
                saver.store.check()
                signal, is_time = processes.largest(self._stop.number, saver.is_time())
                if signal:
                    say(f"Stopping at step {progress.step}. Ctrl-C now exits without saving it.")
                if signal or progress.step >= last_step or progress.stopped_early:
                    saver.save(self.state, progress)
                    saver.store.wait()
                    return signal
                if is_time or saver.is_due(progress):
                    saver.save(self.state, progress)
                reports = self._dispatch()
                if trouble := self._account(reports):
                    self._roll_back(trouble)
                else:
                    self._close_step(reports[-1])

    def _read_ahead(self, step: int, position: int) -> None:
        """Requests the steps from `step` up to the next one at which the host has work to do."""
        experiment, saves = self._experiment, self._experiment.checkpoint
        periods = [experiment.log_every, experiment.eval_every, saves.every, saves.keep_every]
        periods += [callback.every for callback in self._job.callbacks]
        stops = [n - step % n for n in periods if n]
        stops += [stop - step for stop in (self._last_step, *self._profiler.stops) if stop > step]
        if step < self._last_step:
            self._feed.request(position, 1 if self._debug else min(stops))

    def _dispatch(self) -> list[Report]:
        """Runs the steps whose data was requested."""
        started, progress, step = time.perf_counter(), self.progress, self._job.step
        with self._saved_on_failure():
            block, count = self._feed.take()
        before = jax.tree.map(jax.numpy.copy, self.state) if self._debug else None
        self.state, table = step.start(self.state, block, count)
        examples = count * self._experiment.batch_size
        self._read_ahead(progress.step + count, progress.position + examples)
        reports = step.reports(table, count)
        self._feed.took(count, time.perf_counter() - started)
        self._speed.add(count)
        is_suspect = before and (reports[0].skipped or not math.isfinite(self._loss(reports[0])))
        if is_suspect and before and (cause := find_non_finite(self._program, before, block)):
            positions = f"data positions {progress.position} to {progress.position + examples - 1}"
            raise RunError(f"At step {progress.step + 1} ({positions}), {cause}.")
        return reports

    def _account(self, reports: list[Report]) -> str | None:
        """Takes the steps in one by one, so that their grouping decides nothing.

        Returns how training diverged, if it did.
        """
        progress, trouble, skips = self.progress, None, []
        for report in reports:
            previous, first = progress.step, progress.position
            progress.step += 1
            progress.position += self._experiment.batch_size
            if report.skipped:
                progress.skipped_steps += 1
                skips.append({"step": progress.step, "positions": [first, progress.position]})
            # A skipped step names the metrics, so that a row of only such steps has nulls.
            sums = dict.fromkeys(report.sums, (0, 0)) if report.skipped else report.sums
            metrics.add(progress.sums, sums)
            if trouble := self._recovery.observe(progress, self._loss(report), report.skipped):
                break
            if not report.skipped and self._saver.can_return_to(previous):
                progress.anchor = previous  # A checkpoint is good once the step after it was.
        self._journal.add_events([{"event": "skipped_step", **skip} for skip in skips])
        if skips:
            say(_describe_skips(skips))
        self._display.advance(progress.step, f"loss {format_value(self._loss(reports[-1]))}")
        return trouble

    def _close_step(self, report: Report) -> None:
        """Notes what is due at the step that has been reached, and logs its train row."""
        progress, experiment = self.progress, self._experiment

        def is_due(period: int | None) -> bool:
            return progress.step == experiment.num_steps or divides(period, progress.step)

        progress.eval_pending = experiment.eval_every is not None and is_due(experiment.eval_every)
        callbacks = enumerate(self._job.callbacks)
        progress.callbacks_pending = [i for i, callback in callbacks if is_due(callback.every)]
        if is_due(experiment.log_every):
            means = metrics.means(progress.sums, self._program.model.model)
            row = {"step": progress.step, "split": "train", **means, **report.summaries}
            progress.sums = {}
            with self._saved_on_failure():
                self._log([{**row, "skipped_steps": progress.skipped_steps, **self._speed.read()}])

    def _call_callbacks(self) -> None:
        step, pending = self.progress.step, self.progress.callbacks_pending
        while pending:
            callback = self._job.callbacks[pending[0]]
            name, run = (
                type(callback).__name__,
                Snapshot(step, self.state, self._journal.workdir.path),
            )
            with self._speed.paused():
                values = processes.together(functools.partial(callback, run)) or {}
            if reserved := {"step", "split", "examples"} & set(values):
                raise RunError(f"{name} returned {min(reserved)!r}, which the log uses. Rename it.")
            texts = {key: value for key, value in values.items() if isinstance(value, str)}
            numbers = {key: float(value) for key, value in values.items() if key not in texts}
            pending.pop(0)
            self._log([{**numbers, "step": step, "split": name}] if numbers else [])
            self._journal.add_events(
                [{"event": name, "step": step, "text": texts}] if texts else []
            )
            for key, text in texts.items():
                say(f"step {step}  {name}  {key!r}: {text!r}")

    def _evaluate(self) -> None:
        progress, evaluator = self.progress, self._job.evaluator
        if not progress.eval_pending or evaluator is None:
            progress.eval_pending = False
            return
        self._display.advance(progress.step, "evaluating")
        variables = self._program.eval_variables(self.state)
        with self._speed.paused():
            rows = evaluator.run(variables, progress.step, lambda: bool(self._stop))
        if rows is None:
            return  # A signal came. The next launch evaluates.
        progress.eval_pending = False
        progress.stopped_early = self._job.stops_early([*progress.ranked_rows, *rows])
        self._log(rows)
        if progress.stopped_early:
            self._journal.add_events([{"event": "early_stop", "step": progress.step}])
            say(f"early_stopping ends the run: {self._job.describe_best(progress.ranked_rows)}.")

    def _roll_back(self, trouble: str) -> None:
        """Returns to the last good checkpoint, and goes on with the data after the trouble."""
        failed = self.progress
        self._saver.store.wait()
        if (obstacle := self._recovery.obstacle(failed)) or failed.anchor is None:
            raise RunError(f"Training diverged at step {failed.step}: {trouble}. {obstacle}")
        del self.state  # The devices may have no room for two.
        self.load(self._saver.return_to(failed.anchor))
        progress = self.progress
        first, end = progress.skip_to(failed)
        say(
            f"Step {failed.step}: {trouble}. Back to step {progress.step}, "
            f"without data positions {first} to {end - 1}."
        )
        details = {"to_step": progress.step, "reason": trouble, "positions": [first, end]}
        self._journal.add_events([{"event": "rollback", "step": failed.step, **details}])
        self._journal.rewind(progress)
        self._read_ahead(progress.step, progress.position)

    def _log(self, rows: list[Row]) -> None:
        self._journal.add_rows(self.progress, rows)
        for row in rows:
            self._display.show(row)

    def _loss(self, report: Report) -> float:
        total, weight = report.sums[self._program.learner.loss_name]
        return total / weight if weight else 0.0

    @contextlib.contextmanager
    def _saved_on_failure(self) -> Iterator[None]:
        """Guards host work that fails in all processes or none, between two steps."""
        try:
            yield
        except jax.errors.JaxRuntimeError:
            raise  # The devices, or the other processes, may be past saving anything.
        except Exception as error:
            self._saver.save(self.state, self.progress)
            self._saver.store.wait()
            if isinstance(error, DataError):
                raise RunError(f"{error}\nStep {self.progress.step} is saved.") from None
            raise


def _describe_skips(skips: list[Row]) -> str:
    step, (first, end) = skips[0]["step"], skips[0]["positions"]
    more = f" and {len(skips) - 1} more" if len(skips) > 1 else ""
    return f"Bad gradients: skipped step {step} (data positions {first} to {end - 1}){more}."
