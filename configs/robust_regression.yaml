# An MLP under a loss that discounts outliers. data.path is a table, and data.target its column.
num_steps: 2000
batch_size: 128
model:
  type: Regressor
  # The Cauchy loss; alpha=2 is squared error. The scale is in deviations of the target.
  alpha: 0
  scale: 0.1
  network: {type: Mlp, hidden_dims: [64, 64], activation: gelu}
data: {type: Table, task: regression}
learner.optimizer:
  type: Adam
  learning_rate: 1e-2
  lr_schedule:
    type: LinearRampupCosineDecay
    warmup_steps: ${num_steps // 20}
    decay_start: ${learner.optimizer.lr_schedule.warmup_steps}
    decay_end: ${num_steps}
    min_ratio: 0
