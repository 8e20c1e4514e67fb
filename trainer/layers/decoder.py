"""The transformer decoder, from GPT-2's form to Llama's."""

import dataclasses
import math
from typing import Annotated, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from trainer.config import Fixed, Params, PositiveInt, template
from trainer.config.params import build, filled
from trainer.core.weight_params import WeightInit
from trainer.layers.attention import Attention, Layout, Rotary
from trainer.layers.base import BaseLayer
from trainer.layers.linear import Activation, Dropout, DropoutRate, Embedding, FeedForward, Linear
from trainer.layers.ngrammer import Ngrammer
from trainer.layers.norms import BaseNorm, LayerNorm
from trainer.layers.stack import Remat, Stack


class _Block(BaseLayer):
    """Attention and then a feed-forward network, each normalized before and added after."""

    attention: Params[Attention]
    feed_forward: Params[FeedForward]
    norm: Params[BaseNorm]
    drop: Params[Dropout]

    def create_layer_variables(self) -> None:
        self.create_child("attention_norm", self.norm)
        self.create_child("attention", self.attention)
        self.create_child("feed_forward_norm", self.norm)
        self.create_child("feed_forward", self.feed_forward)
        self.create_child("drop", self.drop)

    def __call__(self, x: jax.Array, layout: Layout, *, train: bool) -> jax.Array:
        parts = self.children
        x += parts.drop(parts.attention(parts.attention_norm(x), layout), train=train)
        return x + parts.drop(parts.feed_forward(parts.feed_forward_norm(x)), train=train)


class _TokenEmbedding(Embedding):
    """The table of token embeddings, and the n-gram embeddings that join them."""

    ngrammer: Params[Ngrammer] | None = None

    def create_layer_variables(self) -> None:
        super().create_layer_variables()
        if self.ngrammer is not None:
            self.create_child("ngrammer", self.ngrammer)

    def embed(self, tokens: jax.Array, layout: Layout, *, train: bool) -> jax.Array:
        x = self(tokens)
        if self.ngrammer is None:
            return x
        return self.children.ngrammer(tokens, x, layout, train=train)


class Sizes(NamedTuple):
    num_kv_heads: int
    head_dim: int
    hidden_dim: int


