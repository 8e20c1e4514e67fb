"""Finds where a step first goes non-finite, for `--debug`."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from trainer.core import processes
from trainer.core.train_state import TrainState
from trainer.runs.feed import Block
from trainer.runs.program import Program
from trainer.runs.steps import batch_gradients


def find_non_finite(program: Program, state: TrainState, block: Block) -> str | None:
    """Runs a step again with probes, and names the first value that is not finite.

    Args:
        program: The run's program.
        state: The state before the step.
        block: The data, whose first row is the step's.
    """
    places: list[str] = []
    failed: set[int] = set()
    call_order: dict[str, int] = {}

    def record(index: int, is_at_fault: Any) -> None:
        if is_at_fault:
            failed.add(index)

    def probe(place: str, outputs: Any, inputs: Any = ()) -> None:
        # Blaming only what had finite inputs finds the origin under a scan too, where the order
        # of the probes is not the order of the computation.
        places.append(place)
        is_at_fault = _is_finite(inputs) & ~_is_finite(outputs)
        jax.debug.callback(functools.partial(record, len(places) - 1), is_at_fault)

    def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if context.method_name != "__call__" or not module.scope or not module.path:
            return method(*args, **kwargs)
        layer = "/".join(module.path)
        call_order.setdefault(layer, len(call_order))
        result = method(*args, **kwargs)
        probe(f"the output of the layer {layer}", result, (args, kwargs))
        return result

    def again(state: TrainState, block: Block, key: jax.Array) -> None:
        batch = {name: x[0] for name, x in block.items()}
        for name, x in batch.items():
            probe(f"the batch's {name!r}", x)
        for path in program.specs:
            probe(f"the variable {path}", state.mdl_vars[path])
        with nn.intercept_methods(intercept):
            result = batch_gradients(program, state, batch, key)
        for name, sums in result.sums.items():
            probe(f"the metric {name!r}", sums)
        for path, value in result.statistics.items():
            probe(f"the new value of {path}", value)
        # Gradients flow from the last layer to the first.
        used = sorted(program.specs, key=lambda path: call_order.get(path.rpartition("/")[0], -1))
        for path in reversed(used):
            probe(f"the gradient of {path}", result.grads.get(path))

    with program.in_mesh():
        jax.block_until_ready(jax.jit(again)(state, block, program.root_key()))
    jax.effects_barrier()
    first = -processes.largest(-min(failed, default=len(places)))[0]
    return f"the first value that is not finite is {places[first]}" if first < len(places) else None


def _is_finite(tree: Any) -> jax.Array:
    arrays = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]
    floats = [x for x in arrays if jnp.issubdtype(x.dtype, jnp.floating)]
    return jnp.array([True, *(jnp.isfinite(x).all() for x in floats)]).all()
