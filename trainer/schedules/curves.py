"""Schedules that follow a curve from one value to another, with or without a warm-up."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from trainer.config import Fraction, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from trainer.schedules.base import BaseSchedule, as_float


def _progress(step: ArrayLike, first: int, last: int) -> jax.Array:
    return jnp.clip(as_float(jnp.subtract(step, first)) / max(last - first, 1), 0, 1)


def _mix(share: jax.Array, start: float, limit: float) -> jax.Array:
    # Unlike start + (limit - start) * share, this is exact at both ends.
    return start * (1 - share) + limit * share


def _cosine(progress: jax.Array, start: float, limit: float) -> jax.Array:
    return _mix((1 + jnp.cos(jnp.pi * progress)) / 2, limit, start)


class Constant(BaseSchedule):
    """Always the same multiplier.

    Attributes:
        value: The multiplier.
    """

    value: NonNegativeFloat = 1.0

    def value_at(self, step: ArrayLike) -> jax.Array:
        return jnp.full(jnp.shape(step), self.value, jnp.float32)


class _Segment(BaseSchedule):
    """A curve between two points, and flat outside them.

    Attributes:
        start: The step at which the curve starts, and its value up to there.
        limit: The step at which the curve ends, and its value from there on.
    """

    start: tuple[NonNegativeInt, NonNegativeFloat] = (0, 1.0)
    limit: tuple[NonNegativeInt, NonNegativeFloat]

    def validate(self) -> None:
        if self.limit[0] <= self.start[0]:
            raise self.invalid("limit", f"must be at a later step than start={list(self.start)}.")

    def value_at(self, step: ArrayLike) -> jax.Array:
        (first, start), (last, limit) = self.start, self.limit
        return self._curve(_progress(step, first, last), start, limit)

    def _curve(self, progress: jax.Array, start: float, limit: float) -> jax.Array:
        raise NotImplementedError


class Linear(_Segment):
    """A straight line from `start` to `limit`."""

    def _curve(self, progress: jax.Array, start: float, limit: float) -> jax.Array:
        return _mix(progress, start, limit)


class Polynomial(_Segment):
    """y₀ + (y₁ − y₀)·r^power, as r goes from 0 at `start` to 1 at `limit`.

    Attributes:
        power: The exponent.
        origin: The end at which the curve is flat. `limit` uses 1 − (1 − r)^power.
    """

    power: PositiveFloat = 1.0
    origin: Literal["start", "limit"] = "start"

    def _curve(self, progress: jax.Array, start: float, limit: float) -> jax.Array:
        if self.origin == "limit":
            return _mix((1 - progress) ** self.power, limit, start)
        return _mix(progress**self.power, start, limit)


class Exponential(_Segment):
    """y₀·(y₁/y₀)ʳ, as r goes from 0 at `start` to 1 at `limit`."""

    def validate(self) -> None:
        super().validate()
        for name in ("start", "limit"):
            if getattr(self, name)[1] == 0:
                raise self.invalid(name, "needs a value above 0: an exponential never reaches 0.")

    def _curve(self, progress: jax.Array, start: float, limit: float) -> jax.Array:
        return start * (limit / start) ** progress


class DelayedCosine(_Segment):
    """Half a cosine wave from `start` to `limit`."""

    def _curve(self, progress: jax.Array, start: float, limit: float) -> jax.Array:
        return _cosine(progress, start, limit)


class Cosine(BaseSchedule):
    """Half a cosine wave that starts at step 0.

    Attributes:
        initial_value: The multiplier at step 0.
        final_value: The multiplier from `total_steps` on.
        total_steps: The length of the decay.
    """

    initial_value: NonNegativeFloat = 1.0
    final_value: NonNegativeFloat = 0.0
    total_steps: PositiveInt

    def value_at(self, step: ArrayLike) -> jax.Array:
        return _cosine(_progress(step, 0, self.total_steps), self.initial_value, self.final_value)


class _RampupDecay(BaseSchedule):
    """A linear rise from 0, a plateau, and a decay.

    Attributes:
        warmup_steps: The step at which the rise reaches `max`.
        decay_start: The step at which the decay starts; by default the end of the warm-up.
        decay_end: The step at which the decay reaches `max * min_ratio`.
        min_ratio: The last value, as a share of `max`.
        max: The multiplier on the plateau.
    """

    warmup_steps: NonNegativeInt = 0
    decay_start: NonNegativeInt | None = None
    decay_end: NonNegativeInt
    min_ratio: Fraction = 0.01
    max: NonNegativeFloat = 1.0

    @property
    def _decay_start(self) -> int:
        return self.warmup_steps if self.decay_start is None else self.decay_start

    def validate(self) -> None:
        if self._decay_start < self.warmup_steps:
            raise self.invalid("decay_start", f"must be at least warmup_steps={self.warmup_steps}.")
        # All zeros is what references give for a run of no steps.
        if self.decay_end <= self._decay_start and self._decay_start > 0:
            earlier = "warmup_steps" if self.decay_start is None else "decay_start"
            raise self.invalid("decay_end", f"must be above {earlier}={self._decay_start}.")

    def value_at(self, step: ArrayLike) -> jax.Array:
        rise = _progress(step, 0, self.warmup_steps) if self.warmup_steps else 1.0
        return self.max * rise * self._decay(_progress(step, self._decay_start, self.decay_end))

    def _decay(self, progress: jax.Array) -> jax.Array:
        raise NotImplementedError


class LinearRampupPolynomialDecay(_RampupDecay):
    """A linear warm-up, a plateau, and a polynomial decay.

    Attributes:
        power: The exponent of the decay; 1 is a straight line.
    """

    power: PositiveFloat = 1.0

    def _decay(self, progress: jax.Array) -> jax.Array:
        return _mix(progress**self.power, 1.0, self.min_ratio)


class LinearRampupCosineDecay(_RampupDecay):
    """A linear warm-up, a plateau, and a cosine decay."""

    def _decay(self, progress: jax.Array) -> jax.Array:
        return _cosine(progress, 1.0, self.min_ratio)


class LinearRampupExponentialDecay(_RampupDecay):
    """A linear warm-up, a plateau, and an exponential decay."""

    def validate(self) -> None:
        super().validate()
        if self.min_ratio == 0:
            raise self.invalid("min_ratio", "must be above 0: an exponential never reaches 0.")

    def _decay(self, progress: jax.Array) -> jax.Array:
        return self.min_ratio**progress
