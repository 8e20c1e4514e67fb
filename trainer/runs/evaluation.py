"""Evaluation, which counts each example exactly once on any mesh."""

import functools
import time
from collections.abc import Callable

import numpy as np

from trainer.core import processes
from trainer.core.errors import ConfigError
from trainer.data import Split
from trainer.models.functions import Variables
from trainer.runs import metrics
from trainer.runs.dispatch import Repeated
from trainer.runs.feed import Feed
from trainer.runs.program import Program
from trainer.runs.steps import IS_REAL
from trainer.writers.jsonl import Row


class Evaluator:
    """Runs a model over the data's eval sets. Building it reads them and traces the step."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._splits = program.data.eval_splits()
        if not self._splits and program.experiment.eval_every is None:  # `trainer eval` asks.
            raise ConfigError(
                "The data has no eval split. Give it one, as with data.eval_paths.NAME=FILE."
            )
        if not self._splits:
            raise program.experiment.invalid(
                "eval_every", "needs an eval split, and the data has none. Add eval_every=null."
            )
        self._step = Repeated(program, train=False)

    def metric_names(self) -> list[str]:
        """Returns the full name of every metric that an evaluation gives."""
        names = self._step.metric_names()
        return [metrics.full_name(split, name) for split in self._splits for name in names]

    def run(
        self, variables: Variables, step: int, is_stopped: Callable[[], bool]
    ) -> list[Row] | None:
        """Returns a row for each eval set, or None if any process `is_stopped` before the end."""
        if not processes.wait_until(self._step.compiled.done, is_stopped):
            return None
        rows = []
        for name, split in self._splits.items():
            size = min(len(split), self._program.experiment.eval_examples or len(split))
            totals = self._totals(variables, split, size, is_stopped)
            if totals is None:
                return None
            means = metrics.means(totals, self._program.model.model)
            rows.append({"step": step, "split": name, **means, "examples": size})
        return rows

    def _totals(
        self, variables: Variables, split: Split, size: int, is_stopped: Callable[[], bool]
    ) -> metrics.Sums | None:
        batch_size = self._program.microbatch_size
        feed = Feed(functools.partial(_padded, split, size), self._step.block)
        totals: metrics.Sums = {}
        done, batches = 0, -(-size // batch_size)
        feed.request(0, batches)
        while done < batches:
            if processes.largest(is_stopped())[0]:
                return None
            started = time.perf_counter()
            block, count = feed.take()
            _, table = self._step.start(variables, block, count)
            done += count
            if done < batches:
                feed.request(done * batch_size, batches - done)
            for report in self._step.reports(table, count):
                metrics.add(totals, report.sums)
            feed.took(count, time.perf_counter() - started)
        return totals


def _padded(split: Split, size: int, indices: np.ndarray) -> dict[str, np.ndarray]:
    """Fills the last batch with real examples, which no model chokes on, and marks them."""
    return {**split[indices % size], IS_REAL: indices < size}
