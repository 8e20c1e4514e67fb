"""The fault drill: real runs are killed, signalled, damaged and starved of space.

Each must end with the arrays and the metrics of an unbroken run, bit for bit. The seed decides the
faults and their order; the exact instant at which each lands depends on the machine too.
"""

import argparse
import collections
import contextlib
import itertools
import logging
import os
import resource
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from drilling import damage
from drilling.launch import Failure
from drilling.ordeal import ALL_DAMAGED, FULL_DISK, Ordeal

Plan = list[tuple[str, str]]


def each(faults: str, phases: str) -> Plan:
    return list(itertools.product(faults.split(", "), phases.split(", ")))


# By the number of processes. Files are harmed between the launches, up to four at a time.
SHORT: dict[int, Plan] = {
    1: [
        *each("kill -9", "start-up, resume, save"),
        ("SIGTERM", "eval"),
        ("Ctrl-C", "steps"),
        (FULL_DISK, "save"),
        (ALL_DAMAGED, "resume"),
    ],
    2: [("kill -9", "save"), ("SIGTERM", "eval")],
}
FULL: dict[int, Plan] = {
    1: [
        *each("kill -9", "start-up, resume, steps, save, save, eval") * 5,
        *each("kill -9", "rollback") * 2,
        *each("SIGTERM, Ctrl-C", "start-up, resume, steps, save, eval") * 2,
        *each("Ctrl-C twice", "steps, save, eval"),
        *each(FULL_DISK, "start-up, resume, steps, save, save, eval"),
        *[(ALL_DAMAGED, "resume")] * 3,
    ],
    2: [
        *each("kill -9", "start-up, resume, steps, save, save, eval"),
        *each("SIGTERM", "steps, eval"),
        ("Ctrl-C", "save"),
        ("Ctrl-C twice", "steps"),
        (FULL_DISK, "save"),
        (ALL_DAMAGED, "resume"),
    ],
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="a few faults of each kind")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    can_fill = damage.enter_mount_namespace()
    if not can_fill:
        print("This system allows no mount namespace, so the full disk is left out.")
    root = Path(tempfile.mkdtemp(prefix="trainer-drill-"))
    os.environ.setdefault("TRAINER_CACHE", str(root / "cache"))
    os.environ["JAX_PLATFORMS"] = "cpu"
    logging.getLogger("absl").setLevel(logging.ERROR)

    def run(processes: int, plan: Plan) -> Ordeal:
        scratch = root / f"processes={processes}"
        (disk := scratch / "disk").mkdir(parents=True)
        ordeal = Ordeal(scratch, disk, processes, options.seed)
        with damage.small_disk(disk) if can_fill else contextlib.nullcontext():
            ordeal.run([fault for fault in plan if can_fill or fault[0] != FULL_DISK])
        return ordeal

    plans = SHORT if options.short else FULL
    try:
        with ThreadPoolExecutor() as pool:
            ordeals = dict(zip(plans, pool.map(run, plans, plans.values()), strict=True))
    except Failure as failure:
        print(f"FAILED: {failure}\nThe files are in {root}.", file=sys.stderr)
        return 1
    report(ordeals)
    shutil.rmtree(root)
    return 0


def report(ordeals: dict[int, Ordeal]) -> None:
    faults = sum((ordeal.faults for ordeal in ordeals.values()), collections.Counter())
    print("\n| Fault | Count | When or where |\n|---|---|---|")
    for kind in sorted({kind for kind, _ in faults}):
        places = {place: n for (k, place), n in sorted(faults.items()) if k == kind}
        listed = ", ".join(f"{place} {n}" for place, n in places.items())
        print(f"| {kind} | {sum(places.values())} | {listed} |")
    print()
    for processes, ordeal in ordeals.items():
        tally = ordeal.tally
        print(
            f"--processes {processes}: {ordeal.faults.total()} faults, {tally['launches']} "
            f"launches, {tally['runs']} runs, {tally['refusals']} refusals of a damaged file; "
            f"the slowest stop took {ordeal.slowest_stop:.1f} s."
        )
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"{faults.total()} faults. No run was lost, and each ended as the unbroken one did. "
        f"The launches took {usage.ru_utime + usage.ru_stime:.0f} CPU-seconds."
    )


if __name__ == "__main__":
    sys.exit(main())
