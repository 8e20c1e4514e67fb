"""A model with a loss of its own: a variational autoencoder of images.

trainer train examples/custom_loss.py:experiment data.path=/usr/share/datasets/fashion-mnist
"""

import math

import jax
import jax.numpy as jnp
import optax

import trainer
from trainer import layers, models


class Vae(models.BaseModel):
    pixels: int | None = None
    latent_dim: int = 16
    beta: float = 1.0

    def fit_to_data(self, example):
        return self.params.Copy().Set(pixels=math.prod(example.arrays["inputs"].shape))

    def create_layer_variables(self):
        mlp, latent = layers.Mlp.Params().Set(hidden_dims=[256]), self.latent_dim
        self.create_child("encoder", mlp.Set(input_shape=[self.pixels], num_outputs=2 * latent))
        self.create_child("decoder", mlp.Set(input_shape=[latent], num_outputs=self.pixels))

    def compute_metrics(self, batch, *, train):
        x = batch["inputs"].reshape(-1, self.pixels)
        mean, log_std = jnp.split(self.encoder(x, train=train), 2, -1)
        z = mean + jnp.exp(log_std) * jax.random.normal(self.make_rng("noise"), mean.shape)
        # One value for each example. The framework takes the mean, over devices and padding too.
        error = optax.sigmoid_binary_cross_entropy(self.decoder(z, train=train), x).sum(-1)
        kl = jnp.sum((mean**2 + jnp.exp(2 * log_std) - 1) / 2 - log_std, -1)
        return {"loss": models.Metric(error + self.beta * kl), "kl": models.Metric(kl)}


def experiment():
    return trainer.load_config("fashion_mnist").Set(model=Vae.Params(), num_steps=1000)
