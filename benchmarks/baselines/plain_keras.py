"""Baseline: Keras 3 on the JAX backend, trained with model.fit."""

import json
import os

os.environ["KERAS_BACKEND"] = "jax"

import keras
from keras import layers
from workloads import (
    LOSS_WINDOW,
    SIZES,
    VOCAB,
    Meter,
    Size,
    image_batches,
    parse_args,
    text_batches,
)


class Embeddings(layers.Layer):
    """Token plus position embeddings; with `to_logits`, the tied output projection."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.tokens = self.add_weight(shape=(VOCAB, size.width), initializer=normal(0.02))
        self.positions = self.add_weight(shape=(size.context, size.width), initializer=normal(0.02))

    def call(self, x: keras.KerasTensor, to_logits: bool = False) -> keras.KerasTensor:
        if to_logits:
            return keras.ops.matmul(x, keras.ops.transpose(self.tokens))
        return keras.ops.take(self.tokens, x, axis=0) + self.positions


def normal(std: float) -> keras.Initializer:
    return keras.initializers.RandomNormal(stddev=std)


def build_mlp() -> tuple[keras.Model, keras.Optimizer]:
    dense = [layers.Dense(256, "relu"), layers.Dense(128, "relu"), layers.Dense(10)]
    return keras.Sequential([keras.Input((784,)), *dense]), keras.optimizers.Adam(
        1e-3, epsilon=1e-8
    )


def build_gpt(size: Size) -> tuple[keras.Model, keras.Optimizer]:
    def norm(x: keras.KerasTensor) -> keras.KerasTensor:
        return layers.LayerNormalization(epsilon=1e-5, center=False)(x)

    residual_std = 0.02 / (2 * size.layers) ** 0.5
    tokens, embeddings = keras.Input((size.context,), dtype="int32"), Embeddings(size)
    x = embeddings(tokens)
    for _ in range(size.layers):
        # Keras has one initializer for all four projections: the output one is not scaled down.
        attention = layers.MultiHeadAttention(
            size.heads, size.width // size.heads, use_bias=False, kernel_initializer=normal(0.02)
        )
        normed = norm(x)
        x += attention(normed, normed, use_causal_mask=True)
        hidden = layers.Dense(4 * size.width, use_bias=False, kernel_initializer=normal(0.02))(
            norm(x)
        )
        hidden = keras.activations.gelu(hidden, approximate=True)
        x += layers.Dense(size.width, use_bias=False, kernel_initializer=normal(residual_std))(
            hidden
        )
    optimizer = keras.optimizers.AdamW(
        1e-3, beta_2=0.99, epsilon=1e-8, weight_decay=0.1, global_clipnorm=1.0
    )
    optimizer.exclude_from_weight_decay(var_names=["gamma"])
    return keras.Model(tokens, embeddings(norm(x), to_logits=True)), optimizer


def main() -> None:
    args = parse_args()
    size = SIZES.get(args.workload)
    keras.utils.set_random_seed(args.seed)
    if args.workload == "mlp":
        (model, optimizer), batches = build_mlp(), image_batches(args.data, args.seed)
    else:
        (model, optimizer), batches = build_gpt(size), text_batches(args.data, args.seed, size)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, jit_compile=True)

    # One fit call per phase, so that no per-batch callback slows the timed steps down.
    def fit(steps: int) -> float:
        history = model.fit(batches, steps_per_epoch=steps, shuffle=False, verbose=0)
        return history.history["loss"][-1]

    meter, timed_steps = Meter(), args.steps - args.untimed
    fit(1)
    meter.first_step_done()
    fit(args.untimed - 1)
    meter.start()
    if timed_steps > LOSS_WINDOW:
        fit(timed_steps - LOSS_WINDOW)
    last_loss = fit(min(timed_steps, LOSS_WINDOW))
    print(json.dumps(meter.report(timed_steps, [last_loss])))


if __name__ == "__main__":
    main()
