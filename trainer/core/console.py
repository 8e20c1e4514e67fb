"""Messages for the person who runs the job. They go to stderr, which leaves stdout for results."""

import sys

_muted = False


def say(message: str) -> None:
    """Prints a line. A closed terminal or a full log must not end the run."""
    if not _muted:
        try:
            print(message, file=sys.stderr, flush=True)
        except OSError:
            mute()


def mute() -> None:
    """Silences this process, as when another one speaks for the job."""
    global _muted
    _muted = True


def is_terminal() -> bool:
    return not _muted and sys.stderr.isatty()


def format_bytes(count: float) -> str:
    """Writes a size in binary units, such as `1.5 GiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(count) < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
