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


# Each is (processes, plan), and they run side by side. Files are harmed between the launches.
SHORT: list[tuple[int, Plan]] = [
    (
        1,
        [
            *each("kill -9", "start-up, resume, save"),
            ("SIGTERM", "eval"),
            ("Ctrl-C", "steps"),
            (FULL_DISK, "save"),
            (ALL_DAMAGED, "resume"),
        ],
    ),
    (2, [("kill -9", "save"), ("SIGTERM", "eval")]),
]
KILLS = [*each("kill -9", "start-up, resume, steps, save, eval") * 2, ("kill -9", "rollback")]
FULL: list[tuple[int, Plan]] = [
    *(
        (
            1,
            [
                *KILLS,
                *each("kill -9", "save, save"),
                *each(stop, "start-up, resume, steps, save, eval"),
                *each("Ctrl-C twice", "steps, save"),
                *each(FULL_DISK, "resume, steps, save"),
                (ALL_DAMAGED, "resume"),
            ],
        )
        for stop in ("SIGTERM", "Ctrl-C")
    ),
    (
        2,
        [
            *each("kill -9", "start-up, resume, save, save, eval"),
            ("SIGTERM", "eval"),
            ("Ctrl-C", "steps"),
            (FULL_DISK, "save"),
            (ALL_DAMAGED, "resume"),
        ],
    ),
]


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

    def run(index: int, processes: int, plan: Plan) -> Ordeal | None:
        scratch = root / f"series-{index}"
        (disk := scratch / "disk").mkdir(parents=True)
        ordeal = Ordeal(scratch, disk, processes, options.seed, spares_events=index > 1)
        try:
            with damage.small_disk(disk) if can_fill else contextlib.nullcontext():
                ordeal.run([fault for fault in plan if can_fill or fault[0] != FULL_DISK])
        except Failure as failure:
            print(f"FAILED: {failure}\nThe files are in {scratch}.", file=sys.stderr, flush=True)
            return None
        return ordeal

    with ThreadPoolExecutor() as pool:
        series = enumerate(SHORT if options.short else FULL, 1)
        futures = [pool.submit(run, index, *each_one) for index, each_one in series]
    passed = [ordeal for future in futures if (ordeal := future.result())]
    report(passed)
    if len(passed) < len(futures):
        print(f"{len(futures) - len(passed)} of {len(futures)} series FAILED.")
        return 1
    print("No run was lost, and each ended as the unbroken one did.")
    shutil.rmtree(root)
    return 0


def report(ordeals: list[Ordeal]) -> None:
    faults = sum((ordeal.faults for ordeal in ordeals), collections.Counter())
    print("\n| Fault | Count | When or where |\n|---|---|---|")
    for kind in sorted({kind for kind, _ in faults}):
        places = {place: n for (k, place), n in sorted(faults.items()) if k == kind}
        listed = ", ".join(f"{place} {n}" for place, n in places.items())
        print(f"| {kind} | {sum(places.values())} | {listed} |")
    print()
    for ordeal in ordeals:
        tally = ordeal.tally
        print(
            f"--processes {ordeal.processes}: {ordeal.faults.total()} faults, {tally['launches']} "
            f"launches, {tally['runs']} runs, {tally['refusals']} refusals of a damaged file; "
            f"the slowest stop took {ordeal.slowest_stop:.1f} s."
        )
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{faults.total()} faults, in {usage.ru_utime + usage.ru_stime:.0f} CPU-seconds.")


if __name__ == "__main__":
    sys.exit(main())
