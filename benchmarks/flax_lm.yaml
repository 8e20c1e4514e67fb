# The plain JAX baseline's own Flax model, unchanged, as a user would bring it.
base: tiny_lm
model:
  type: LanguageModel
  params_init.method: default
  params_init.scale: 1
  network: baselines/plain_jax.py:Gpt
