"""What every optimizer has besides its rule: a rate, regularization and clipping."""

import functools
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from trainer.config import Configurable, NonNegativeFloat, Params, PositiveFloat, Range, template
from trainer.core import paths
from trainer.core.weight_params import SKIP_LP_REGULARIZATION, WeightParams, weight_params
from trainer.optimizers.chain import Chain, widen
from trainer.optimizers.slots import ShardedGradientTransformation
from trainer.schedules import BaseSchedule, Constant

# The share of a running average that each step keeps.
Decay = Annotated[float, Range(at_least=0, below=1)]
NORM_CLIPS = ("clip_gradient_norm_to_value", "clip_gradient_single_norm_to_value")


class BaseOptimizer(Configurable):
    """The base of all optimizers. A subclass defines `_get_raw_grad_transformation`.

    Attributes:
        learning_rate: The rate, before the schedule.
        lr_schedule: A multiplier on the rate, read at the number of updates applied so far.
        l1_regularizer_weight: Adds this times sign(w) to the gradient.
        l2_regularizer_weight: Adds this times w to the gradient.
        decoupled_weight_decay: Shrinks w by this share, times the rate, at each update.
        skip_lp_1d_vectors: Whether L1, L2 and decay spare scalars and vectors.
        clip_gradient_norm_to_value: The largest norm of all gradients together.
        clip_gradient_single_norm_to_value: The largest norm of each variable's gradient.
        clip_gradient_value: The largest size of each element of a gradient, after L1 and L2.
        clip_weights: The largest size of each element of a variable, after the update.
    """

    learning_rate: NonNegativeFloat = 1e-3
    lr_schedule: Params[BaseSchedule] = template(Constant)
    l1_regularizer_weight: NonNegativeFloat | None = None
    l2_regularizer_weight: NonNegativeFloat | None = None
    decoupled_weight_decay: NonNegativeFloat | None = None
    skip_lp_1d_vectors: bool = False
    clip_gradient_norm_to_value: PositiveFloat | None = None
    clip_gradient_single_norm_to_value: PositiveFloat | None = None
    clip_gradient_value: PositiveFloat | None = None
    clip_weights: PositiveFloat | None = None

    def __post_init__(self) -> None:
        # Not in `validate`, which a user's subclass may override without calling it.
        super().__post_init__()
        self._schedule  # noqa: B018
        if all(getattr(self, name) is not None for name in NORM_CLIPS):
            raise self.invalid(NORM_CLIPS[1], f"excludes {NORM_CLIPS[0]}. Set one of them to null.")

    def _get_raw_grad_transformation(self, lr: optax.Schedule) -> optax.GradientTransformation:
        """Returns the rule: gradients in, changes to add to the variables out.

        Args:
            lr: Returns the rate of the update at hand, whatever count it is given. So the
                schedule goes on when the rule's own state is reset.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define _get_raw_grad_transformation(lr)."
        )

    def get_grad_transformation(self) -> ShardedGradientTransformation:
        """Returns this optimizer, with its clipping and decay, as an Optax transformation."""
        chain = Chain(self)

        def init(params: Any) -> Any:
            for path, variable in paths.flatten(params).items():
                self.check_variable(path, weight_params(jnp.shape(variable)))
            return chain.init(params)

        def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
            return chain.update(self.clip_by_norm(grads), state, params)

        return ShardedGradientTransformation(init, update, chain.init_partition_spec)

    def get_learning_rate(self, step: ArrayLike) -> jax.Array:
        """Returns the rate of the update that follows `step` updates."""
        multiplier = self._schedule.value_at(jnp.asarray(step))
        return self.learning_rate * jnp.asarray(multiplier, jnp.float32)

    def clip_by_norm(self, grads: Any, squares: Any = None) -> Any:
        """Applies the norm clip, if one is set. `squares` holds each gradient's squared norm."""
        joint, single = self.clip_gradient_norm_to_value, self.clip_gradient_single_norm_to_value
        if joint is None and single is None:
            return grads
        squares = jax.tree.map(squared_norm, grads) if squares is None else squares
        if joint is not None:
            factor = _shrinkage(sum(jax.tree.leaves(squares)), joint)
            return jax.tree.map(lambda grad: grad * factor, grads)
        return jax.tree.map(lambda grad, square: grad * _shrinkage(square, single), grads, squares)

    def regularizes(self, spec: WeightParams) -> bool:
        """Tells whether L1, L2 and decay, where they are set, apply to a variable."""
        is_spared = self.skip_lp_1d_vectors and len(spec.shape) <= 1
        return not is_spared and SKIP_LP_REGULARIZATION not in spec.collections

    def decays_variable(self, spec: WeightParams) -> bool:
        """Tells whether any setting pulls a variable towards zero."""
        return self.regularizes(spec) and self._has_decay

    @property
    def rule_name(self) -> str:
        """Names the rule that gives the slots their meaning. A resume refuses another."""
        return type(self).__name__

    def slot_names(self) -> dict[str, str]:
        """Maps fields of the rule's state to their names in checkpoints, where those differ."""
        return {}

    def check_variable(self, path: str, spec: WeightParams) -> None:
        """Override this to raise a `ConfigError` for a variable that the rule cannot train."""

    @property
    def _has_decay(self) -> bool:
        weights = self.l1_regularizer_weight, self.l2_regularizer_weight
        return any(weights) or bool(self.decoupled_weight_decay)

    @functools.cached_property
    def _schedule(self) -> BaseSchedule:
        return self.lr_schedule.Instantiate()


def squared_norm(array: ArrayLike) -> jax.Array:
    return jnp.sum(jnp.square(widen(array)))


def descend(lr: optax.Schedule) -> optax.GradientTransformation:
    """Multiplies by minus the rate. Unlike Optax's own, it keeps no count of its own."""
    return optax.scale(-lr(0))


def cap_rms(threshold: float | None) -> optax.GradientTransformation:
    """Scales each variable's update down to a root mean square of `threshold`."""
    return optax.identity() if threshold is None else optax.clip_by_block_rms(threshold)


def _shrinkage(square: Any, limit: Any) -> jax.Array:
    return limit / jnp.maximum(jnp.sqrt(square), limit)
