"""What a training step costs, read from its trace. Nothing is compiled or allocated."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.core.weight_params import WeightParams
from trainer.partitioning import BATCH_AXES
from trainer.partitioning.dimensions import Dimension, Dimensions
from trainer.partitioning.lifetimes import lifetimes
from trainer.partitioning.sharding import axes_of, bytes_per_device, parts_of
from trainer.partitioning.timeline import MATMULS, Timeline, Value
from trainer.runs import steps
from trainer.runs.program import Program


def model_flops(program: Program) -> float:
    """Returns the matmul and convolution FLOPs of one step's forward and backward passes.

    They are those of all devices together, less what rematerialization repeats and what the
    optimizer does. It traces the gradient once.
    """
    operations = _trace(program, steps.batch_gradients)[0].operations
    return float(sum(operation.flops for operation in operations if not operation.recomputed))


@dataclasses.dataclass(frozen=True)
class Costs:
    """One step's costs on one mesh.

    Attributes:
        activations: The most bytes that a device holds besides the state: activations, gradients,
            gathered variables and the optimizer's temporaries.
        flops: The matmul and convolution FLOPs of all devices, each counted once.
        recomputed_flops: Those that rematerialization adds.
        sent: The bytes that a device sends along each mesh axis.
        accumulated: The bytes of gradient that a device adds up over the microbatches.
    """

    activations: int
    flops: int
    recomputed_flops: int
    sent: dict[str, int]
    accumulated: int


class CostModel:
    """One trace of a step, from which its costs on any mesh and with any microbatches follow."""

    def __init__(self, program: Program) -> None:
        """`program` has one microbatch."""
        timeline, state, batch = _trace(program, steps.train_step)
        self._operations, self._variables = timeline.operations, state.mdl_vars
        self._dimensions = Dimensions(timeline)
        self._classes = functools.cache(self._dimensions.of)
        self._batch = {self._dimensions.find(value, 1) for value in batch.values()}
        self._spans, self._shown = lifetimes(timeline)
        self._trained = [p for p, a in program.assignments.items() if a.optimizer or a.overwritten]
        self._itemsize = jnp.dtype(program.experiment.precision).itemsize
        self._matmuls = [operation for operation in self._operations if operation.name in MATMULS]

    def costs(
        self, sizes: Mapping[str, int], specs: Mapping[str, WeightParams], microbatches: int
    ) -> Costs:
        """Returns the costs on a mesh of these sizes, over which `specs` are placed."""
        share = _Shares(self, sizes, specs, microbatches)
        gradients = sum(bytes_per_device(specs[path], sizes) for path in self._trained)
        recomputed = sum(operation.flops for operation in self._matmuls if operation.recomputed)
        return Costs(
            activations=self._peak(share) + gradients * (microbatches > 1),
            flops=sum(operation.flops for operation in self._matmuls) - recomputed,
            recomputed_flops=recomputed,
            sent={axis: round(n * microbatches) for axis, n in self._sent(share, specs).items()},
            accumulated=gradients * (microbatches - 1),
        )

    def _peak(self, share: "_Shares") -> int:
        spans = [(share.held(value), *span) for value, span in self._spans.items()]
        # A matmul with the batch needs a variable, or yields its gradient, whole along `data`.
        whole: dict[Value, tuple[int, int]] = {}
        for time, operation in enumerate(self._operations):
            if operation.name in (*MATMULS, "gather", "scatter-add"):
                values = [*operation.inputs, *operation.outputs]
                for value in values if any(map(share.has_batch, values)) else ():
                    value = self._shown.get(value, value)
                    whole[value] = whole.get(value, (time,))[0], time
        for value, span in whole.items():
            if share.gathered(value) > share.held(value):
                spans.append((share.gathered(value), *span))
        changes = np.zeros(len(self._operations) + 2)
        for size, first, last in spans:
            changes[first] += size
            changes[last + 1] -= size
        return round(changes.cumsum().max())

    def _sent(self, share: "_Shares", specs: Mapping[str, WeightParams]) -> dict[str, float]:
        """Counts one microbatch's collectives as rings, in which a reduction takes two rounds."""
        sizes = share.sizes
        sent = dict.fromkeys(sizes, 0.0)
        for path, spec in specs.items():
            used = {axis for split in spec.full_split for axis in axes_of(split, list(sizes), path)}
            shard = math.prod(spec.full_shape) / parts_of(spec, sizes) * self._itemsize
            is_trained = path in self._trained
            for axis in BATCH_AXES:
                if axis in used:  # It is gathered for each pass, and its gradient is scattered.
                    sent[axis] += (2 + is_trained) * (sizes[axis] - 1) * shard
                elif is_trained:
                    sent[axis] += 2 * (1 - 1 / sizes[axis]) * shard
        for operation in self._matmuls:
            result = operation.outputs[0]
            if share.has_mdl(operation.inputs[0]) and not share.has_mdl(result):
                sent["mdl"] += 2 * (1 - 1 / sizes["mdl"]) * share.gathered(result) * operation.trips
        return sent


class _Shares:
    """How much of each value one device has."""

    def __init__(
        self,
        model: CostModel,
        sizes: Mapping[str, int],
        specs: Mapping[str, WeightParams],
        microbatches: int,
    ) -> None:
        self.sizes, self._classes, self._batch = sizes, model._classes, model._batch
        self._batch_parts = microbatches * math.prod(sizes[axis] for axis in BATCH_AXES)
        self._mdl: set[Dimension] = set()
        self._parts_by_shape: dict[tuple[int, ...], int] = {}
        for path, spec in specs.items():
            for dimension, split in zip(
                self._classes(model._variables[path]), spec.full_split, strict=True
            ):
                # A split vector is gathered. Only matrices make activations follow them.
                if len(spec.shape) > 1 and "mdl" in axes_of(split, list(sizes), path):
                    self._mdl.add(dimension)
            for shape in map(_outline, (spec.shape, spec.full_shape)):
                parts = parts_of(spec, sizes)
                self._parts_by_shape[shape] = min(parts, self._parts_by_shape.get(shape, parts))

    def has_batch(self, value: Value) -> bool:
        return not self._batch.isdisjoint(self._classes(value))

    def has_mdl(self, value: Value) -> bool:
        return not self._mdl.isdisjoint(self._classes(value))

    def gathered(self, value: Value) -> float:
        """Returns its bytes when only the batch and `mdl` split it."""
        parts = max(
            (
                math.gcd(size, self.sizes["mdl"])
                for size, dimension in zip(value.shape, self._classes(value), strict=True)
                if dimension in self._mdl
            ),
            default=1,
        )
        return value.nbytes / parts / (self._batch_parts if self.has_batch(value) else 1)

    def held(self, value: Value) -> float:
        """Returns its bytes at rest. What is shaped like a variable is split as that is."""
        parts = None if self.has_batch(value) else self._parts_by_shape.get(_outline(value.shape))
        return value.nbytes / parts if parts else self.gathered(value)


def _outline(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(size for size in shape if size > 1))


def _trace(program: Program, step: Any) -> tuple[Timeline, Any, dict[str, Value]]:
    """Returns a step's timeline, and its state and batch with the timeline's values as leaves."""
    batch = program.abstract_batch(program.experiment.microbatches, program.microbatch_size)
    arguments = program.abstract_state(), batch, program.root_key()
    with program.in_mesh():
        timeline = Timeline(jax.make_jaxpr(functools.partial(step, program))(*arguments))
    state, batch, _ = jax.tree.unflatten(jax.tree.structure(arguments), timeline.inputs)
    return timeline, state, batch
