# A 784-256-128-10 MLP for five epochs. data.path is the folder of the four IDX files.
num_steps: 2344
batch_size: 128
model:
  type: Classifier
  network: {type: Mlp, hidden_dims: [256, 128]}
data: {type: Idx}
learner.optimizer: {type: Adam, learning_rate: 1e-3}
# On a CPU, Eigen is faster than YNNPACK for matmuls of these sizes. With another model, try null too.
compiler_options: {xla_cpu_experimental_ynn_fusion_type: LIBRARY_FUSION_TYPE_REDUCE}
