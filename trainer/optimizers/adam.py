"""Adam and its relatives."""

import math
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from trainer import config
from trainer.config import NonNegativeFloat, PositiveFloat
from trainer.optimizers.base import BaseOptimizer, Decay, cap_rms, descend

BiasCorrection = Literal["moments", "step_size", "none"]


class AdamState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    mean: Any
    variance: Any
    max_variance: Any


class Adam(BaseOptimizer):
    """Steps by m / (√(v + epsilon_root) + epsilon) (arXiv:1412.6980).

    Attributes:
        beta1: The decay of m, the average gradient.
        beta2: The decay of v, the average squared gradient.
        epsilon: Added to the root.
        epsilon_root: Added under the root.
        amsgrad: Whether to use the largest v so far.
        clip_threshold: The largest root mean square of a variable's step, before the rate.
        bias_correction: `moments` divides m and v by 1 − βᵗ; `step_size` scales the step by
            √(1 − β₂ᵗ) / (1 − β₁ᵗ) instead, as Keras does; `none` does neither.
    """

    beta1: Decay = 0.9
    beta2: Decay = 0.999
    epsilon: NonNegativeFloat = 1e-8
    epsilon_root: NonNegativeFloat = 0.0
    amsgrad: bool = False
    clip_threshold: PositiveFloat | None = None
    bias_correction: BiasCorrection = "moments"

    @classmethod
    def ParamsA(cls) -> config.Params[Self]:
        """Returns Lingvo's first preset for Transformers."""
        return cls.Params().Set(beta2=0.997, epsilon=1e-9, clip_threshold=1.0)

    @classmethod
    def ParamsB(cls) -> config.Params[Self]:
        """Returns Lingvo's second preset, whose variance adapts faster."""
        return cls.ParamsA().Set(beta2=0.98)

    def _get_raw_grad_transformation(self, lr: optax.Schedule) -> optax.GradientTransformation:
        direction = _scale_by_adam(self, self.amsgrad, self.bias_correction)
        return optax.chain(direction, cap_rms(self.clip_threshold), descend(lr))


class AdamW(Adam):
    """Adam with decoupled weight decay (arXiv:1711.05101)."""

    decoupled_weight_decay: NonNegativeFloat | None = 0.01

    @property
    def rule_name(self) -> str:
        return "Adam" if type(self) is AdamW else super().rule_name


class Lamb(BaseOptimizer):
    """Adam's step plus decay, rescaled to the norm of each variable (arXiv:1904.00962).

    Attributes:
        beta1: The decay of the average gradient.
        beta2: The decay of the average squared gradient.
        epsilon: Added to the root.
        epsilon_root: Added under the root.
        weight_decay: Adds this times w to the step before it is rescaled.
    """

    beta1: Decay = 0.9
    beta2: Decay = 0.999
    epsilon: NonNegativeFloat = 1e-6
    epsilon_root: NonNegativeFloat = 0.0
    weight_decay: NonNegativeFloat = 0.0

    @property
    def _has_decay(self) -> bool:
        return super()._has_decay or self.weight_decay > 0

    def _get_raw_grad_transformation(self, lr: optax.Schedule) -> optax.GradientTransformation:
        def decayed(step: jax.Array, w: jax.Array, is_regularized: bool) -> jax.Array:
            return step + self.weight_decay * w if is_regularized and self.weight_decay else step

        def add_decay(steps: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
            return jax.tree.map(decayed, steps, params, extra["regularized"]), state

        return optax.chain(
            _scale_by_adam(self, amsgrad=False, bias_correction="moments"),
            optax.GradientTransformationExtraArgs(optax.init_empty_state, add_decay),
            optax.scale_by_trust_ratio(),
            descend(lr),
        )


def one_minus_power(beta: float, count: jax.Array) -> jax.Array:
    """Returns 1 − beta^count, without the cancellation that float32 suffers near beta = 1."""
    return -jnp.expm1(count * math.log(beta)) if beta else jnp.where(count > 0, 1.0, 0.0)


def _scale_by_adam(
    p: Adam | Lamb, amsgrad: bool, bias_correction: BiasCorrection
) -> optax.GradientTransformation:
    """Optax's Adam with every bias correction folded into scalars, which saves two divisions."""

    def init(params: Any) -> AdamState:
        mean, variance = optax.tree.zeros_like((params, params))
        largest = optax.tree.zeros_like(params) if amsgrad else None
        return AdamState(jnp.zeros((), jnp.int32), mean, variance, largest)

    def update(grads: Any, state: AdamState, params: Any = None) -> tuple[Any, AdamState]:
        count = optax.safe_increment(state.count)
        mean = optax.tree.update_moment(grads, state.mean, p.beta1, 1)
        variance = optax.tree.update_moment(grads, state.variance, p.beta2, 2)
        largest = jax.tree.map(jnp.maximum, state.max_variance, variance) if amsgrad else None

        scale: Any = 1.0
        epsilon: Any = p.epsilon
        epsilon_root: Any = p.epsilon_root
        if bias_correction != "none":
            filled = one_minus_power(p.beta2, count)
            scale = jnp.sqrt(filled) / one_minus_power(p.beta1, count)
            if bias_correction == "moments":
                epsilon, epsilon_root = epsilon * jnp.sqrt(filled), epsilon_root * filled

        def step(m: jax.Array, v: jax.Array) -> jax.Array:
            return scale * m / (jnp.sqrt(v + epsilon_root if p.epsilon_root else v) + epsilon)

        steps = jax.tree.map(step, mean, largest if amsgrad else variance)
        return steps, AdamState(count, mean, variance, largest)

    return optax.GradientTransformation(init, update)
