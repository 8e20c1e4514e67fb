"""A plain NNX network, with dropout and batch statistics, as a regressor on a table.

python examples/outliers.py
trainer train examples/nnx_regressor.py:experiment data.path=clean.csv data.target=y
"""

from flax import nnx

import trainer
from trainer import data, models, optimizers


class Network(nnx.Module):
    # The data supplies `input_shape` and `num_outputs`, and the framework `rngs`.
    def __init__(self, input_shape, num_outputs, width=64, dropout=0.05, *, rngs: nnx.Rngs):
        self.first = nnx.Linear(input_shape[0], width, rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.second = nnx.Linear(width, width, rngs=rngs)
        self.last = nnx.Linear(width, num_outputs, rngs=rngs)

    def __call__(self, x):
        x = self.dropout(nnx.gelu(self.norm(self.first(x))))
        return self.last(nnx.gelu(self.second(x)))


def experiment():
    p = trainer.Experiment.Params().Set(num_steps=2000, batch_size=128)
    p.model = models.Regressor.Params().Set(network=trainer.Params(Network))
    p.data = data.Table.Params().Set(task="regression")
    p.learner.optimizer = optimizers.Adam.Params().Set(learning_rate=3e-3)
    return p
