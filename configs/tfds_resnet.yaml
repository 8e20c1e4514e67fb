# A small ResNet with batch norm, flips and crops. data.name is a TFDS image set.
num_steps: 1500
batch_size: 64
eval_every: 500
model:
  type: Classifier
  network: {type: ResNet, dims: [24, 48], blocks_per_stage: 1, stem_stride: 2}
data: {type: Tfds, flip: true, crop_padding: 1}
learner.optimizer:
  type: AdamW
  learning_rate: 1e-2
  decoupled_weight_decay: 0.02
  skip_lp_1d_vectors: true
  lr_schedule:
    type: LinearRampupCosineDecay
    warmup_steps: ${num_steps // 20}
    decay_start: ${learner.optimizer.lr_schedule.warmup_steps}
    decay_end: ${num_steps}
    min_ratio: 0
# On a CPU, Eigen is faster than YNNPACK for this network. With another model, try null too.
compiler_options: {xla_cpu_experimental_ynn_fusion_type: LIBRARY_FUSION_TYPE_REDUCE}
