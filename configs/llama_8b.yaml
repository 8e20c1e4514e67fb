# Llama 3 8B's architecture, from random weights. Size it with `trainer plan` first.
num_steps: 100000
batch_size: 512
precision: bfloat16
log_every: 10
eval_examples: 2048
model:
  type: TransformerLm
  vocab_size: 128256
  dim: 4096
  num_layers: 32
  num_heads: 32
  num_kv_heads: 8
  hidden_dim: 14336
  activation: silu
  gated: true
  norm: {type: RmsNorm}
  rotary: {base: 500000}
  tie_embeddings: false
  scan_layers: true
  remat: full
# Add data.path and data.tokenizer, or prepared token ids.
data: {type: Text, seq_len: 8192}
learner.optimizer:
  type: AdamW
  learning_rate: 3e-4
  beta2: 0.95
  decoupled_weight_decay: 0.1
  skip_lp_1d_vectors: true
  clip_gradient_norm_to_value: 1
  lr_schedule:
    type: LinearRampupCosineDecay
    warmup_steps: ${num_steps // 50}
    decay_start: ${learner.optimizer.lr_schedule.warmup_steps}
    decay_end: ${num_steps}
    min_ratio: 0.1
