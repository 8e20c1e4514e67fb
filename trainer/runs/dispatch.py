"""Runs several steps in one call of one executable."""

import functools
from concurrent.futures import Future
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.core import platforms
from trainer.core.background import compile_in_background
from trainer.core.errors import ConfigError
from trainer.runs import metrics, steps
from trainer.runs.feed import Block
from trainer.runs.program import Program
from trainer.runs.steps import Report


class Repeated:
    """A step, looped over a block's first rows. It is traced now, and compiled when asked.

    The number of rows is known only at run time, so one executable can stop at any step. That
    also makes a resumed run repeat an unbroken one bit for bit.

    Attributes:
        block: Stand-ins for a block.
        report: The structure of one step's report.
        traced: JAX's trace of the whole loop.
    """

    report: Any

    def __init__(self, program: Program, *, train: bool) -> None:
        self._program = program
        microbatches = program.experiment.microbatches if train else 1
        shape = (program.capacity, microbatches, program.microbatch_size)
        self.block = program.abstract_batch(*shape, sharding=program.block_sharding)
        state: Any = program.abstract_state()
        if not train:
            state = state.mdl_vars
            self.block[steps.IS_REAL] = jax.ShapeDtypeStruct(
                shape, bool, sharding=program.block_sharding
            )
        step = jax.jit(functools.partial(steps.train_step if train else steps.eval_step, program))

        def repeat(state: Any, block: Block, count: jax.Array, key: jax.Array) -> Any:
            def row(index: jax.Array) -> Block:
                return {
                    name: jax.lax.dynamic_index_in_dim(x, index, 0, False)
                    for name, x in block.items()
                }

            def body(index: jax.Array, carry: Any) -> Any:
                new, report = step(carry[0] if train else state, row(index), key)
                values = jnp.stack([jnp.float32(value) for value in jax.tree.leaves(report)])
                return new, jax.lax.dynamic_update_index_in_dim(carry[1], values, index, 0)

            self.report = jax.tree.structure(step.eval_shape(state, row(count), key)[1])
            table = jnp.zeros((program.capacity, self.report.num_leaves))
            carry = state if train else None, table
            return (
                jax.lax.fori_loop(0, count, body, carry)
                if len(table) > 1
                else body(count - 1, carry)
            )

        outputs = (program.shardings if train else None, program.replicated)
        count, key = (
            jax.ShapeDtypeStruct(shape, dtype, sharding=program.replicated)
            for shape, dtype in [((), np.int32), ((2,), np.uint32)]
        )
        jitted = jax.jit(repeat, donate_argnums=(0,) if train else (), out_shardings=outputs)
        with program.in_mesh():
            self.traced = jitted.trace(state, self.block, count, key)

    @functools.cached_property
    def compiled(self) -> Future[Any]:
        """The executable. Compiling on another thread leaves this one free to handle signals."""
        with self._program.in_mesh():
            lowered = self.traced.lower()
        return compile_in_background(lowered, compiler_options(self._program))

    def metric_names(self) -> list[str]:
        """Returns the names of the model's metrics, derived ones included."""
        sums = self.report.unflatten([0.0] * self.report.num_leaves).sums
        return list(metrics.means({name: [0.25, 1.0] for name in sums}, self._program.model.model))

    def start(self, state: Any, block: Block, count: int) -> tuple[Any, jax.Array]:
        """Starts `count` steps. Returns the next state, and a table for `reports`."""
        return self.compiled.result()(state, block, np.int32(count), self._program.root_key())

    def reports(self, table: jax.Array, count: int) -> list[Report]:
        """Waits for the steps, so that only one dispatch is ever in flight."""
        rows = np.asarray(table.addressable_data(0))[:count].tolist()
        return [self.report.unflatten(row) for row in rows]


def compiler_options(program: Program) -> dict[str, Any]:
    experiment = program.experiment
    options: dict[str, Any] = (
        {"xla_gpu_deterministic_ops": True} if experiment.deterministic else {}
    )
    model = program.model.model
    unrolled_remat = getattr(model, "remat", None) and not getattr(model, "scan_layers", False)
    if unrolled_remat and platforms.current().name == "cpu":
        # XLA:CPU would drop the barriers that keep recomputation late, and so save no memory.
        options["xla_disable_hlo_passes"] = "cse_barrier_expander"
    return {**options, **(experiment.compiler_options or {})}


def check_compiler_options(program: Program) -> None:
    """Refuses options that this XLA does not know, by compiling an empty function with them."""
    if options := compiler_options(program):
        try:
            jax.jit(lambda: 0).lower().compile(options)
        except (jax.errors.JaxRuntimeError, TypeError) as error:
            raise ConfigError(
                f"XLA refuses compiler_options={options}: {error}\n"
                "Its options change between releases of JAX. compiler_options=null drops them all."
            ) from None
