"""Finds where a step first goes non-finite, for `--debug`."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from trainer.core import processes
from trainer.core.train_state import TrainState
from trainer.runs.dispatch import Block
from trainer.runs.program import Program
from trainer.runs.steps import batch_gradients


def find_non_finite(program: Program, state: TrainState, block: Block, step: int) -> str | None:
    """Runs a block's first step again with probes, and names the first value that is not finite.

    Args:
        program: The run's program.
        state: The state after that step. A skipped step left its variables as they were.
        block: The step's data.
        step: The number of steps before it, which decides its random key.
    """
    places: list[str] = []
    failed: set[int] = set()

    def record(index: int, is_finite: Any) -> None:
        if not is_finite:
            failed.add(index)

    def probe(place: str, tree: Any) -> None:
        floats = [
            x
            for x in jax.tree.leaves(tree)
            if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating)
        ]
        if floats:
            places.append(place)
            is_finite = jnp.stack([jnp.isfinite(x).all() for x in floats]).all()
            jax.debug.callback(functools.partial(record, len(places) - 1), is_finite)

    def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        result = method(*args, **kwargs)
        if context.method_name == "__call__" and context.module.scope and context.module.path:
            probe(f"the output of the layer {'/'.join(context.module.path)}", result)
        return result

    def again(state: TrainState, block: Block, key: jax.Array) -> None:
        batch = {name: x[0] for name, x in block.items()}
        for name, x in batch.items():
            probe(f"the batch's {name!r}", x)
        for path, value in state.mdl_vars.items():
            probe(f"the variable {path}", value)
        with nn.intercept_methods(intercept):
            result = batch_gradients(program, state.replace(step=jnp.int32(step)), batch, key)
        for name, sums in result.sums.items():
            probe(f"the metric {name!r}", sums)
        for path, value in result.statistics.items():
            probe(f"the new value of {path}", value)
        # Gradients flow from the last variable to the first.
        for path in reversed(program.specs):
            probe(f"the gradient of {path}", result.grads.get(path))

    with program.in_mesh():
        jax.block_until_ready(jax.jit(again)(state, block, program.root_key()))
    jax.effects_barrier()
    first = -processes.largest(-min(failed, default=len(places)))[0]
    return f"the first value that is not finite is {places[first]}" if first < len(places) else None
