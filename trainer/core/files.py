"""File writes that a kill cannot tear, and the folder for caches."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from trainer.core.errors import RunError

TEMPORARY_PREFIX = ".tmp-"


def write_atomically(path: Path, content: str) -> None:
    """Replaces a file so that readers, and a crash, see either all the old text or all the new."""
    with _replacing(path) as temporary:
        temporary.write_bytes(content.encode())


@contextlib.contextmanager
def output_file(path: Path, *failures: type[Exception]) -> Iterator[Path]:
    """Gives a place to write a command's result, which then replaces `path` all at once.

    It makes the folder, and turns an `OSError` or one of `failures` into a `RunError`.
    """
    explained: tuple[type[Exception], ...] = (OSError, *failures)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _replacing(path) as temporary:
            yield temporary
            set_usual_mode(temporary)
    except explained as error:
        reason = getattr(error, "strerror", None) or error
        raise RunError(f"Could not write {path}: {reason}.") from None


def set_usual_mode(path: Path) -> None:
    """Gives a file the umask's permissions. safetensors lets only their owner read its files."""
    os.umask(umask := os.umask(0o077))
    with contextlib.suppress(PermissionError):  # Some file systems have no modes.
        path.chmod(0o666 & ~umask)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    # No lock guards a command's output, so two processes may be writing the same one.
    temporary = path.with_name(f"{TEMPORARY_PREFIX}{os.getpid()}-{path.name}")
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    sync(path.parent)


def read_or_empty(path: Path) -> bytes:
    """Returns a file's bytes, or none if it is missing or cannot be read."""
    try:
        return path.read_bytes()
    except OSError:
        return b""


def sync(path: Path) -> None:
    """Waits until a file's bytes, or a folder's entries, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def cache_folder(name: str) -> Path:
    """Returns where things that can be rebuilt are kept: `$TRAINER_CACHE`, or the user's cache."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mesh-trainer"
    return Path(os.environ.get("TRAINER_CACHE") or default) / name
