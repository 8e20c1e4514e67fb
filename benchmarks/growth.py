"""Checks that costs grow no faster than the job: ten times the steps, and a 500 MB checkpoint."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path


def train(*words: str) -> tuple[list[dict[str, float]], float]:
    """Returns a run's train rows, and its peak memory in MiB."""
    with tempfile.TemporaryDirectory() as workdir:
        command = [sys.executable, "-m", "trainer", "train", "tiny_lm", "eval_every=null", *words]
        process = subprocess.Popen([*command, "--workdir", workdir], stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"This failed: {' '.join(command)}")
        lines = Path(workdir, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines], usage.ru_maxrss / 1024


def main() -> None:
    # One schedule, stopped at different steps, is one compiled step. The first run caches it.
    small = ["model.dim=16", "model.num_layers=1", "data.seq_len=8", "num_steps=20000"]
    _, (short, short_memory), (long, long_memory) = (
        train(*small, f"--stop_at={steps}") for steps in (100, 2000, 20000)
    )
    first, last = (
        statistics.median(row["steps_per_sec"] for row in rows)
        for rows in (long[1 : len(short)], long[-len(short) :])
    )
    print(f"The last tenth of 20,000 steps runs at {last / first:.2f} times the first's speed.")
    print(f"The run needs {long_memory / short_memory:.2f} times the memory of one of 2,000 steps.")

    # 42 million parameters, with Adam's two slots, are 503 MB. A save falls in the next step's row.
    large = ["model.dim=1024", "model.num_layers=3", "model.max_len=3850", "data.seq_len=4"]
    rows, _ = train(*large, "batch_size=1", "num_steps=61", "log_every=1", "checkpoint.every=30")
    seconds = [1 / row["steps_per_sec"] for row in rows]
    usual = statistics.median(seconds)
    print(f"A step takes {usual:.2f} s. The first 503 MB save adds {seconds[30] - usual:.2f} s.")
    print(f"The second adds {seconds[60] - usual:.2f} s.")


if __name__ == "__main__":
    main()
