"""A run's folder: its files, and the lock that admits one writer."""

import contextlib
import datetime
import fcntl
import json
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from trainer.checkpoints import manifest
from trainer.checkpoints.store import CheckpointStore
from trainer.core.console import say
from trainer.core.errors import ConfigError, some
from trainer.core.files import TEMPORARY_PREFIX, write_atomically
from trainer.writers import jsonl

_LOCK = ".trainer.lock"
# What operating systems put into a folder that is otherwise empty.
_LITTER = (".DS_Store", "lost+found")


class Workdir:
    """The files of one run. They hold no path to the folder, so it can be moved or copied."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        text = os.fspath(path)
        if "://" in text or text.startswith(("gs:/", "s3:/", "http:/", "https:/")):
            raise ConfigError(
                f"The workdir {text} is a URL. It must be a folder with locks and atomic "
                "renames, on a local or a shared file system."
            )
        if not text:
            raise ConfigError("The workdir is empty text. Name a folder.")
        self.path = Path(os.path.abspath(os.path.expanduser(text)))
        self.config_file = self.path / "config.yaml"
        self.metrics_file = self.path / "metrics.jsonl"
        self.events_file = self.path / "events.jsonl"
        self.store = CheckpointStore(self.path / "checkpoints")
        self._record_file = self.path / "run.json"
        self._logged: set[str] | None = None

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> Self:
        """Opens a run for reading, which needs no lock."""
        workdir = cls(path)
        if not workdir.holds_run():
            inside = sorted(file.parent for file in workdir.path.glob("*/run.json"))
            problem = "holds no run" if workdir.path.exists() else "does not exist"
            hint = f" Did you mean {some(inside)}?" if inside else ""
            raise ConfigError(f"The workdir {workdir.path} {problem}.{hint}")
        workdir.record()
        return workdir

    def holds_run(self) -> bool:
        """Recognises a run by any of three signs, so that one lost file does not disown it."""
        if (self.path / _LOCK).is_file() or self.record():
            return True
        for file in self.path.glob(f"checkpoints/*/{manifest.FILE_NAME}"):
            with contextlib.suppress(OSError), file.open("rb") as opened:
                if b'"checksum_algorithm"' in opened.read(200):
                    return True
        return False

    def check_usable(self) -> None:
        """Refuses a file, or a folder that holds something other than a run."""
        if self.path.exists() and not self.path.is_dir():
            raise ConfigError(f"The workdir {self.path} is a file. Choose another --workdir.")
        self.record()
        found = [
            name for name in sorted(p.name for p in self.path.glob("*")) if name not in _LITTER
        ]
        if found and not self.holds_run():
            raise ConfigError(
                f"{self.path} holds other things ({some(found)}), not a run, so nothing was "
                "written there. Choose a new or empty folder with --workdir."
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the folder and holds its lock. The system frees it when the process ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = open(os.open(self.path / _LOCK, os.O_RDWR | os.O_CREAT, 0o666), "r+b", 0)  # noqa: SIM115
        except OSError as error:
            raise ConfigError(
                f"Cannot write to the workdir {self.path}: {error.strerror}."
            ) from None
        with lock:
            if not self._acquire(lock):
                owner = lock.read(300).decode(errors="replace").strip() or "another job"
                raise ConfigError(
                    f"{self.path} is in use by {owner}. Stop that job, or choose another --workdir."
                )
            with contextlib.suppress(OSError):  # A full disk is reported by the writes that matter.
                lock.truncate(0)
                lock.write(
                    f"process {os.getpid()} on {socket.gethostname()}, since {now()}".encode()
                )
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    lock.truncate(0)

    def record(self) -> dict[str, Any]:
        """Returns the content of `run.json`, or nothing if that is missing or damaged."""
        try:
            record = json.loads(self._record_file.read_bytes())
        except (OSError, ValueError):
            return {}
        if not isinstance(record, dict) or type(record.get("format_version")) is not int:
            return {}
        manifest.refuse_newer(record["format_version"], self._record_file)
        return record if isinstance(record.get("launches"), list) else {}

    def write_record(self, launches: list[dict[str, Any]], saved_step: int | None) -> None:
        """Writes `run.json`. `saved_step` lets a resume notice that checkpoints have vanished."""
        record = {
            "format_version": manifest.FORMAT_VERSION,
            "saved_step": saved_step,
            "launches": launches,
        }
        write_atomically(self._record_file, json.dumps(record, indent=2) + "\n")

    def saved_config(self) -> tuple[str, str]:
        """Returns the config of the last launch as YAML, and where it was read."""
        try:
            text = self.config_file.read_text(encoding="utf-8")
        except (OSError, ValueError):
            text = ""
        if text.startswith(CONFIG_HEADER) and text.endswith(CONFIG_FOOTER):
            return text, str(self.config_file)
        if not self.store.steps():
            raise ConfigError(
                f"{self.config_file} is missing or cut short. Name the original config."
            )
        checkpoint, _ = self.store.load(lambda checkpoint: checkpoint)
        say(f"{self.config_file} is missing or cut short. Using the copy in {checkpoint.folder}.")
        return checkpoint.manifest.run["config"], str(checkpoint.folder)

    def write_config(self, text: str) -> None:
        write_atomically(self.config_file, CONFIG_HEADER + text + CONFIG_FOOTER)

    def log_event(self, event: str, step: int, *, once: bool = False, **details: Any) -> None:
        """Adds to `events.jsonl`. With `once`, an event that a resume replays is not repeated."""
        row = {"event": event, "step": step, **details}
        if once:
            if self._logged is None:
                past = jsonl.read(self.events_file)
                self._logged = {jsonl.encode({k: r[k] for k in r if k != "time"}) for r in past}
            if jsonl.encode(row) in self._logged:
                return
        jsonl.append(self.events_file, {**row, "time": now()})

    def remove_leftovers(self) -> None:
        """Removes the temporary files of a killed writer."""
        self.store.remove_leftovers()
        for file in self.path.glob(f"{TEMPORARY_PREFIX}*"):
            file.unlink()

    def _acquire(self, lock: Any) -> bool:
        # The workers of a launcher that was just killed need a moment to follow it.
        for _ in range(10):
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.1)
                continue
            except OSError as error:
                say(f"{self.path} cannot be locked ({error.strerror}). Start no second job in it.")
            return True
        return False


CONFIG_HEADER = "# The whole config of this run's last launch.\n"
CONFIG_FOOTER = "# End of the config.\n"


def now() -> str:
    return datetime.datetime.now().astimezone().isoformat(timespec="seconds")
