"""The run that the drill maltreats: minute, with dropout, skipped steps, a spike and a streak."""

import time
from pathlib import Path

import numpy as np

import trainer
from trainer import data, layers, models, optimizers, schedules

BATCH_SIZE = 8
# The batches, counted along the stream, that are poisoned.
SKIPPED, SPIKE, STREAK = (7, 44), (26,), (61, 62, 63)


def examples(count: int, seed: int) -> data.Arrays:
    inputs = np.random.default_rng(seed).normal(size=(count, 4))
    return data.Arrays(inputs=inputs, labels=np.sin(inputs.sum(axis=1)))


class SlowSplit(data.Arrays):
    def __getitem__(self, indices: np.ndarray, /) -> data.Batch:
        Path("evaluating").touch()
        time.sleep(0.1)
        return super().__getitem__(indices)


class Troubled(data.BaseData):
    """Sleeps as it is read, so that a fault can land between any two steps at no cost in CPU."""

    def train_split(self) -> data.Split:
        return examples(100, 0)

    def eval_split(self) -> data.Split:
        return SlowSplit(**examples(20, 1).arrays)

    def count_classes(self) -> None:
        return None

    def train_batch(self, seed: int, positions: np.ndarray) -> data.Batch:
        batch, number = super().train_batch(seed, positions), positions // BATCH_SIZE
        time.sleep(0.02 * len(set(number)))
        batch["inputs"][np.isin(number, SKIPPED + STREAK)] = np.nan
        batch["labels"][np.isin(number, SPIKE)] = 50
        return batch


def troubled() -> trainer.Params:
    p = trainer.Experiment.Params().Set(num_steps=80, batch_size=BATCH_SIZE)
    p.Set(log_every=3, eval_every=10, data=Troubled.Params())
    p.model = models.Regressor.Params().Set(network=layers.Mlp.Params())
    p.model.network.Set(hidden_dims=[8], dropout=0.1)
    p.learner.optimizer = optimizers.Adam.Params().Set(learning_rate=0.01)
    p.learner.optimizer.lr_schedule = schedules.LinearRampupCosineDecay.Params().Set(
        warmup_steps=5, decay_start=5, decay_end=80
    )
    p.checkpoint.Set(every=8, every_seconds=0.3, keep_last=3, keep_best=1)
    p.recovery.Set(rollback=True, max_skipped_in_a_row=3)
    return p
