"""Work on another thread."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def in_background(action: Callable[[], T]) -> Future[T]:
    """Starts `action` on a thread that never keeps the process from exiting."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def compile_in_background(lowered: Any, options: dict[str, Any]) -> Future[Any]:
    """Starts compiling. Python waits for this at exit, as XLA would otherwise abort the process."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(lowered.compile, options)
    pool.shutdown(wait=False)
    return future
