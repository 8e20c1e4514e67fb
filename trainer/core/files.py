"""File writes that a kill cannot tear, and the folder for caches."""

import os
from pathlib import Path

TEMPORARY_PREFIX = ".tmp-"


def write_atomically(path: Path, content: str) -> None:
    """Replaces a file so that readers, and a crash, see either all the old text or all the new."""
    temporary = path.with_name(TEMPORARY_PREFIX + path.name)
    try:
        temporary.write_bytes(content.encode())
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
