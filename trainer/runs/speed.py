"""The timings in a train row."""

import contextlib
import time
from collections.abc import Iterator

import jax

from trainer.runs import costs
from trainer.runs.feed import Feed
from trainer.runs.program import Program

# The makers' dense bfloat16 FLOP/s, by the start of JAX's name for the device. The first fit wins.
_PEAKS = {
    "NVIDIA A100": 312e12,
    "NVIDIA H100 PCIe": 756e12,
    "NVIDIA H100 NVL": 835e12,
    "NVIDIA H200 NVL": 835e12,
    "NVIDIA H100": 989e12,
    "NVIDIA H200": 989e12,
    "TPU v4": 275e12,
    "TPU v5 lite": 197e12,
    "TPU v5": 459e12,
    "TPU v6 lite": 918e12,
}


class Speedometer:
    """Measures the time between train rows. Evaluation is left out; saves and logging count."""

    def __init__(self, program: Program, feed: Feed) -> None:
        self._feed = feed
        batch_size = program.experiment.batch_size
        # What each step adds to a rate.
        self._per_step: dict[str, float] = {"steps_per_sec": 1, "examples_per_sec": batch_size}
        if tokens := program.model.model.tokens_per_example(program.example):
            self._per_step["tokens_per_sec"] = batch_size * tokens
        kind = jax.devices()[0].device_kind
        known = (peak for name, peak in _PEAKS.items() if kind.startswith(name))
        if peak := program.experiment.peak_flops or next(known, None):
            self._per_step["mfu"] = costs.model_flops(program) / (peak * jax.device_count())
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
        rates = {name: amount * self._steps / seconds for name, amount in self._per_step.items()}
        rates["input_wait_share"] = (self._feed.waited - self._waited) / seconds
        self._restart()
        return {name: float(f"{rate:.5g}") for name, rate in rates.items()}

    def _restart(self) -> None:
        self._started, self._steps, self._waited = time.perf_counter(), 0, self._feed.waited
