"""Causal self-attention, with grouped queries, rotary positions and a key-value cache."""

import dataclasses
import math
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np

from trainer.config import Configurable, Fixed, Params, PositiveFloat, PositiveInt
from trainer.core.weight_params import WeightInit
from trainer.layers import kernels
from trainer.layers.base import BaseLayer
from trainer.layers.linear import Linear
from trainer.partitioning import BATCH_AXES, constrain

CACHE = "cache"


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where the tokens of a [batch, time] array stand.

    Attributes:
        positions: Each token's position in its document, [batch or 1, time].
        segment_ids: Each token's document, where several share a row.
        cache_len: In decoding, the length of the key-value cache, which `positions` index.
    """

    positions: jax.Array
    segment_ids: jax.Array | None = None
    cache_len: int | None = None


class Rotary(Configurable):
    """Rotary positions (arXiv:2104.09864), pairing the two halves of a head as Llama does.

    Attributes:
        base: The longest wavelength is about 2π times this.
        stretch: Llama 3.1's factor on the long wavelengths.
        stretch_above: The wavelength above which `stretch` applies in full.
        stretch_below: The wavelength below which it does not apply.
    """

    base: PositiveFloat = 10_000.0
    stretch: PositiveFloat | None = None
    stretch_above: PositiveFloat = 8192.0
    stretch_below: PositiveFloat = 2048.0

    def validate(self) -> None:
        if self.stretch_below >= self.stretch_above:
            raise self.invalid("stretch_below", f"must be below {self.stretch_above}.")
        self.refuse_unless(self.stretch is not None, "stretch", "stretch_above", "stretch_below")

    def __call__(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        """Rotates `x`, of shape [batch, time, heads, depth]."""
        half = x.shape[-1] // 2
        frequencies = self.base ** (-np.arange(half) / half)
        if self.stretch is not None:
            slow, fast = 2 * math.pi / self.stretch_above, 2 * math.pi / self.stretch_below
            kept = np.clip((frequencies - slow) / (fast - slow), 0, 1)
            frequencies *= kept + (1 - kept) / self.stretch
        angles = positions[:, :, None, None] * frequencies.astype(np.float32)
        cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
        a, b = x[..., :half], x[..., half:]
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


class Attention(BaseLayer):
    """Each token attends to itself and to the earlier tokens of its document.

    Attributes:
        dim: The size of the input and the output.
        num_heads: The number of query heads.
        num_kv_heads: The number of key and value heads, which divides `num_heads`.
        head_dim: The size of a head.
        rotary: Rotary positions, if any.
        use_bias: Whether the projections have biases.
        output_init: The initializer of the output projection.
        fuse: Whether to use cuDNN's fused kernel where the GPU and the shapes allow.
    """

    dim: PositiveInt
    num_heads: Annotated[PositiveInt, Fixed()]
    num_kv_heads: PositiveInt
    head_dim: PositiveInt
    rotary: Params[Rotary] | None = None
    use_bias: bool = False
    output_init: WeightInit = WeightInit()
    fuse: bool = True

    def create_layer_variables(self) -> None:
        linear = Linear.Params().Set(input_dim=self.dim, use_bias=self.use_bias)
        self.create_child("query", linear.Set(output_dim=self.num_heads * self.head_dim))
        for name in ("key", "value"):
            self.create_child(name, linear.Set(output_dim=self.num_kv_heads * self.head_dim))
        linear.Set(input_dim=self.num_heads * self.head_dim, output_dim=self.dim, split="input")
        self.create_child("output", linear.Set(params_init=self.output_init))

    def __call__(self, x: jax.Array, layout: Layout) -> jax.Array:
        def heads(projection: Linear) -> jax.Array:
            y = projection(x).reshape(*x.shape[:2], -1, self.head_dim)
            return constrain(y, BATCH_AXES, None, "mdl", None)

        query, key, value = heads(self.query), heads(self.key), heads(self.value)
        if self.rotary is not None:
            rotate = self.rotary.Instantiate()
            query, key = rotate(query, layout.positions), rotate(key, layout.positions)
        visible = None
        if layout.cache_len is not None:
            key, value = self._cached("keys", key, layout), self._cached("values", value, layout)
            visible = jnp.arange(layout.cache_len) <= layout.positions[:, :, None]
        elif (ids := layout.segment_ids) is not None:
            visible = jnp.tri(x.shape[1], dtype=bool) & (ids[:, :, None] == ids[:, None, :])
        attended = kernels.attend(query, key, value, visible, fuse=self.fuse)
        return self.output(attended.reshape(*x.shape[:2], -1))

    def _cached(self, name: str, new: jax.Array, layout: Layout) -> jax.Array:
        """Writes the new tokens' entries into the cache, and returns all of it."""
        empty = jnp.zeros((len(new), layout.cache_len or 0, *new.shape[2:]), new.dtype)
        cache = self.get_variable(CACHE, name, empty)
        cache = jax.lax.dynamic_update_slice_in_dim(cache, new, layout.positions[0, 0], axis=1)
        self.put_variable(CACHE, name, cache)
        return cache
