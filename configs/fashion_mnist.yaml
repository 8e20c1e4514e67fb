# A 784-256-128-10 MLP for five epochs. data.path is the folder of the four IDX files.
num_steps: 2344
batch_size: 128
model:
  type: Classifier
  network: {type: Mlp, hidden_dims: [256, 128]}
data: {type: Idx}
learner.optimizer: {type: Adam, learning_rate: 1e-3}
