"""The folder of checkpoints. A step appears in it, and leaves it, by one rename."""

import contextlib
import dataclasses
import functools
import itertools
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

import jax

from trainer.checkpoints import checksums
from trainer.checkpoints.manifest import Manifest, describe_files
from trainer.checkpoints.sources import ARRAYS_FOLDER, Checkpoint
from trainer.core import processes
from trainer.core.background import in_background
from trainer.core.console import say
from trainer.core.errors import ConfigError, Damaged, RunError, some
from trainer.core.files import TEMPORARY_PREFIX, sync

T = TypeVar("T")

_SAVE_TIMEOUT_SECONDS = 4 * 3600


class CheckpointStore:
    """Lists, loads, saves and deletes the steps in one folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._saving: tuple[int, Future[None]] | None = None

    def steps(self) -> list[int]:
        """Returns the steps that have a folder, whole or not, oldest first."""
        names = os.listdir(self.folder) if self.folder.is_dir() else []
        return sorted(int(name) for name in names if re.fullmatch(r"0|[1-9][0-9]*", name))

    def open(self, step: int) -> Checkpoint:
        return Checkpoint(self.folder / str(step))

    def load(
        self, load: Callable[[Checkpoint], T], step: int | None = None
    ) -> tuple[T, dict[int, str]]:
        """Returns `load(checkpoint)` for a step, by default the newest whole one.

        It also returns what is wrong with each newer step. It changes nothing, and copes with a
        live run that deletes the step being read.
        """
        damaged: dict[int, str] = {}
        while True:
            steps = processes.on_primary(self.steps)
            if not steps:
                raise ConfigError(f"{self.folder.parent} has no checkpoint yet.")
            if step is not None and step not in steps:
                found = some(reversed(steps), 10)
                raise ConfigError(f"{self.folder.parent} has no step {step}. It has {found}.")
            untried = [s for s in steps if s not in damaged and step in (None, s)]
            if not untried:
                what = "any checkpoint" if step is None else f"checkpoint {step}"
                raise RunError(
                    f"Cannot load {what} in {self.folder}. Nothing was changed or deleted. "
                    "Restore the damaged files from a copy, or start again in another workdir."
                )
            try:
                return load(processes.together(lambda: self.open(untried[-1]))), damaged  # noqa: B023
            except Damaged as error:
                if untried[-1] in processes.on_primary(self.steps):
                    damaged[untried[-1]] = str(error)
                    say(f"Checkpoint {untried[-1]} is damaged: {error}.")

    def save(
        self,
        step: int,
        arrays: Mapping[str, jax.Array],
        run: dict[str, Any],
        after: Callable[[], None],
    ) -> None:
        """Copies the arrays off the devices, and writes them in the background.

        Args:
            step: A step that is not in the folder.
            arrays: The flat dict to save. They may be donated once this returns.
            run: The rest of the run's state.
            after: Called on the primary process, in the background, once the step is on disk.
        """
        import orbax.checkpoint as ocp

        _hide_late_callbacks()
        self.wait()
        manifest = Manifest(step, checksums.ALGORITHM, _describe(step, arrays), {}, run)
        staging = self.folder / f"{TEMPORARY_PREFIX}{step}"
        options = ocp.options.AsyncOptions(
            timeout_secs=_SAVE_TIMEOUT_SECONDS, create_directories_asynchronously=False
        )
        # Trained floats hardly compress, and trying takes CPU time from the run.
        handler = ocp.PyTreeCheckpointHandler(use_compression=False)
        writer = ocp.AsyncCheckpointer(handler, async_options=options)

        @self._explained(step)
        def prepare() -> None:
            shutil.rmtree(staging, ignore_errors=True)
            self.folder.mkdir(exist_ok=True)  # Not its parents: the workdir may have been moved.
            staging.mkdir()

        def commit() -> None:
            writer.close()  # Waits for every process's shards.
            if processes.is_primary():
                for path in staging.rglob("*"):
                    sync(path)
                dataclasses.replace(manifest, files=describe_files(staging)).write(staging)
                staging.rename(self.folder / str(step))
                sync(self.folder)
                after()

        processes.on_primary(prepare)
        with self._explained(step):
            stored = {name: array for name, array in arrays.items() if array.size}
            writer.save(staging / ARRAYS_FOLDER, args=ocp.args.PyTreeSave(stored))
        self._saving = step, in_background(commit)

    def check(self) -> None:
        """Raises if the save in progress has failed. It does not wait."""
        if self._saving is None:
            return
        step, future = self._saving

        def raise_failure() -> None:
            if future.done() and (error := future.exception()):
                raise self._failure(step, error)

        self._saving = None
        processes.together(raise_failure)
        self._saving = step, future

    def wait(self) -> None:
        """Returns once the save in progress is complete, or raises if it has failed."""
        if self._saving is not None:
            future = self._saving[1]
            processes.wait_until(future.done, lambda: future.done() and bool(future.exception()))
            self.check()
            self._saving = None

    def settle(self) -> None:
        """Lets a save in progress end before the lock is given up, if it needs no other process."""
        if self._saving is not None and jax.process_count() == 1:
            self._saving[1].exception()

    def amend(self, step: int, **progress: Any) -> None:
        """Changes fields of the progress that a saved step holds."""
        checkpoint = self.open(step)
        checkpoint.manifest.run["progress"].update(progress)
        checkpoint.manifest.write(checkpoint.folder)

    def delete(self, step: int) -> None:
        trash = self.folder / f"{TEMPORARY_PREFIX}deleted-{step}"
        shutil.rmtree(trash, ignore_errors=True)
        (self.folder / str(step)).rename(trash)
        shutil.rmtree(trash, ignore_errors=True)

    def set_aside(self, step: int, folder: Path) -> Path:
        """Moves a damaged step into `folder`, and returns its new place."""
        folder.mkdir(exist_ok=True)
        names = itertools.chain([str(step)], (f"{step}.{n}" for n in itertools.count(2)))
        place = next(folder / name for name in names if not (folder / name).exists())
        return (self.folder / str(step)).rename(place)

    def check_writable(self) -> None:
        """Raises `OSError` now for a folder in which the first save, minutes away, would fail."""
        self.folder.mkdir(exist_ok=True)
        probe = self.folder / f"{TEMPORARY_PREFIX}probe"
        probe.mkdir()
        probe.rmdir()

    def remove_leftovers(self) -> None:
        """Removes what a killed save or deletion left. Only the run's writer may call this."""
        for path in self.folder.glob(f"{TEMPORARY_PREFIX}*"):
            shutil.rmtree(path, ignore_errors=True)

    @contextlib.contextmanager
    def _explained(self, step: int) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise self._failure(step, error) from None

    def _failure(self, step: int, error: BaseException) -> RunError:
        if processes.is_primary():
            self.remove_leftovers()
        steps = self.steps()
        what = "tidy up after" if step in steps else "save"
        safe = f"Checkpoint {steps[-1]} is intact" if steps else "No earlier one exists"
        return RunError(
            f"Could not {what} checkpoint {step} in {self.folder}: {_reason(error)}. {safe}. "
            "Free some space or mend the folder, then run the same command again."
        )


@functools.cache
def _hide_late_callbacks() -> None:
    """After one write fails, each of the others would print a traceback of no use."""
    previous = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        if repr(unraisable.exc_value) != "RuntimeError('Event loop is closed')":
            previous(unraisable)

    sys.unraisablehook = hook


def _reason(error: BaseException) -> str:
    """Returns the system's own words, which TensorStore buries in pages of text."""
    if code := re.search(r"(?:OS error |os_error_code=')(\d+)", str(error)):
        return os.strerror(int(code[1]))
    return getattr(error, "strerror", None) or str(error)[:300]


def _describe(step: int, arrays: Mapping[str, jax.Array]) -> dict[str, dict[str, Any]]:
    entries = {}
    for name, array in arrays.items():
        digest, is_finite = checksums.checksum(array)
        if not is_finite:
            raise RunError(
                f"{name} is not finite at step {step}, so no checkpoint was saved. Lower the "
                "learning rate and resume, or look for the cause with --debug."
            )
        entries[name] = {"shape": list(array.shape), "dtype": array.dtype.name, "checksum": digest}
    return entries
