"""A plain Linen network, with dropout and batch statistics, as a classifier.

    trainer train examples/linen_classifier.py:experiment \\
        data.path=/usr/share/datasets/fashion-mnist

Its fields are params like any other: add model.network.width=512.
"""

import flax.linen as nn

import trainer
from trainer import data, models, optimizers


class Network(nn.Module):
    num_classes: int  # The data supplies it.
    width: int = 256
    depth: int = 2
    dropout: float = 0.1

    @nn.compact
    def __call__(self, x, train: bool):
        x = x.reshape(len(x), -1)
        for _ in range(self.depth):
            x = nn.Dense(self.width, use_bias=False)(x)
            x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)
            x = nn.Dropout(self.dropout, deterministic=not train)(nn.relu(x))
        return nn.Dense(self.num_classes)(x)


def experiment():
    p = trainer.Experiment.Params().Set(num_steps=1000, batch_size=128)
    p.model = models.Classifier.Params().Set(network=trainer.Params(Network))
    p.data = data.Idx.Params()
    p.learner.optimizer = optimizers.Adam.Params().Set(learning_rate=1e-3)
    return p
