# Llama 3 70B's architecture, from random weights. Size it with `trainer plan` first.
base: llama_8b
model: {dim: 8192, num_layers: 80, num_heads: 64, hidden_dim: 28672}
learner.optimizer.learning_rate: 1.5e-4
