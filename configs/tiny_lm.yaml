# A byte-level decoder. It trains on Python's standard library unless data.path names a text.
num_steps: 1000
batch_size: 12
eval_every: 500
model: {type: TransformerLm, dim: 128, num_layers: 4, num_heads: 4, dropout: 0}
data: {type: Text, seq_len: 64}
learner.optimizer:
  type: AdamW
  learning_rate: 1e-3
  beta2: 0.99
  decoupled_weight_decay: 0.1
  skip_lp_1d_vectors: true
  clip_gradient_norm_to_value: 1
  lr_schedule:
    type: LinearRampupCosineDecay
    warmup_steps: ${num_steps // 10}
    decay_start: ${learner.optimizer.lr_schedule.warmup_steps}
    decay_end: ${num_steps}
    min_ratio: 0.1
