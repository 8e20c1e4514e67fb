"""Finds the mesh, microbatches and rematerialization that fit a memory with the least overhead."""

import dataclasses
import math
from collections.abc import Collection, Iterator
from typing import Any

import jax

from trainer.config import Params
from trainer.config.params import class_of
from trainer.core.errors import ConfigError
from trainer.core.weight_params import WeightParams
from trainer.layers import BaseLayer
from trainer.partitioning.mesh import AXES, abstract_mesh
from trainer.partitioning.placement import place_variables
from trainer.partitioning.sharding import bytes_per_device
from trainer.runs import planning
from trainer.runs.costs import CostModel, Costs
from trainer.runs.experiment import Experiment, build_experiment
from trainer.runs.loading import with_overrides
from trainer.runs.program import Program

# The FLOPs that an accelerator of 400 TFLOP/s could do while it moves one byte: in its own memory
# at 2 TB/s, to a neighbour at 200 GB/s, and across the network at 50 GB/s.
_IN_MEMORY, _TO_NEIGHBOUR, _ACROSS_NETWORK = 200, 2000, 8000
_NEIGHBOURS = 8
# The batch axes' collectives mostly run while the device computes. Those of `mdl` cannot.
_EXPOSED = {"replica": 0.25, "data": 0.25, "mdl": 1.0}
_REMATS = ("null", "dots", "full")


@dataclasses.dataclass(frozen=True)
class _Candidate:
    overrides: list[str]
    model: CostModel
    total: int
    overhead: float


def search(
    params: Params[Experiment], devices: int, memory: int, fixed: Collection[str] = ()
) -> dict[str, Any]:
    """Returns the best plan within `memory` bytes a device, or if none fits, the smallest.

    Args:
        params: The experiment.
        devices: The number of devices.
        memory: The bytes that each has.
        fixed: The paths of settings that must keep their values.
    """
    found = list(_candidates(params, devices, fixed))
    fitting = [candidate for candidate in found if candidate.total <= memory]
    if fitting:
        best = min(fitting, key=lambda candidate: (candidate.overhead, candidate.total))
    else:
        best = min(found, key=lambda candidate: (candidate.total, candidate.overhead))
    plan = planning.plan(with_overrides(params, best.overrides), devices, best.model)
    spare = memory - plan["bytes_per_device"]["total"]
    return {**plan, "overrides": best.overrides, "fits": spare >= 0, "spare_bytes": spare}


def _candidates(
    params: Params[Experiment], devices: int, fixed: Collection[str]
) -> Iterator[_Candidate]:
    experiment = build_experiment(params)
    batch, counts = experiment.batch_size, _divisors(experiment.batch_size)
    if "microbatches" in fixed:
        counts = [experiment.microbatches]
    meshes = _meshes(experiment, devices, fixed, counts[0])

    def free(**settings: Any) -> list[str]:
        return [f"{path}={value}" for path, value in settings.items() if path not in fixed]

    def traceable(sizes: dict[str, int], remat: list[str]) -> Program:
        words = [*(f"mesh.{axis}={size}" for axis, size in sizes.items()), *remat]
        return Program(with_overrides(params, words).Set(batch_size=batch, microbatches=1), devices)

    refusals, layouts, program = [], [], None
    for sizes in meshes:
        try:
            program = program or traceable(sizes, [])
            layouts.append((sizes, *_place(program, sizes)))
        except ConfigError as error:  # Such as one of mesh.rules that this mesh cannot follow.
            refusals.append(error)
    if not layouts:
        raise refusals[0]
    path = _remat_path(experiment)
    for remat in [[f"{path}={r}"] for r in _REMATS] if path and path not in fixed else [[]]:
        program = traceable(layouts[0][0], remat)
        model = CostModel(program)
        for sizes, specs, state in layouts:
            shards = devices // sizes["mdl"]
            held = state + program.block_bytes(shards)
            mesh = free(**{f"mesh.{axis}": size for axis, size in sizes.items()})
            for count in (count for count in counts if batch % (shards * count) == 0):
                costs = model.costs(sizes, specs, count)
                words = [*mesh, *free(microbatches=count), *remat]
                yield _Candidate(words, model, held + costs.activations, _overhead(costs, sizes))


def _meshes(
    experiment: Experiment, devices: int, fixed: Collection[str], microbatches: int
) -> list[dict[str, int]]:
    """Returns the meshes over which the model and the batch divide."""
    given = {axis: getattr(experiment.mesh, axis) for axis in AXES if f"mesh.{axis}" in fixed}
    model, meshes, batches = experiment.model.Instantiate(), [], []
    refusal: ConfigError | None = None
    for mdl in _divisors(devices):
        for replica in _divisors(devices // mdl):
            sizes = {"replica": replica, "data": devices // mdl // replica, "mdl": mdl}
            if any(size not in (-1, sizes[axis]) for axis, size in given.items()):
                continue
            try:
                model.check_mesh(sizes)
            except ConfigError as error:
                refusal = refusal or error
                continue
            batches.append(devices // mdl * microbatches)
            if experiment.batch_size % batches[-1] == 0:
                meshes.append(sizes)
    if meshes:
        return meshes
    if batches:
        near = {math.ceil(experiment.batch_size / n) * n for n in (min(batches), max(batches))}
        raise ConfigError(
            f"batch_size={experiment.batch_size} divides over no mesh of {devices} devices that "
            f"suits the model. Try batch_size={' or '.join(map(str, sorted(near)))}."
        )
    settings = " and ".join(f"mesh.{axis}={size}" for axis, size in given.items())
    raise refusal or ConfigError(f"No mesh of {devices} devices has {settings}. Leave them out.")


def _place(program: Program, sizes: dict[str, int]) -> tuple[dict[str, WeightParams], int]:
    """Returns the variables placed on another mesh, and the bytes of state on a device there."""
    specs, _ = place_variables(program.model.specs, program.experiment.mesh.Instantiate(), sizes)
    for path, spec in specs.items():
        spec.dtype = program.specs[path].dtype
    with jax.sharding.use_abstract_mesh(abstract_mesh(sizes)):
        return specs, bytes_per_device(program.learner.state_specs(specs), sizes)


def _remat_path(experiment: Experiment) -> str | None:
    """Returns the param that picks the policy, in the model or in the layer that it wraps."""
    model = experiment.model
    for path, params in [("model", model), ("model.network", getattr(model, "network", None))]:
        if isinstance(params, Params) and issubclass(class_of(params), BaseLayer):
            try:
                for policy in (None, "dots", "full"):
                    params.Copy().Set(remat=policy)
            except (ConfigError, AttributeError):
                continue
            return f"{path}.remat"
    return None


def _overhead(costs: Costs, sizes: dict[str, int]) -> float:
    """Returns the time that a device spends on anything but the model's own FLOPs, in FLOPs."""
    overhead = costs.recomputed_flops / math.prod(sizes.values())
    overhead += 3 * costs.accumulated * _IN_MEMORY
    span = 1
    for axis in reversed(AXES):
        span *= sizes[axis]
        per_byte = _TO_NEIGHBOUR if span <= _NEIGHBOURS else _ACROSS_NETWORK
        overhead += costs.sent[axis] * per_byte * _EXPOSED[axis]
    return overhead


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
