"""`--processes`: runs this same command in several workers on loopback, and watches over them."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import IO

from trainer.cli.children import Children
from trainer.core.console import say

_PLACE = "TRAINER_WORKER"
# Workers that stop by agreement leave within moments of each other.
_GRACE_SECONDS = 3.0


def place_in_job() -> tuple[str, int, int] | None:
    """In a worker, returns the coordinator's address, the number of workers and its own index."""
    place = os.environ.pop(_PLACE, None)
    if place is None:
        return None
    address, count, index = place.split(",")
    return address, int(count), int(index)


def run_workers(count: int) -> int:
    """Runs the workers to their end, and returns the job's exit status."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    children, workers = Children(), []
    with contextlib.ExitStack() as stack:
        logs = [None, *(stack.enter_context(tempfile.TemporaryFile()) for _ in range(count - 1))]
        for index, log in enumerate(logs):
            place = {_PLACE: f"127.0.0.1:{port},{count},{index}"}
            workers.append(children.start(sys.argv[1:], place, stdout=log, stderr=log))
        return _supervise(workers, logs)


def _supervise(workers: list[subprocess.Popen[bytes]], logs: Sequence[IO[bytes] | None]) -> int:
    while not (failed := [i for i, worker in enumerate(workers) if worker.poll()]):
        if all(worker.returncode == 0 for worker in workers):
            return 0
        time.sleep(0.02)
    # A worker that a signal killed is the cause of any other's failure.
    index = min(failed, key=lambda i: workers[i].returncode > 0)
    status = workers[index].returncode
    deadline = time.monotonic() + (_GRACE_SECONDS if status > 0 else 0)
    while time.monotonic() < deadline and any(worker.poll() is None for worker in workers):
        time.sleep(0.02)
    for worker in workers:
        worker.kill()
        worker.wait()
    output = b""
    if log := logs[index]:
        log.seek(0)
        output = log.read()[-20_000:]
    if (
        all(worker.returncode == status for worker in workers)
        and status > 0
        and b"Traceback" not in output
    ):
        return status  # They agreed, and process 0 has said why.
    sys.stderr.write(output.decode(errors="replace"))
    how = (
        f"was killed by {signal.Signals(-status).name}"
        if status < 0
        else f"exited with status {status}"
    )
    say(f"error: process {index} {how}, so the job was stopped. The same command resumes it.")
    return status if status > 0 else 1
