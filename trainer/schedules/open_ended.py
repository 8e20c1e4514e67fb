"""Schedules that keep decaying, so that a run's length need not be known in advance."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from trainer.config import Fraction, NonNegativeFloat, NonNegativeInt, PositiveInt
from trainer.schedules.base import BaseSchedule, as_float


class Transformer(BaseSchedule):
    """model_dim^−½·min(t·W^−3/2, t^−½) with t = step + 1 (arXiv:1706.03762).

    Attributes:
        warmup_steps: The length of the rise; W is this times `worker_replicas`.
        model_dim: The width of the model.
        worker_replicas: A factor on the length of the rise.
        decay_end: The step from which the multiplier stays as it is.
    """

    warmup_steps: PositiveInt = 4000
    model_dim: PositiveInt = 512
    worker_replicas: PositiveInt = 1
    decay_end: PositiveInt | None = None

    def value_at(self, step: ArrayLike) -> jax.Array:
        t = as_float(step if self.decay_end is None else jnp.minimum(step, self.decay_end)) + 1
        warmup = self.warmup_steps * self.worker_replicas
        return self.model_dim**-0.5 * jnp.minimum(t * warmup**-1.5, jax.lax.rsqrt(t))


class SqrtDecay(BaseSchedule):
    """multiplier / √max(step − offset, decay_start).

    Attributes:
        decay_start: The number of steps, after `offset`, for which the value is constant.
        multiplier: A factor on the value.
        offset: Subtracted from the step.
    """

    decay_start: PositiveInt = 10_000
    multiplier: NonNegativeFloat = 1.0
    offset: float = 0.0

    def value_at(self, step: ArrayLike) -> jax.Array:
        steps = jnp.maximum(as_float(step) - self.offset, self.decay_start)
        return self.multiplier * jax.lax.rsqrt(steps)


class LinearRampupSqrtDecay(BaseSchedule):
    """peak·min(s/W, √(W/s)) with s = max(step, 1).

    Attributes:
        peak: The multiplier at the end of the warm-up.
        warmup_steps: W, the step of the peak.
    """

    peak: NonNegativeFloat = 1.0
    warmup_steps: PositiveInt = 4000

    def value_at(self, step: ArrayLike) -> jax.Array:
        progress = jnp.maximum(as_float(step), 1) / self.warmup_steps
        return self.peak * jnp.minimum(progress, jax.lax.rsqrt(progress))


class ContinuousSchedule(BaseSchedule):
    """Halves smoothly, again and again, down to a floor.

    Attributes:
        initial_value: The multiplier up to `start_step`.
        start_step: The step at which the decay starts.
        half_life_steps: The number of steps in which the multiplier halves.
        min: The floor, as a share of `initial_value`.
    """

    initial_value: NonNegativeFloat = 1.0
    start_step: NonNegativeInt = 400_000
    half_life_steps: PositiveInt = 100_000
    min: Fraction = 0.01

    def value_at(self, step: ArrayLike) -> jax.Array:
        halvings = jnp.maximum(as_float(step) - self.start_step, 0) / self.half_life_steps
        return self.initial_value * jnp.maximum(self.min, jnp.exp2(-halvings))
