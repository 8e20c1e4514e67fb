"""Distributed Shampoo, a second-order rule with one preconditioner for each axis of a block."""

import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from trainer.config import Fraction, NonNegativeInt, PositiveFloat, PositiveInt
from trainer.optimizers import shampoo_blocks as blocks_lib
from trainer.optimizers.base import BaseOptimizer, Decay, descend
from trainer.optimizers.inverse_roots import inverse_roots

_INT16_MAX = 2**15 - 1


class Count(NamedTuple):
    count: jax.Array  # type: ignore[assignment]


class Root(NamedTuple):
    """The inverse roots for one axis: matrices, or int16 triangles and a scale for each."""

    root: jax.Array
    scale: jax.Array | None


class Slots(NamedTuple):
    """One variable's state. The lists have an item for each axis, with a row for each block."""

    statistics: list[jax.Array]
    preconditioner: list[Root]
    momentum: jax.Array
    graft_momentum: jax.Array | None
    graft_accumulator: jax.Array | None


class DistributedShampoo(BaseOptimizer):
    """Whitens each block of a gradient along each of its axes (arXiv:2002.09018).

    Shampoo gives a step its direction, and a simpler rule, the graft, gives it its norm. The
    devices of the mesh share out the inverse roots, and a root that fails keeps its last value.

    Attributes:
        block_size: The largest side of a block.
        beta1: The momentum.
        beta2: The decay of the statistics; at 1 they sum.
        matrix_epsilon: The first value of the statistics' diagonals, and the share of the largest
            eigenvalue that is added to all before a root is taken.
        diagonal_epsilon: Added to the root in the `adagrad` and `rmsprop` grafts.
        start_preconditioning_step: The number of first updates that follow the graft alone.
        preconditioning_compute_steps: The number of updates from one set of roots to the next.
        graft_type: The rule that sets the norm of each variable's step.
        nesterov: Whether the momentum is Nesterov's.
        merge_small_dims_block_size: Merges neighbouring axes while their product is at most this.
        best_effort_memory_usage_reduction: Whether to keep only the matrices' triangles, the roots
            in int16, and one bfloat16 momentum for both graft and Shampoo.
        batch_axis_name: The axis over which to share out the roots inside your own `jax.pmap`.
    """

    block_size: PositiveInt = 128
    beta1: Decay = 0.9
    beta2: Fraction = 0.999
    matrix_epsilon: PositiveFloat = 1e-6
    diagonal_epsilon: PositiveFloat = 1e-10
    start_preconditioning_step: NonNegativeInt = 5
    preconditioning_compute_steps: PositiveInt = 1
    graft_type: Literal["sgd", "adagrad", "rmsprop"] = "sgd"
    nesterov: bool = True
    merge_small_dims_block_size: PositiveInt | None = None
    best_effort_memory_usage_reduction: bool = False
    batch_axis_name: str | None = None

    def validate(self) -> None:
        is_adaptive = self.graft_type != "sgd"
        self.refuse_unless(is_adaptive, "graft_type=adagrad or rmsprop", "diagonal_epsilon")

    def slot_names(self) -> dict[str, str]:
        # A sum and an average differ in meaning, so a resume must not take one for the other.
        return {"graft_accumulator": "variance"} if self.graft_type == "rmsprop" else {}

    def _get_raw_grad_transformation(self, lr: optax.Schedule) -> optax.GradientTransformation:
        return optax.chain(optax.GradientTransformation(self._init, self._update), descend(lr))

    def _init(self, params: Any) -> tuple[Count, Any]:
        return Count(jnp.zeros((), jnp.int32)), jax.tree.map(self._first_slots, params)

    def _update(self, grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        (count,), slots = state
        leaves = jax.tree.leaves(grads)
        structure: Any = jax.tree.structure(grads)
        slots = list(map(self._accumulate, leaves, structure.flatten_up_to(slots)))
        slots = self._with_fresh_roots(slots, count)
        is_started = count >= self.start_preconditioning_step
        results = [self._step(g, s, is_started) for g, s in zip(leaves, slots, strict=True)]
        steps, slots = (structure.unflatten([result[i] for result in results]) for i in (0, 1))
        return steps, (Count(optax.safe_increment(count)), slots)

    def _blocking(self, array: jax.Array) -> blocks_lib.Blocking:
        return blocks_lib.Blocking.of(
            array.shape, self.block_size, self.merge_small_dims_block_size
        )

    def _first_slots(self, variable: jax.Array) -> Slots:
        blocking, zeros = self._blocking(variable), jnp.zeros_like(variable)
        blocks = math.prod(blocking.grid)
        eyes = [jnp.tile(jnp.eye(n, dtype=zeros.dtype), (blocks, 1, 1)) for n in blocking.block]
        is_small = self.best_effort_memory_usage_reduction
        return Slots(
            statistics=[self._packed(self.matrix_epsilon * eye) for eye in eyes],
            preconditioner=[self._stored_root(eye) for eye in eyes],
            momentum=zeros.astype(jnp.bfloat16) if is_small else zeros,
            graft_momentum=None if is_small else jnp.zeros_like(variable),
            graft_accumulator=None if self.graft_type == "sgd" else jnp.zeros_like(variable),
        )

    def _accumulate(self, grad: jax.Array, slots: Slots) -> Slots:
        def blend(old: jax.Array, new: jax.Array) -> jax.Array:
            return old + new if self.beta2 == 1 else self.beta2 * old + (1 - self.beta2) * new

        if grad.ndim:
            blocks = self._blocking(grad).cut(grad)
            grams = [self._packed(blocks_lib.gram(blocks, a)) for a in range(blocks.ndim - 1)]
            slots = slots._replace(statistics=list(map(blend, slots.statistics, grams)))
        if (old := slots.graft_accumulator) is not None:
            new = old + grad**2 if self.graft_type == "adagrad" else blend(old, grad**2)
            slots = slots._replace(graft_accumulator=new)
        return slots

    def _with_fresh_roots(self, slots: list[Slots], count: jax.Array) -> list[Slots]:
        if self.batch_axis_name is not None:
            try:
                jax.lax.axis_size(self.batch_axis_name)
            except NameError:
                raise self.invalid(
                    "batch_axis_name",
                    "is not the axis of an enclosing jax.pmap. On a mesh, set it to null.",
                ) from None

        def refresh(old: list[Root]) -> list[Root]:
            statistics = [self._unpacked(batch) for own in slots for batch in own.statistics]
            orders = [2 * len(own.statistics) for own in slots for _ in own.statistics]
            epsilon, axis_name = self.matrix_epsilon, self.batch_axis_name
            new = inverse_roots(statistics, orders, epsilon, axis_name)
            return list(map(self._root_or_last, new, old))

        roots = [root for own in slots for root in own.preconditioner]
        if self.preconditioning_compute_steps == 1:
            roots = refresh(roots)
        else:
            # A loop of one turn or none: over a stack of layers, a `cond` would run both branches.
            is_due = count % self.preconditioning_compute_steps == 0
            roots = jax.lax.fori_loop(0, is_due.astype(jnp.int32), lambda _, r: refresh(r), roots)
        rest = iter(roots)
        return [own._replace(preconditioner=[next(rest) for _ in own.statistics]) for own in slots]

    def _root_or_last(self, new: jax.Array, old: Root) -> Root:
        is_good = jnp.isfinite(new).all((1, 2))
        return jax.tree.map(
            lambda a, b: jax.vmap(jnp.where)(is_good, a, b), self._stored_root(new), old
        )

    def _step(self, grad: jax.Array, slots: Slots, is_started: jax.Array) -> tuple[Any, Slots]:
        graft = grad
        if slots.graft_accumulator is not None:
            graft = grad / (jnp.sqrt(slots.graft_accumulator) + self.diagonal_epsilon)
        step = graft
        if grad.ndim:
            blocking = self._blocking(grad)
            roots = [self._read_root(root) for root in slots.preconditioner]
            whitened = blocking.join(blocks_lib.precondition(blocking.cut(grad), roots))
            norm = optax.tree.norm(whitened)
            step = (
                whitened.reshape(grad.shape) / jnp.where(norm > 0, norm, 1) * optax.tree.norm(graft)
            )

        previous = slots.momentum.astype(grad.dtype)
        used = jnp.where(is_started, step, graft)
        if slots.graft_momentum is None:
            momentum = self.beta1 * previous + used
            slots = slots._replace(momentum=momentum.astype(slots.momentum.dtype))
        else:
            own, grafted = self.beta1 * previous + step, self.beta1 * slots.graft_momentum + graft
            momentum = jnp.where(is_started, own, grafted)
            slots = slots._replace(momentum=own, graft_momentum=grafted)
        return (used + self.beta1 * momentum if self.nesterov else momentum), slots

    def _packed(self, matrices: jax.Array) -> jax.Array:
        return blocks_lib.pack(matrices) if self.best_effort_memory_usage_reduction else matrices

    def _unpacked(self, stored: jax.Array) -> jax.Array:
        return blocks_lib.unpack(stored) if self.best_effort_memory_usage_reduction else stored

    def _stored_root(self, matrices: jax.Array) -> Root:
        if not self.best_effort_memory_usage_reduction:
            return Root(matrices, None)
        triangles = blocks_lib.pack(matrices)
        scale = jnp.abs(triangles).max(axis=1) / _INT16_MAX
        return Root(jnp.round(triangles / scale[:, None]).astype(jnp.int16), scale)

    def _read_root(self, stored: Root) -> jax.Array:
        root, scale = stored
        return root if scale is None else blocks_lib.unpack(root * scale[:, None])
