"""Files of one JSON object a line, as `metrics.jsonl` and `events.jsonl` are."""

import json
import math
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def encode(row: Row) -> str:
    """Returns one line of strict JSON, in which numbers that are not finite are null."""
    finite = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()
    }
    return json.dumps(finite) + "\n"


def append(path: Path, row: Row) -> None:
    """Adds a line and flushes it, after ending any line that a kill cut short."""
    with path.open("a+b") as file:
        if file.tell():
            file.seek(-1, 2)
            if file.read(1) != b"\n":
                file.write(b"\n")
        file.write(encode(row).encode())


def read(path: Path) -> list[Row]:
    """Returns the whole rows in a file, which may be missing, damaged or still growing."""
    rows = []
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict):
            rows.append(row)
    return rows
