"""Messages for the person who runs the job. They go to stderr, which leaves stdout for results."""

import sys
from collections.abc import Sequence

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


def format_table(rows: Sequence[Sequence[str]], right_aligned: int = 0) -> str:
    """Lines cells up in columns, the last `right_aligned` of them on their right edge."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.ljust] * (len(widths) - right_aligned) + [str.rjust] * right_aligned
    lines = (zip(pads, row, widths, strict=True) for row in rows)
    return "\n".join("  ".join(pad(cell, n) for pad, cell, n in line).rstrip() for line in lines)
