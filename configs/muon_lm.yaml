# tiny_lm with Muon on the hidden matrices, and AdamW on the embeddings and norms.
base: tiny_lm
learner:
  type: MultiOptimizerLearner
  optimizer.learning_rate: 3e-3
  auxiliary_regex: ['transformer/.*/w$']
  auxiliary_optimizers:
    - type: Muon
      learning_rate: 3e-3
      consistent_rms: 0.2
      decoupled_weight_decay: 0.1
      lr_schedule:
        type: LinearRampupCosineDecay
        warmup_steps: ${learner.optimizer.lr_schedule.warmup_steps}
        decay_start: ${learner.optimizer.lr_schedule.decay_start}
        decay_end: ${learner.optimizer.lr_schedule.decay_end}
        min_ratio: ${learner.optimizer.lr_schedule.min_ratio}
