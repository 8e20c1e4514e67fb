"""One optimizer's chain of four: L1; L2 and the value clip; the rule; decay and the weight clip."""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from trainer.core.errors import ConfigError
from trainer.core.weight_params import WeightParams, weight_params
from trainer.optimizers import slots, vectorization

if TYPE_CHECKING:
    from trainer.optimizers.base import BaseOptimizer


class ChainState(NamedTuple):
    """The state of each link. The last link counts the updates, for the schedule."""

    l1: optax.EmptyState
    l2: optax.EmptyState
    rule: Any
    updates: Any

    @classmethod
    def of(cls, rule: Any, updates: Any) -> "ChainState":
        return cls(optax.EmptyState(), optax.EmptyState(), rule, updates)


@dataclasses.dataclass(frozen=True)
class Chain:
    """An optimizer at work on a tree of variables, in float32 at least.

    Attributes:
        optimizer: The settings and the rule.
        regularized: For each variable, whether L1, L2 and decay apply. By default ranks decide.
        stack: Any one of the variables, if the rule is to run on each slice of their prefix.
    """

    optimizer: "BaseOptimizer"
    regularized: Any = None
    stack: WeightParams | None = None

    def init(self, variables: Any) -> ChainState:
        rule = vectorization.over_prefix(self._init_rule, self.stack)(variables)
        return ChainState.of(rule, jnp.zeros((), jnp.int32))

    def init_partition_spec(self, specs: Any) -> ChainState:
        """Returns a tree that mirrors the state, with weight params as leaves."""
        stack = self.stack
        specs = jax.tree.map(vectorization.one_slice if stack else vectorization.whole_stack, specs)
        # A rule may compute with its rate at once, which a mesh with no devices does not allow.
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            rule = self._rule(self.optimizer.learning_rate)
        describe = getattr(rule, "init_partition_spec", None)
        rule = describe(specs) if describe else slots.derive_specs(self._init_rule, specs)
        if stack:
            rule = jax.tree.map(lambda spec: vectorization.stacked_like(spec, stack), rule)
        return ChainState.of(rule, scalar_spec(jnp.int32))

    def update(self, grads: Any, state: ChainState, variables: Any) -> tuple[Any, ChainState]:
        """Returns the changes to add to the variables, in their dtypes, and the next state."""
        p = self.optimizer
        if variables is None and (p._has_decay or p.clip_weights):
            raise ConfigError("Decay and clip_weights need update(grads, state, variables).")
        like = grads if variables is None else variables
        regularized = self.regularized
        if regularized is None:
            regularized = jax.tree.map(lambda w: p.regularizes(weight_params(jnp.shape(w))), like)
        grads, variables = jax.tree.map(widen, (grads, variables))
        weights = grads if variables is None else variables  # Unread without variables.
        rate = p.get_learning_rate(state.updates)

        def before_rule(grad: jax.Array, w: jax.Array, is_regularized: bool) -> jax.Array:
            if is_regularized and p.l1_regularizer_weight:
                grad = grad + p.l1_regularizer_weight * jnp.sign(w)
            if is_regularized and p.l2_regularizer_weight:
                grad = grad + p.l2_regularizer_weight * w
            return clip(grad, p.clip_gradient_value)

        def apply_rule(grads: Any, rule_state: Any, variables: Any) -> tuple[Any, Any]:
            rule = optax.with_extra_args_support(self._rule(rate))
            typed = _with_keys(rule_state, rule, grads)
            changes, new = rule.update(grads, typed, variables, regularized=regularized)
            # A loop's carry must keep its types, whatever the rule promotes them to.
            return changes, jax.tree.map(lambda a, b: _stored(a).astype(b.dtype), new, rule_state)

        def after_rule(change: jax.Array, w: jax.Array, is_regularized: bool) -> jax.Array:
            if is_regularized and p.decoupled_weight_decay:
                change = change - (rate * p.decoupled_weight_decay) * w
            return change if p.clip_weights is None else clip(w + change, p.clip_weights) - w

        grads = jax.tree.map(before_rule, grads, weights, regularized)
        apply_to_slices = vectorization.over_prefix(apply_rule, self.stack)
        changes, rule_state = apply_to_slices(grads, state.rule, variables)
        changes = jax.tree.map(after_rule, changes, weights, regularized)
        changes = jax.tree.map(lambda change, w: change.astype(jnp.result_type(w)), changes, like)
        return changes, ChainState.of(rule_state, optax.safe_increment(state.updates))

    def _rule(self, rate: Any) -> optax.GradientTransformation:
        return self.optimizer._get_raw_grad_transformation(lambda _: rate)

    def _init_rule(self, variables: Any) -> Any:
        rule = self._rule(self.optimizer.get_learning_rate(0))
        return jax.tree.map(_stored, rule.init(jax.tree.map(widen, variables)))


def widen(array: ArrayLike) -> jax.Array:
    """Casts to float32, unless the array is wider."""
    return jnp.asarray(array, jnp.promote_types(jnp.result_type(array), jnp.float32))


def clip(array: jax.Array, limit: float | None) -> jax.Array:
    return array if limit is None else jnp.clip(array, -limit, limit)


def scalar_spec(dtype: Any) -> WeightParams:
    return weight_params((), dtype=dtype, tensor_split_dims_mapping=())


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _stored(leaf: Any) -> jax.Array:
    """Returns an array that a checkpoint can hold: no weak type, and a key as its bits."""
    leaf = jnp.asarray(leaf)
    return jax.random.key_data(leaf) if _is_key(leaf) else jnp.asarray(leaf, leaf.dtype)


def _with_keys(state: Any, rule: optax.GradientTransformation, variables: Any) -> Any:
    """Turns the bits of random keys back into keys."""
    if not any(leaf.dtype == jnp.uint32 for leaf in jax.tree.leaves(state)):
        return state

    def restore(leaf: jax.Array, made: Any) -> jax.Array:
        return jax.random.wrap_key_data(leaf, dtype=made.dtype) if _is_key(made) else leaf

    return jax.tree.map(restore, state, jax.eval_shape(rule.init, variables))
