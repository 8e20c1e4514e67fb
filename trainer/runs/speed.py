"""The timings in a train row."""

import contextlib
import time
from collections.abc import Iterator

from trainer.runs.dispatch import Feed
from trainer.runs.program import Program


class Speedometer:
    """Measures the time between train rows. Evaluation is left out; saves and logging count."""

    def __init__(self, program: Program, feed: Feed) -> None:
        self._feed = feed
        self._units = {"steps": 1, "examples": program.experiment.batch_size}
        if tokens := program.model.model.tokens_per_example(program.example):
            self._units["tokens"] = program.experiment.batch_size * tokens
        self._restart()

    def add(self, steps: int) -> None:
        self._steps += steps

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._started += time.perf_counter() - started

    def read(self) -> dict[str, float]:
        """Returns the rates since the last reading."""
        seconds = time.perf_counter() - self._started
        rates = {f"{unit}_per_sec": n * self._steps / seconds for unit, n in self._units.items()}
        rates["input_wait_share"] = (self._feed.waited - self._waited) / seconds
        self._restart()
        return {name: round(rate, 4) for name, rate in rates.items()}

    def _restart(self) -> None:
        self._started, self._steps, self._waited = time.perf_counter(), 0, self._feed.waited
