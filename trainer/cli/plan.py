"""Show what a run would need on some devices, without them.

usage: trainer plan CONFIG [path=value ...] [flags]

With --memory it searches the mesh, microbatches and model.remat, and prints the overrides that
fit with the least overhead. Those that the command line sets stay as they are. If nothing fits,
it shows the smallest plan and exits with status 1.

Example:
  trainer plan llama_8b --devices 64 --memory 80
"""

import json
import math
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from absl import flags

from trainer.cli import command
from trainer.core.console import format_bytes, format_table
from trainer.core.errors import ConfigError


def define_flags(values: flags.FlagValues) -> None:
    text = "The number of devices; by default the fewest that the mesh allows."
    flags.DEFINE_integer("devices", None, text, 1, flag_values=values)
    text = "The GiB that one device has. Searches for settings that fit."
    flags.DEFINE_float("memory", None, text, flag_values=values)
    flags.DEFINE_bool("json", False, "Print one JSON object.", values)


def run(words: list[str], values: flags.FlagValues) -> int:
    config, *overrides = command.positional(words, "CONFIG", overrides=True)
    if values.memory is not None and not 0 < values.memory < math.inf:
        raise ConfigError(f"--memory must be a number of GiB above 0, but got {values.memory}.")
    command.stay_on_cpu()
    from trainer.partitioning.mesh import AXES
    from trainer.runs import planning, search
    from trainer.runs.experiment import build_experiment
    from trainer.runs.loading import load_config

    params = load_config(config, *overrides)
    mesh = build_experiment(params).mesh
    devices = values.devices or math.prod(abs(getattr(mesh, axis)) for axis in AXES)
    if values.memory is None:
        plan = planning.plan(params, devices)
    else:
        fixed = [word.partition("=")[0] for word in overrides]
        plan = search.search(params, devices, int(values.memory * 2**30), fixed)
    if values.json:
        print(json.dumps(plan))
    else:
        print("\n".join([_table(plan), "", *_totals(plan), *_verdict(plan, words, values.memory)]))
    return 0 if plan.get("fits", True) else 1


def _table(plan: Mapping[str, Any]) -> str:
    rows = [["variable", "shape", "dtype", "optimizer", "decay", "sharding", "bytes", "slots"]]
    for variable in plan["variables"]:
        splits = ["+".join(s) if isinstance(s, tuple) else s or "-" for s in variable["sharding"]]
        rows.append(
            [
                variable["path"],
                "×".join(map(str, variable["shape"])) or "scalar",
                variable["dtype"],
                variable["optimizer"] or ("frozen" if variable["frozen"] else "none"),
                "yes" if variable["decayed"] else "no",
                ",".join(splits) if any(variable["sharding"]) else "replicated",
                format_bytes(variable["bytes_per_device"]),
                format_bytes(variable["optimizer_bytes_per_device"]),
            ]
        )
    return format_table(rows, right_aligned=2)


def _totals(plan: Mapping[str, Any]) -> Iterator[str]:
    def sizes(counts: Mapping[str, int]) -> str:
        parts = [f"{name} {format_bytes(n)}" for name, n in counts.items() if n and name != "total"]
        return format_bytes(counts["total"]) + " per device" + f": {', '.join(parts)}" * bool(parts)

    mesh = ", ".join(f"{axis}={size}" for axis, size in plan["mesh"].items())
    again = plan["recomputed_flops_per_step"]
    yield f"model    {plan['parameters']:,} parameters, computing in {plan['precision']}"
    yield f"mesh     {mesh}; batch_size={plan['batch_size']}, microbatches={plan['microbatches']}"
    yield f"memory   {sizes(plan['bytes_per_device'])}"
    yield f"compute  {plan['flops_per_step']:.3g} FLOPs per step" + (
        f", and {again:.3g} recomputed" if again else ""
    )
    yield f"traffic  each step sends {sizes(plan['bytes_sent_per_device'])}"
    yield from (f"warning: {warning}" for warning in plan["warnings"])


def _verdict(plan: Mapping[str, Any], words: list[str], memory: float | None) -> list[str]:
    if memory is None:
        return []
    spare = format_bytes(abs(plan["spare_bytes"]))
    if plan["fits"]:
        launch = shlex.join(["trainer", "train", *words, *plan["overrides"]])
        return ["", f"This fits in {memory:g} GiB, with {spare} to spare:", f"  {launch}"]
    held = plan["bytes_per_device"]
    advice = "shorter examples, a lower precision or a smaller batch"
    if held["variables"] + held["optimizer"] > held["activations"]:
        advice = "an optimizer with fewer slots, such as ShardedAdafactor"
    settings = f" ({' '.join(plan['overrides'])})" if plan["overrides"] else ""
    return [
        "",
        f"Nothing fits in {memory:g} GiB: the smallest plan{settings} is {spare} too large.",
        f"Use more --devices, or {advice}.",
    ]
