"""The pure training and evaluation steps."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trainer.core.errors import ConfigError, suggest
from trainer.core.summaries import JaxContext
from trainer.core.train_state import TrainState
from trainer.models.base import Batch, weighted_sums
from trainer.models.functions import Variables
from trainer.partitioning import constrain
from trainer.runs.program import Program, key_for

# In an eval block, this marks the rows that are examples and not padding.
IS_REAL = "_is_real"

_ROW_KEYS = ("step", "split", "examples", "learning_rate", "grad_norm", "skipped_steps")


class Report(NamedTuple):
    """What one step tells the host.

    Attributes:
        sums: Each metric's weighted sum and total weight.
        summaries: The rates, the norms, and what layers logged.
        skipped: Whether the update was skipped.
    """

    sums: dict[str, tuple[Any, Any]]
    summaries: dict[str, Any]
    skipped: Any


class Gradients(NamedTuple):
    """The result of some examples. `grads` are those of their mean loss, times the loss scale."""

    grads: Variables
    statistics: Variables
    sums: dict[str, tuple[jax.Array, jax.Array]]
    summaries: dict[str, jax.Array]


def train_step(
    program: Program, state: TrainState, batch: Batch, root_key: jax.Array
) -> tuple[TrainState, Report]:
    """Advances the state by one batch, whose arrays are [microbatches, examples, ...]."""
    result = batch_gradients(program, state, batch, root_key)
    grads = {path: result.grads.get(path) for path in state.mdl_vars}
    with JaxContext.new_context() as context:
        new = program.learner.step(state, grads, program.specs, statistics=result.statistics)
    skipped = new.extra["skipped_steps"] - state.extra["skipped_steps"]
    return new, Report(result.sums, {**result.summaries, **context.summaries}, skipped)


def eval_step(
    program: Program, variables: Variables, batch: Batch, root_key: jax.Array
) -> tuple[None, Report]:
    """Measures one padded batch, whose arrays are [1, examples, ...]."""
    examples = {name: x[0] for name, x in batch.items()}
    is_real = examples.pop(IS_REAL)
    inputs = program.model_inputs(examples)
    key = key_for(root_key, -1)
    metrics = program.model.apply(variables, "compute_metrics", inputs, key=key, train=False).result
    return None, Report(weighted_sums(metrics, is_real), {}, 0)


def batch_gradients(
    program: Program, state: TrainState, batch: Batch, root_key: jax.Array
) -> Gradients:
    """Returns the gradients of the whole batch, a microbatch at a time."""
    key, count = key_for(root_key, state.step), program.experiment.microbatches

    @jax.jit  # So that finding the shapes and running the loop share one trace.
    def part(statistics: Variables, index: jax.Array) -> Gradients:
        variables = {**state.mdl_vars, **statistics}
        microbatch = {name: x[index] for name, x in batch.items()}
        scale = program.learner.loss_scale_of(state)
        return _gradients(program, variables, microbatch, jax.random.fold_in(key, index), scale)

    statistics = {p: state.mdl_vars[p] for p in program.model.statistics}
    if count == 1:
        return part(statistics, jnp.int32(0))
    loss_name = program.learner.loss_name
    is_maximum = {path: a.overwritten for path, a in program.assignments.items()}

    def add(index: jax.Array, total: Gradients) -> Gradients:
        new = part(total.statistics, index)
        weight = new.sums[loss_name][1]

        def combine(path: str, old: jax.Array, grad: jax.Array) -> jax.Array:
            if is_maximum[path]:
                return jnp.where(index == 0, grad, jnp.maximum(old, grad))
            # A microbatch of padding alone adds nothing, even if its gradient is NaN.
            return old + jnp.where(weight != 0, weight * grad, 0)

        return Gradients(
            {path: combine(path, total.grads[path], grad) for path, grad in new.grads.items()},
            new.statistics,
            jax.tree.map(jnp.add, total.sums, new.sums),
            jax.tree.map(lambda old, value: old + value / count, total.summaries, new.summaries),
        )

    zeros = jax.tree.map(jnp.zeros_like, part.eval_shape(statistics, jnp.int32(0)))
    total = zeros._replace(statistics=statistics)
    total = jax.lax.fori_loop(np.int32(0), np.int32(count), add, total, unroll=program.avoids_loops)
    weight = _nonzero(total.sums[loss_name][1])
    return total._replace(
        grads={p: g if is_maximum[p] else g / weight for p, g in total.grads.items()}
    )


def _gradients(
    program: Program, variables: Variables, batch: Batch, key: jax.Array, scale: jax.Array | float
) -> Gradients:
    inputs = program.model_inputs(batch)

    def scaled_loss(trained: Variables) -> tuple[jax.Array, Any]:
        applied = program.model.apply(
            {**variables, **trained}, "compute_metrics", inputs, key=key, train=True
        )
        sums = weighted_sums(applied.result, jnp.ones(program.microbatch_size))
        _check_names(program, sums, applied.summaries)
        total, weight = sums[program.learner.loss_name]
        return scale * total / _nonzero(weight), (applied.statistics, sums, applied.summaries)

    trained = {
        p: variables[p] for p, a in program.assignments.items() if a.optimizer or a.overwritten
    }
    grads, rest = jax.grad(scaled_loss, has_aux=True)(trained)
    return Gradients(
        {p: constrain(g, *program.specs[p].full_split) for p, g in grads.items()}, *rest
    )


def _nonzero(weight: jax.Array) -> jax.Array:
    return jnp.where(weight == 0, 1, weight)


def _check_names(program: Program, sums: Mapping[str, Any], summaries: Mapping[str, Any]) -> None:
    if program.learner.loss_name not in sums:
        hint = suggest(program.learner.loss_name, sums)
        raise program.learner.invalid("loss_name", f"is not a metric of the model. {hint}")
    for name in sums:
        if name in _ROW_KEYS:
            raise ConfigError(f"The model has a metric {name!r}, which the log uses. Rename it.")
    for name in summaries:
        if name in _ROW_KEYS or name in sums:
            raise ConfigError(f"The model has a summary {name!r}, which the log uses. Rename it.")