class Decoder(BaseLayer):
    """A causal transformer from token ids to hidden states.

    Attributes:
        vocab_size: The number of token ids; by default the data's.
        max_len: The number of learned positions; by default the data's window length.
        dim: The width.
        num_layers: The depth.
        num_heads: The number of attention heads.
        num_kv_heads: The number of key and value heads, for grouped-query attention; by default
            `num_heads`.
        head_dim: The size of a head; by default `dim / num_heads`.
        hidden_dim: The width of the feed-forward networks; by default `4 * dim`.
        activation: Their activation.
        gated: Whether they are gated. With `silu` that is SwiGLU.
        norm: `LayerNorm` or `RmsNorm`.
        rotary: Rotary positions, in place of learned ones.
        ngrammer: N-gram embeddings, which take the place of a part of each token's embedding.
        use_bias: Whether the projections in the blocks have biases.
        tie_embeddings: Whether the output projection is the embedding table.
        dropout: The share of the embeddings, and of each block's two results, that is dropped.
        scan_layers: Whether to stack the blocks under scan, so that compile time does not grow
            with depth.
        remat: What the backward pass recomputes: null, `dots` (all but projections) or `full`.
        fuse_attention: Whether to use cuDNN's fused attention where the GPU and the shapes allow.
        params_init: The initializer of all matrices. Those that write to the residual stream are
            scaled down by `sqrt(2 * num_layers)`.
    """

    vocab_size: PositiveInt | None = None
    max_len: PositiveInt | None = None
    dim: PositiveInt = 128
    num_layers: PositiveInt = 4
    num_heads: Annotated[PositiveInt, Fixed()] = 4
    num_kv_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_dim: PositiveInt | None = None
    activation: Activation = "gelu"
    gated: bool = False
    norm: Annotated[Params[BaseNorm], Fixed()] = template(LayerNorm)
    rotary: Params[Rotary] | None = None
    ngrammer: Params[Ngrammer] | None = None
    use_bias: bool = False
    tie_embeddings: bool = True
    dropout: DropoutRate = 0.0
    scan_layers: bool = False
    remat: Remat = None
    fuse_attention: bool = True
    params_init: WeightInit = WeightInit.Gaussian(0.02)

    def validate(self) -> None:
        def divisors(number: int) -> str:
            return ", ".join(str(n) for n in range(1, min(number, 128) + 1) if number % n == 0)

        if self.head_dim is None and self.dim % self.num_heads:
            width = f"{self.param_path('dim')}={self.dim}"
            raise self.invalid("num_heads", f"does not divide {width}. Try {divisors(self.dim)}.")
        if self.num_heads % (self.num_kv_heads or 1):
            heads = f"{self.param_path('num_heads')}={self.num_heads}"
            raise self.invalid(
                "num_kv_heads", f"does not divide {heads}. Try {divisors(self.num_heads)}."
            )
        if self.rotary is not None and self.block_sizes().head_dim % 2:
            name = "head_dim" if self.head_dim else "num_heads"
            raise self.invalid(name, "gives heads of odd size, which rotary positions cannot pair.")
        self.refuse_unless(self.rotary is None, "learned positions (rotary=null)", "max_len")
        if self.ngrammer is not None:
            # Built here, its messages name it by its path in the config.
            build(filled(self.ngrammer, dim=self.dim), parent=None)

    @nn.nowrap
    def block_sizes(self) -> Sizes:
        """Returns the optional sizes, with their defaults filled in."""
        return Sizes(
            self.num_kv_heads or self.num_heads,
            self.head_dim or self.dim // self.num_heads,
            self.hidden_dim or 4 * self.dim,
        )

    def create_layer_variables(self) -> None:
        sizes = self.block_sizes()
        table = Params(_TokenEmbedding, num_rows=self.vocab_size, dim=self.dim)
        if self.ngrammer is not None:
            table.ngrammer = filled(self.ngrammer, dim=self.dim)
        self.create_child("embedding", table)
        if self.rotary is None:
            self.create_child("positions", Params(Embedding, num_rows=self.max_len, dim=self.dim))
        norm, drop = filled(self.norm, dim=self.dim), Dropout.Params().Set(rate=self.dropout)
        damped = self.params_init.scale / math.sqrt(2 * self.num_layers)
        shared = {
            "dim": self.dim,
            "use_bias": self.use_bias,
            "output_init": dataclasses.replace(self.params_init, scale=damped),
        }
        attention = Attention.Params().Set(
            num_heads=self.num_heads,
            num_kv_heads=sizes.num_kv_heads,
            head_dim=sizes.head_dim,
            rotary=self.rotary,
            fuse=self.fuse_attention,
            **shared,
        )
        feed_forward = FeedForward.Params().Set(
            hidden_dim=sizes.hidden_dim,
            activation=self.activation,
            gated=self.gated,
            **shared,
        )
        block = Params(_Block, attention=attention, feed_forward=feed_forward, norm=norm, drop=drop)
        stack = Stack.Params().Set(layer=block, num_layers=self.num_layers)
        self.create_child("transformer", stack.Set(scan=self.scan_layers, remat=self.remat))
        self.create_child("drop", drop)
        self.create_child("final_norm", norm)
        if not self.tie_embeddings:
            output = Linear.Params().Set(input_dim=self.dim, output_dim=self.vocab_size)
            self.create_child("output", output.Set(use_bias=False))

    def __call__(
        self, tokens: jax.Array, layout: Layout | None = None, *, train: bool
    ) -> jax.Array:
        """Returns [batch, time, dim] for ids of shape [batch, time]."""
        layout = layout or Layout(jnp.arange(tokens.shape[1])[None])
        x = self.embedding.embed(tokens, layout, train=train)
        if self.rotary is None:
            x += self.positions(layout.positions)
        return self.final_norm(self.transformer(self.drop(x, train=train), layout, train=train))

    def output_matrix(self) -> jax.Array:
        """Returns the [dim, vocab_size] projection from hidden states to logits."""
        return self.embedding.theta.emb_var.T if self.tie_embeddings else self.output.theta.w
