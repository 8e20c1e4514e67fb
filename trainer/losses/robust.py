"""Barron's general robust loss (arXiv:1701.03077).

With z = (x/c)², b = |α − 2|, L = log(1 + z/b) and t = αL/2, the loss is (bL/2)·(eᵗ − 1)/t. That one
form covers α = 0, and α = ±∞ as a very large α. The derivatives are written out so that each can
saturate on its own: automatic ones would multiply an overflow by an underflow.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from trainer.core.errors import ConfigError

# Results saturate here, which leaves room in float32 to add up a few thousand of them.
_LARGEST = 1e35
_LARGEST_ALPHA = 1e12
# Beyond this |x/c|, z/b could overflow, and adding 1 to it no longer counts.
_FAR = 1e15


def robust_loss(x: ArrayLike, alpha: ArrayLike, scale: ArrayLike) -> jax.Array:
    """Returns (b/α)·((z/b + 1)^(α/2) − 1), with z = (x/scale)² and b = |α − 2|, elementwise.

    The value and its gradients are finite for any x, saturating at 1e35. The arguments broadcast,
    and the result is float32 unless one of them is wider.

    Args:
        x: The residuals.
        alpha: The shape: 2 is z/2, 1 is smooth L1, 0 is Cauchy's log(1 + z/2), −2 is
            Geman-McClure, −∞ is Welsch's 1 − e^(−z/2), and +∞ is e^(z/2) − 1.
        scale: The width of the quadratic bowl around x = 0; above zero.
    """
    if isinstance(scale, int | float) and not scale > 0:
        raise ConfigError(f"The scale of robust_loss must be above 0, but got {scale}.")
    arrays = [jnp.asarray(array) for array in (x, alpha, scale)]
    dtype = jnp.result_type(*arrays, jnp.float32)
    x, alpha, scale = jnp.broadcast_arrays(*(array.astype(dtype) for array in arrays))
    limits = jnp.finfo(dtype)
    return _loss(
        jnp.clip(x, -limits.max, limits.max),
        jnp.clip(alpha, -_LARGEST_ALPHA, _LARGEST_ALPHA),
        jnp.clip(jnp.abs(scale), limits.tiny, limits.max),
    )


class _Terms(NamedTuple):
    """What the loss and its derivatives share. x/c is `near`·exp(`log_far`), with |near| ≤ 1."""

    near: jax.Array
    log_far: jax.Array
    b: jax.Array
    log: jax.Array
    t: jax.Array


def _terms(x: jax.Array, alpha: jax.Array, scale: jax.Array) -> _Terms:
    ratio = jnp.clip(x / scale, -_FAR, _FAR)
    is_near = jnp.abs(ratio) <= 1
    log_far = jnp.log(jnp.where(is_near, scale, jnp.abs(x))) - jnp.log(scale)
    near = jnp.where(is_near, jnp.where(is_near, x, 0) / scale, jnp.sign(x))
    # At α = 2 any b gives the same loss.
    b = jnp.where(alpha == 2, jnp.finfo(jnp.float32).eps, jnp.abs(alpha - 2))
    log = jnp.where(jnp.abs(ratio) < _FAR, jnp.log1p(ratio**2 / b), 2 * log_far - jnp.log(b))
    return _Terms(near, log_far, b, log, alpha * log / 2)


@jax.custom_jvp
def _loss(x: jax.Array, alpha: jax.Array, scale: jax.Array) -> jax.Array:
    _, _, b, log, t = _terms(x, alpha, scale)
    # (eᵗ − 1)/t is eᵗ times its own value at −t, so only the last factor can be large.
    general = _times_exp(b * log / 2 * _exprel(-jnp.abs(t)), jnp.maximum(t, 0))
    return jnp.where(alpha == 2, jnp.minimum((x / scale) ** 2 / 2, _LARGEST), general)


@_loss.defjvp
def _loss_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
    _, alpha, scale = primals
    near, log_far, b, log, t = _terms(*primals)
    log_weight = (alpha / 2 - 1) * log - jnp.log(scale)
    by_x = _times_exp(near, log_weight + log_far)
    by_scale = _times_exp(-(near**2), log_weight + 2 * log_far)

    # The terms of the derivative by α, each divided by e^max(t, 0).
    mean, slope = _exprel(-jnp.abs(t)), _exprel_slope(-jnp.abs(t))
    through_power = b * log**2 / 4 * jnp.where(t > 0, mean - slope, slope)
    through_b = (log * mean + jnp.exp(jnp.minimum(t, 0)) * jnp.expm1(-log)) / 2
    by_alpha = through_power + jnp.where(alpha < 2, -through_b, through_b)
    by_alpha = _times_exp(by_alpha, jnp.maximum(t, 0))
    return _loss(*primals), by_x * tangents[0] + by_alpha * tangents[1] + by_scale * tangents[2]


def _times_exp(factor: jax.Array, exponent: jax.Array) -> jax.Array:
    """Returns factor·e^exponent, saturating. In two halves, a small factor can offset more."""
    half = jnp.exp(jnp.minimum(exponent / 2, math.log(_LARGEST)))
    return jnp.clip(jnp.clip(factor * half, -_LARGEST, _LARGEST) * half, -_LARGEST, _LARGEST)


def _exprel(t: jax.Array) -> jax.Array:
    """Returns (eᵗ − 1)/t, for t ≤ 0."""
    is_small = t > -1e-6
    safe = jnp.where(is_small, -1, t)
    return jnp.where(is_small, 1 + t / 2, jnp.expm1(safe) / safe)


def _exprel_slope(t: jax.Array) -> jax.Array:
    """Returns the derivative of `_exprel`, by its series where the closed form cancels."""
    is_small = t > -0.5
    safe, small = jnp.where(is_small, -1, t), jnp.where(is_small, t, 0)
    series = sum(small**k * ((k + 1) / math.factorial(k + 2)) for k in range(9))
    return jnp.where(is_small, series, (jnp.exp(safe) - _exprel(safe)) / safe)
