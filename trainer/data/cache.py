"""Folders of prepared arrays, built once and shared between processes."""

import contextlib
import fcntl
import hashlib
import json
import mmap
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainer.core import files
from trainer.core.console import say
from trainer.core.errors import DataError
from trainer.data.splits import digest

# Raise this when the same source would be prepared differently.
_FORMAT = 1
_MANIFEST = "manifest.json"
_LARGE = 64 * 2**20


def stamp(paths: Sequence[Path]) -> str:
    """Returns a value that changes with the files: their hash, or for large ones their times."""
    is_small = sum(path.stat().st_size for path in paths) <= _LARGE
    return content_hash(paths) if is_small else times(paths)


def times(paths: Sequence[Path]) -> str:
    """Hashes the names, sizes and times of files, without reading them."""
    stats = {str(path): path.stat() for path in paths}
    return digest([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats.items()])


def content_hash(paths: Sequence[Path]) -> str:
    """Hashes the bytes of files."""
    hashes = []
    for path in paths:
        with path.open("rb") as file:
            hashes.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digest(hashes)


def cached(kind: str, key: str, build: Callable[[Path], Any]) -> tuple[Path, Any]:
    """Returns the folder that `build` filled for `key`, and the JSON value that it returned.

    One process builds while the others wait. The manifest is written last and vouches for the
    rest, so a folder that a kill interrupted, or that was damaged later, is built again.
    """
    with locked(kind, key) as folder:
        return folder, (_read_manifest(folder) or _build(folder, build))["value"]


@contextlib.contextmanager
def locked(kind: str, key: str) -> Iterator[Path]:
    """Waits until no other process works on `key`, and gives the path of its folder."""
    folder = files.cache_folder(kind) / digest(_FORMAT, key)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield folder
    except OSError as error:
        raise DataError(
            f"Cannot prepare data in {folder.parent}: {error}. "
            "Set TRAINER_CACHE to a folder that you can write to, and that has room."
        ) from None


def announce(size: int, work: str) -> None:
    """Explains the wait, if `size` bytes are enough to cause one."""
    if size > _LARGE // 2:
        say(f"{work} ({size / 1e6:,.0f} MB). Later runs use the cache.")


def mapped(path: Path, dtype: Any) -> np.ndarray:
    """Maps a file of raw values into memory, for reading in random order."""
    if not path.stat().st_size:
        return np.zeros(0, dtype)
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    memory.madvise(mmap.MADV_RANDOM)
    return np.frombuffer(memory, dtype)


def release(array: np.ndarray) -> None:
    """Takes the pages of a large `mapped` array off this process's resident memory.

    They stay in the system's page cache. Otherwise random reads would soon make the process look
    as large as the file, and schedulers kill jobs by that figure.
    """
    if array.nbytes > _LARGE:
        view: Any = array.base
        view.obj.madvise(mmap.MADV_DONTNEED)


def _contents(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.name != _MANIFEST)


def _read_manifest(folder: Path) -> dict[str, Any] | None:
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        intact = manifest["check"] == digest(stamp(_contents(folder)), manifest["value"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return manifest if intact else None


def _build(folder: Path, build: Callable[[Path], Any]) -> dict[str, Any]:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        value = json.loads(json.dumps(build(folder)))
        for path in _contents(folder):
            files.sync(path)
        manifest = {"value": value, "check": digest(stamp(_contents(folder)), value)}
        files.write_atomically(folder / _MANIFEST, json.dumps(manifest))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return manifest
