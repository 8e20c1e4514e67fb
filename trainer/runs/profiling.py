"""`--profile A:B`: a trace of some steps."""

import re
from pathlib import Path

import jax

from trainer.core.console import say
from trainer.core.errors import ConfigError


def parse_span(text: str | None, num_steps: int) -> tuple[int, int] | None:
    """Reads `A:B`, which means from when A steps are finished until B are."""
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]+):([0-9]+)", text)
    if not match or not int(match[1]) < int(match[2]) <= num_steps:
        raise ConfigError(
            f"--profile must be A:B, with A < B <= {num_steps}, as in 10:20, but got {text!r}."
        )
    return int(match[1]), int(match[2])


class Profiler:
    """Traces a span of steps into a folder, for XProf or Perfetto."""

    def __init__(self, span: tuple[int, int] | None, folder: Path, step: int) -> None:
        if span and span[1] <= step:
            say(f"The run is past step {span[1]}, so --profile has nothing to trace.")
        self.stops = span or ()
        self._folder, self._is_on = folder, False

    def at(self, step: int) -> None:
        """Starts or ends the trace, as the step that is about to run requires."""
        if not self.stops or not self.stops[0] <= step < self.stops[1]:
            self.close()
        elif not self._is_on:
            jax.profiler.start_trace(self._folder, create_perfetto_trace=True)
            self._is_on = True

    def close(self) -> None:
        if self._is_on:
            self._is_on = False
            jax.profiler.stop_trace()
            newest = max(self._folder.glob("plugins/profile/*"), default=self._folder)
            say(f"Wrote a profile to {newest}.")
