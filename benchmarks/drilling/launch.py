"""One real `trainer train`, watched from outside so that a fault can be timed."""

import contextlib
import os
import random
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).parents[2]

_TIMEOUT_SECONDS = 900


class Failure(Exception):
    """The trainer broke a promise."""


class Launch:
    """A running command. `scratch` is its current folder, and holds its output."""

    def __init__(self, words: list[str], scratch: Path, workdir: Path) -> None:
        self._workdir, self._log = workdir, scratch / "output.txt"
        self._evaluating = scratch / "evaluating"
        self._deadline = time.monotonic() + _TIMEOUT_SECONDS
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "trainer", "train", *words],
                cwd=scratch,
                env={**os.environ, "PYTHONPATH": str(ROOT)},
                stdout=log,
                stderr=log,
            )

    @property
    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def step_in(self, words: str) -> int | None:
        """Returns the step that the output names after these words, if it has them."""
        found = re.search(rf"{words} (\d+)", self.output)
        return int(found[1]) if found else None

    def workers(self) -> list[int]:
        """Returns the ids of a launcher's workers, where the system lists them."""
        files = Path(f"/proc/{self.process.pid}/task").glob("*/children")
        with contextlib.suppress(OSError):
            return [int(word) for file in files for word in file.read_text().split()]
        return []

    def reach(self, phase: str, generator: random.Random) -> bool:
        """Waits for some moment of a phase. Returns False if the command ends first."""
        rows, pause = generator.randint(1, 3), generator.random()

        def has_rows(count: int) -> bool:
            return self.output.count("  train  ") >= count

        def is_saving() -> bool:
            return has_rows(rows - 1) and any(self._workdir.glob("checkpoints/.tmp-[0-9]*"))

        def has_summary() -> bool:
            return "\nmesh " in self.output

        if phase == "eval":  # Start-up reads the eval set too, to recognise it.
            self.wait_until(has_summary)
            self._evaluating.unlink(missing_ok=True)
        has_come, longest_pause = {
            "start-up": (lambda: True, 1.5),
            # The summary is printed between loading the arrays and rewriting the logs.
            "resume": (has_summary, 0.05),
            "steps": (lambda: has_rows(rows), 0.06),
            "save": (is_saving, 0.03),
            "eval": (self._evaluating.exists, 0.08),
            "rollback": (lambda: "Back to step" in self.output, 0.01),
        }[phase]
        if self.wait_until(has_come):
            time.sleep(pause * longest_pause)
        return self.process.poll() is None

    def wait_until(self, condition: Callable[[], object] = bool) -> bool:
        """Returns True once the condition holds, or False when the command has ended."""
        while self.process.poll() is None:
            with contextlib.suppress(FileNotFoundError):  # The run deletes as the drill looks.
                if condition():
                    return True
            self.expect(time.monotonic() < self._deadline, "The command hangs.")
            time.sleep(0.015)
        return False

    def expect(self, holds: object, otherwise: str) -> None:
        if not holds:
            self.process.kill()
            raise Failure(f"{otherwise} Exit status {self.process.wait()}, after:\n{self.output}")
