"""Puts runs through faults, one launch after another, and checks each promise on the way."""

import collections
import contextlib
import itertools
import json
import os
import random
import shutil
import signal
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from drilling import damage
from drilling.launch import Failure, Launch

CONFIG = f"{Path(__file__).with_name('experiment.py')}:troubled"
FULL_DISK, ALL_DAMAGED = "full disk", "every checkpoint damaged"
SIGNALS = {
    "kill -9": [signal.SIGKILL],
    "SIGTERM": [signal.SIGTERM],
    "Ctrl-C": [signal.SIGINT],
    "Ctrl-C twice": [signal.SIGINT, signal.SIGINT],
}

# Damage that cannot be told from an edit or a newer release is refused, with advice to delete.
_ADVICE = {"has been edited or damaged": "config.yaml", "is damaged: delete it": "run.json"}


class Ordeal:
    """Runs of one experiment, each of which must end as an unbroken one does.

    Attributes:
        processes: The number of processes in each launch.
        faults: How often each (fault, phase or part) has landed.
        tally: The runs and the launches, and the refusals that said what to do.
        slowest_stop: The most seconds from a signal to the exit.
    """

    def __init__(
        self, scratch: Path, disk: Path, processes: int, seed: int, *, spares_events: bool
    ) -> None:
        """`disk` holds the workdirs. Events can be compared only if their file is spared."""
        self._spares_events = spares_events
        self.faults: collections.Counter[tuple[str, str]] = collections.Counter()
        self.tally: collections.Counter[str] = collections.Counter()
        self.slowest_stop = 0.0
        self._scratch, self._disk, self.processes = scratch, disk, processes
        self._workdir = scratch / "unbroken"
        self._random = random.Random(f"{seed} {scratch.name}")
        self._loose_harms = self._dealt(list(itertools.product(damage.LOOSE_PARTS, damage.KINDS)))
        pairs = list(itertools.product(damage.CHECKPOINT_PARTS, damage.KINDS))
        self._checkpoint_harms = self._dealt([*pairs, ("whole checkpoint", "missing file")])
        self._harmed_parts: set[str] = set()

    def run(self, plan: Sequence[tuple[str, str]]) -> None:
        """Lands each (fault, phase) of the plan, and harms files between the launches."""
        self._finish(self._launch())
        self._expected = _outcome(self._workdir)
        self._start_over()
        waiting = collections.deque(self._random.sample(plan, len(plan)))
        while waiting:
            fault, phase = waiting[0]
            is_new = not damage.checkpoints(self._workdir, harmed=False)
            if is_new and (phase == "resume" or fault == ALL_DAMAGED):
                fault, phase = "SIGTERM", "steps"  # These need something to resume.
            if not is_new:
                self._harm_files()
            if fault == ALL_DAMAGED:
                self._damage_every_checkpoint()
            elif not self._interrupt(fault, phase):
                continue
            self.faults[fault, phase] += 1
            print(f"{self._scratch.name}: {fault}, {phase}", flush=True)
            if (fault, phase) == waiting[0]:
                waiting.popleft()
        while not self._ended_well(self._launch()):
            pass

    def _interrupt(self, fault: str, phase: str) -> bool:
        """Returns whether the fault landed. Otherwise the run has ended, or a file was refused."""
        launch = self._launch()
        has_landed = launch.reach(phase, self._random)
        if has_landed and fault == FULL_DISK:
            launch.wait_until(lambda: damage.fill(self._disk))
            damage.free(self._disk)
            has_landed = launch.process.returncode not in (0, 2)
            is_reported = launch.process.returncode == 1 and "No space left" in launch.output
            launch.expect(is_reported or not has_landed, "A full disk was not reported.")
        elif has_landed:
            has_landed = self._signal(launch, fault, phase)
        if has_landed:
            self._check_resume(launch)
        else:
            self._ended_well(launch)
        return has_landed

    def _signal(self, launch: Launch, fault: str, phase: str) -> bool:
        target = self._random.choice([launch.process.pid, *launch.workers()])
        target = target if self.processes > 1 else launch.process.pid
        sent = time.monotonic()
        for number in SIGNALS[fault]:
            with contextlib.suppress(ProcessLookupError):
                if launch.process.poll() is None:
                    os.kill(target, number)
            time.sleep(0.01)
        launch.wait_until()
        status = launch.process.returncode
        if status in (0, 2):
            return False
        is_worker_lost = status == 1 and target != launch.process.pid
        launch.expect(status in (-number, 128 + number) or is_worker_lost, f"After {fault}.")
        if fault in ("SIGTERM", "Ctrl-C") and phase not in ("start-up", "resume"):
            self.slowest_stop = max(self.slowest_stop, time.monotonic() - sent)
            step = launch.step_in("(?:Stopped|Finished) at step")
            is_saved = step in damage.checkpoints(self._workdir, harmed=False)
            launch.expect(is_saved and status == 128 + number, f"{fault} did not save and stop.")
        return True

    def _harm_files(self) -> None:
        for part, kind in itertools.islice(self._loose_harms, 3):
            if part == "events.jsonl" and self._spares_events:
                continue
            if damage.harm(self._workdir, part, kind, self._random):
                self.faults[kind, part] += 1
                self._harmed_parts.add(part)
        whole = damage.checkpoints(self._workdir, harmed=False)
        if len(whole) > 1 and self._random.random() < 0.7:
            part, kind = next(self._checkpoint_harms)
            folder = self._workdir / "checkpoints" / str(whole[-1])
            if part == "whole checkpoint":
                shutil.rmtree(folder)
            else:
                damage.harm(folder, part, kind, self._random)
            self.faults[kind, part] += 1

    def _damage_every_checkpoint(self) -> None:
        folder, copy = self._workdir / "checkpoints", self._scratch / "backup"
        shutil.copytree(folder, copy)
        for step in damage.checkpoints(self._workdir, harmed=False):
            part = self._random.choice(list(damage.CHECKPOINT_PARTS))
            damage.harm(folder / str(step), part, self._random.choice(damage.KINDS), self._random)
        (self._workdir / ".trainer.lock").touch()
        while True:
            before = damage.contents(self._workdir)
            launch = self._launch(by_workdir=False)
            launch.wait_until()
            if not self._follows_advice(launch):
                break
        is_refused = launch.process.returncode == 1 and "Nothing was changed" in launch.output
        launch.expect(is_refused, "A run with no whole checkpoint was not refused.")
        launch.expect(damage.contents(self._workdir) == before, "A refusal changed the workdir.")
        shutil.rmtree(folder)
        shutil.move(copy, folder)

    def _launch(self, *, by_workdir: bool = True) -> Launch:
        workdir = self._workdir
        self._newest = max(damage.checkpoints(workdir, harmed=False), default=None)
        self._passed_over = damage.checkpoints(workdir, harmed=True)
        by_workdir &= self._random.random() < 0.3 and self._newest is not None
        words = [str(workdir)] if by_workdir else [CONFIG, "--workdir", str(workdir)]
        self.tally["launches"] += 1
        flags = ["--cpu_devices", "1", "--processes", str(self.processes)]
        return Launch([*words, *flags], self._scratch, workdir)

    def _check_resume(self, launch: Launch) -> None:
        """Checks that a launch that got as far as a step lost nothing, and hid no damage."""
        launch.expect(
            "Traceback" not in launch.output or "KeyboardInterrupt" in launch.output, "It crashed."
        )
        if "  train  " in launch.output:
            step = launch.step_in("Resuming from step")
            launch.expect(step == self._newest, f"It did not resume from step {self._newest}.")
            for harmed in self._passed_over:
                is_named = f"Checkpoint {harmed} is damaged" in launch.output
                launch.expect(is_named, f"The damage to checkpoint {harmed} was not named.")

    def _follows_advice(self, launch: Launch) -> bool:
        for words, file in _ADVICE.items():
            if launch.process.returncode == 2 and words in launch.output:
                launch.expect(file in self._harmed_parts, f"{file} was refused, though whole.")
                (self._workdir / file).unlink()
                self.tally["refusals"] += 1
                return True
        return False

    def _finish(self, launch: Launch) -> None:
        launch.wait_until()
        launch.expect(launch.process.returncode == 0, "The run did not finish.")
        self._check_resume(launch)

    def _ended_well(self, launch: Launch) -> bool:
        """Compares a run that has finished, and returns False for one that was rightly refused."""
        launch.wait_until()
        if self._follows_advice(launch):
            return False
        self._finish(launch)
        for name, found in _outcome(self._workdir).items():
            is_lost = name == "events" and "events.jsonl" in self._harmed_parts
            if found != self._expected[name] and not is_lost:
                raise Failure(f"The {name} in {self._workdir} differ from the unbroken run's.")
        self.tally["runs"] += 1
        shutil.rmtree(self._workdir)
        self._start_over()
        return True

    def _start_over(self) -> None:
        self._workdir, self._harmed_parts = self._disk / "run", set()

    def _dealt(self, cards: list[tuple[str, str]]) -> Iterator[tuple[str, str]]:
        """Yields each card once, in a random order, and then again."""
        while True:
            yield from self._random.sample(cards, len(cards))


def _outcome(workdir: Path) -> dict[str, Any]:
    """Reads the end of a run with Orbax and `json`, and none of the trainer's own code."""
    import numpy as np
    import orbax.checkpoint as ocp

    folder = workdir / "checkpoints" / str(damage.checkpoints(workdir, harmed=False)[-1])
    names = json.loads((folder / "manifest.json").read_text())["arrays"]
    as_numpy = dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
    arguments = ocp.args.PyTreeRestore(restore_args=as_numpy)
    arrays = ocp.PyTreeCheckpointHandler().restore(folder / "state", args=arguments)
    rows = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    log = workdir / "events.jsonl"
    events = log.read_text(errors="replace").splitlines() if log.exists() else []
    return {
        "arrays": {name: array.tobytes() for name, array in arrays.items()},
        "metrics": [
            [item for item in row.items() if not item[0].endswith(("_per_sec", "_share", "mfu"))]
            for row in rows
        ],
        "events": [
            line.partition('"time"')[0]
            for line in events
            if '"skipped_step"' in line or '"rollback"' in line
        ],
    }
