"""The lock that admits one writer to a workdir. The system frees it when its process ends."""

import contextlib
import errno
import fcntl
import os
import socket
import time
from collections.abc import Iterator

from trainer.core.console import say
from trainer.core.errors import ConfigError, RunError
from trainer.runs.workdir import Workdir, now

# The workers of a launcher that was just killed need a moment to follow it.
_PATIENCE_SECONDS = 2.0


@contextlib.contextmanager
def locked(workdir: Workdir) -> Iterator[None]:
    """Creates the workdir and holds its lock, or names the job that does."""
    with contextlib.ExitStack() as stack:
        try:
            workdir.path.mkdir(parents=True, exist_ok=True)
            folder = os.open(workdir.path, os.O_RDONLY)
            stack.callback(os.close, folder)
            file = os.open(workdir.lock_file, os.O_RDWR | os.O_CREAT, 0o666)
            stack.callback(os.close, file)
        except OSError as error:
            kind = RunError if error.errno in (errno.ENOSPC, errno.EDQUOT) else ConfigError
            raise kind(f"Cannot write to the workdir {workdir.path}: {error.strerror}.") from None
        is_free = True
        # Network file systems lock only files. The folder's lock outlives a deleted lock file.
        with contextlib.suppress(OSError):
            is_free = _acquire(folder)
        try:
            is_free = is_free and _acquire(file)
        except OSError as error:
            say(f"{workdir.path} cannot be locked ({error.strerror}). Start no second job in it.")
        before = os.pread(file, 300, 0)
        if not is_free:
            owner = before.decode(errors="replace").strip() or "another job"
            raise ConfigError(
                f"{workdir.path} is in use by {owner}. Stop that job, or choose another --workdir."
            )
        _sign(file, f"process {os.getpid()} on {socket.gethostname()}, since {now()}".encode())
        stack.callback(_sign, file, before)  # A launch that is refused leaves every byte as it was.
        yield


def _acquire(descriptor: int) -> bool:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)


def _sign(descriptor: int, owner: bytes) -> None:
    with contextlib.suppress(OSError):  # A full disk is reported by the writes that matter.
        os.ftruncate(descriptor, 0)
        os.pwrite(descriptor, owner, 0)
