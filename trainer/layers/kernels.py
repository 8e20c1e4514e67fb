"""Operations with hand-written gradients, where these beat autodiff's.

They give the same values and gradients as their plain forms. Forward-mode differentiation does
not pass through them.
"""

import functools

import jax
import jax.numpy as jnp


def _materialized(x: jax.Array) -> jax.Array:
    """Keeps XLA:CPU from folding a transpose into a matmul, which leaves its fast library."""
    return jax.lax.platform_dependent(x, cpu=jax.lax.optimization_barrier, default=lambda x: x)


@jax.custom_vjp
def _matmul(x: jax.Array, w: jax.Array) -> jax.Array:
    return x @ w


def _matmul_backward(saved: tuple[jax.Array, ...], dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, w = saved
    if x.shape[1] >= 4 * dy.shape[1]:  # It is cheaper to transpose `dy` and the result than `x`.
        return dy @ w.T, _materialized(_materialized(dy.T) @ x).T
    return dy @ w.T, _materialized(x.T) @ dy


_matmul.defvjp(lambda x, w: (x @ w, (x, w)), _matmul_backward)


def project(x: jax.Array, w: jax.Array) -> jax.Array:
    """Returns `x @ w`, for `x` of shape [..., in] and `w` of shape [in, out]."""
    dtype = jnp.result_type(x, w)
    rows = x.reshape(-1, x.shape[-1]).astype(dtype)
    return _matmul(rows, w.astype(dtype)).reshape(*x.shape[:-1], w.shape[1])


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def standardize(x: jax.Array, epsilon: float, center: bool) -> jax.Array:
    """Scales the last axis to a mean square of 1, after removing its mean if `center`."""
    return _standardize_forward(x, epsilon, center)[0]


def _standardize_forward(
    x: jax.Array, epsilon: float, center: bool
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    wide = x.astype(jnp.float32)
    if center:
        wide -= wide.mean(-1, keepdims=True)
    gain = jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + epsilon)
    y = (wide * gain).astype(x.dtype)
    return y, (y, gain)


def _standardize_backward(
    epsilon: float, center: bool, saved: tuple[jax.Array, jax.Array], dy: jax.Array
) -> tuple[jax.Array]:
    y, gain = saved
    wide_y, wide_dy = y.astype(jnp.float32), dy.astype(jnp.float32)
    dx = wide_dy - wide_y * jnp.mean(wide_dy * wide_y, -1, keepdims=True)
    if center:
        dx -= wide_dy.mean(-1, keepdims=True)
    return ((gain * dx).astype(dy.dtype),)


standardize.defvjp(_standardize_forward, _standardize_backward)
