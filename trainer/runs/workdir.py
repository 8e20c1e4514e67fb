"""A run's folder, and the files in it."""

import datetime
import fnmatch
import json
import os
import shlex
import zlib
from pathlib import Path
from typing import Any, Self

from trainer.checkpoints import manifest
from trainer.checkpoints.store import CheckpointStore
from trainer.core.console import say
from trainer.core.errors import ConfigError, RunError, some
from trainer.core.files import TEMPORARY_PREFIX, read_or_empty, write_atomically
from trainer.writers import jsonl

# What a system, a scheduler or a shell's `>` puts into a folder that is meant for a new run.
_LITTER = (".DS_Store", "lost+found", "*.log", "*.out", "*.err")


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
        self.lock_file = self.path / ".trainer.lock"
        self._record_file = self.path / "run.json"

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> Self:
        """Opens a run for reading, which needs no lock."""
        workdir = cls(path)
        if not workdir.holds_run():
            if (workdir.path / manifest.FILE_NAME).is_file():
                raise ConfigError(
                    f"{workdir.path} is one checkpoint. Name its workdir, "
                    f"{workdir.path.parent.parent}, and the step."
                )
            inside = sorted(file.parent for file in workdir.path.glob("*/run.json"))
            problem = "holds no run" if workdir.path.exists() else "does not exist"
            hint = f" Did you mean {some(inside)}?" if inside else ""
            raise ConfigError(f"The workdir {workdir.path} {problem}.{hint}")
        workdir.record()
        return workdir

    def holds_run(self) -> bool:
        """Recognises a run by any of three signs, so that one lost file does not disown it."""
        if self.lock_file.is_file() or self.record():
            return True
        manifests = self.path.glob(f"checkpoints/*/{manifest.FILE_NAME}")
        return any(b'"checksum_algorithm"' in read_or_empty(file) for file in manifests)

    def check_usable(self) -> None:
        """Refuses a file, or a folder that holds something other than a run."""
        if self.path.exists() and not self.path.is_dir():
            raise ConfigError(f"The workdir {self.path} is a file. Choose another --workdir.")
        self.record()
        names = sorted(file.name for file in self.path.glob("*"))
        found = [name for name in names if not any(fnmatch.fnmatch(name, p) for p in _LITTER)]
        if found and not self.holds_run():
            raise ConfigError(
                f"{self.path} holds other things ({some(found)}), not a run, so nothing was "
                "written there. Choose a new or empty folder with --workdir."
            )

    def has_checkpoint(self) -> bool:
        """Tells whether there is something to resume. Refuses a run whose checkpoints are gone."""
        if self.store.steps():
            return True
        if (step := self.saved_step()) is not None:
            sign = f"had saved step {step}"
        elif not self.record() and jsonl.read(self.metrics_file):
            sign = "has trained, and has lost its run.json"
        else:
            return False
        raise RunError(
            f"{self.path} {sign}, but {self.store.folder} holds no checkpoint. Restore it from a "
            "copy, or start again in another --workdir."
        )

    def saved_step(self) -> int | None:
        """Returns the step that `run.json` says was saved last, whether or not it is there."""
        step = self.record().get("saved_step")
        return step if isinstance(step, int) else None

    def record(self) -> dict[str, Any]:
        """Returns the content of `run.json`, or nothing if that is missing or damaged."""
        try:
            record = json.loads(self._record_file.read_bytes())
        except (OSError, ValueError):
            return {}
        if not isinstance(record, dict) or type(record.get("format_version")) is not int:
            return {}
        otherwise = " If no newer release has run here, the file is damaged: delete it."
        manifest.refuse_newer(record["format_version"], self._record_file, otherwise)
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
        found = read_or_empty(self.config_file)
        text = found.partition(b"\n")[2].decode(errors="replace")
        if found == _with_checksum(text).encode():
            return text, str(self.config_file)
        checkpoint = self.store.load(lambda c: c)[0] if self.store.steps() else None
        if checkpoint and _with_checksum(checkpoint.manifest.run["config"]).encode().startswith(
            found
        ):
            say(f"{self.config_file} is missing or cut short. Using {checkpoint.folder}'s copy.")
            return checkpoint.manifest.run["config"], str(checkpoint.folder)
        if not found:
            raise ConfigError(f"{self.config_file} is missing. Name the original config.")
        # An edit cannot be told from a flipped bit, which must not change a run.
        file, folder = shlex.quote(str(self.config_file)), shlex.quote(str(self.path))
        undo = "delete it, and the checkpoint's copy is used" if checkpoint else "name that config"
        raise ConfigError(
            f"{self.config_file} has been edited or damaged since it was written.\n"
            f"To use it as it is now: trainer train {file} --workdir {folder}\n"
            f"To go on with the config as it was, {undo}."
        )

    def write_config(self, text: str) -> None:
        write_atomically(self.config_file, _with_checksum(text))

    def remove_leftovers(self) -> None:
        """Removes the temporary files of a killed writer, and the half line that it was writing."""
        self.store.remove_leftovers()
        for file in self.path.glob(f"{TEMPORARY_PREFIX}*"):
            file.unlink()
        events = read_or_empty(self.events_file)
        if events and not events.endswith(b"\n"):
            os.truncate(self.events_file, events.rfind(b"\n") + 1)


def _with_checksum(config: str) -> str:
    crc = zlib.crc32(config.encode())
    return f"# The whole config of this run's last launch. CRC-32 of the rest: {crc:08x}\n{config}"


def now() -> str:
    return datetime.datetime.now().astimezone().isoformat(timespec="seconds")
