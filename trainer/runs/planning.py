"""What a run would hold, compute and send on some devices, found without them."""

import math
from typing import Any

import jax.numpy as jnp

from trainer.config import Params
from trainer.core.console import format_bytes
from trainer.core.errors import some
from trainer.partitioning.sharding import bytes_per_device, parts_of
from trainer.runs.costs import CostModel
from trainer.runs.experiment import Experiment, build_experiment
from trainer.runs.program import VARIABLES, Program
from trainer.runs.summary import owner_of

_LARGE_BYTES = 16 << 20


def plan(
    params: Params[Experiment], devices: int, model: CostModel | None = None
) -> dict[str, Any]:
    """Returns the plan as JSON data. `model` saves a trace, if the caller has one of this step."""
    build_experiment(params).mesh.Instantiate().sizes(devices, planned=True)
    program = Program(params, devices)
    sizes, microbatches = program.sizes, program.experiment.microbatches
    if model is None:
        whole = params.Copy().Set(batch_size=program.experiment.batch_size, microbatches=1)
        model = CostModel(program if microbatches == 1 else Program(whole, devices))
    costs = model.costs(sizes, program.specs, microbatches)
    variables = bytes_per_device(program.specs, sizes)
    held = {
        "variables": variables,
        "optimizer": bytes_per_device(program.state_specs, sizes) - variables,
        "activations": costs.activations + program.block_bytes(program.batch_shards),
    }
    return {
        "devices": devices,
        "mesh": sizes,
        "batch_size": program.experiment.batch_size,
        "microbatches": microbatches,
        "precision": program.experiment.precision,
        "parameters": sum(math.prod(spec.full_shape) for spec in program.specs.values()),
        "variables": _variables(program),
        "bytes_per_device": {**held, "total": sum(held.values())},
        "flops_per_step": costs.flops,
        "recomputed_flops_per_step": costs.recomputed_flops,
        "bytes_sent_per_device": {**costs.sent, "total": sum(costs.sent.values())},
        "warnings": program.notices + _replicated(program),
    }


def _variables(program: Program) -> list[dict[str, Any]]:
    slots = dict.fromkeys(program.specs, 0)
    for name, spec in program.named(program.state_specs).items():
        kind, _, path = name.partition("/")
        while kind in ("slots", "ema") and path and path not in slots:
            path = path.rpartition("/")[0]
        if kind in ("slots", "ema") and path and spec.full_shape:  # Counters serve many variables.
            slots[path] += bytes_per_device(spec, program.sizes)
    shardings = program.named(program.shardings)
    return [
        {
            "path": path,
            "shape": list(spec.full_shape),
            "dtype": jnp.dtype(spec.dtype).name,
            "optimizer": owner_of(program, path) if program.assignments[path].optimizer else None,
            "decayed": program.assignments[path].decayed,
            "frozen": program.assignments[path].frozen,
            "sharding": list(shardings[VARIABLES + path].spec),
            "bytes_per_device": bytes_per_device(spec, program.sizes),
            "optimizer_bytes_per_device": slots[path],
        }
        for path, spec in program.specs.items()
    ]


def _replicated(program: Program) -> list[str]:
    """Warns of large arrays that every device holds whole. A slot goes with its variable."""
    if math.prod(program.sizes.values()) == 1:
        return []
    whole = {
        name: spec.nbytes
        for name, spec in program.named(program.state_specs).items()
        if spec.nbytes >= _LARGE_BYTES and parts_of(spec, program.sizes) == 1
    }
    if not whole:
        return []
    names = sorted(whole, key=lambda name: (not name.startswith(VARIABLES), -whole[name]))
    shown = [f"{name.removeprefix(VARIABLES)} ({format_bytes(whole[name])})" for name in names]
    can_split = program.sizes["data"] * program.sizes["mdl"] > 1
    fix = (
        "Split them with mesh.rules" if can_split else "Move devices from mesh.replica to mesh.data"
    )
    total = format_bytes(sum(whole.values()))
    return [f"Large arrays are replicated, {total} on every device: {some(shown)}. {fix}."]
