"""Learners in the compiled loop, on 8 devices, across a resume."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import trainer
from tests import helpers
from trainer import Params, data, learners, models, optimizers, py_utils, schedules

SIDE = 32


class Points(data.BaseData):
    def train_split(self):
        return self

    def eval_split(self):
        return self

    def __len__(self):
        return 16

    def __getitem__(self, indices):
        return {"x": np.sin(np.outer(indices + 1, np.arange(SIDE))).astype(np.float32)}


class Autoencoder(models.BaseModel):
    def create_layer_variables(self):
        for name in ("first", "second"):
            spec = py_utils.weight_params([SIDE, SIDE], tensor_split_dims_mapping=["data", None])
            self.create_variable(name, spec)

    def compute_metrics(self, batch, *, train):
        error = batch["x"] @ self.theta.first @ self.theta.second - batch["x"]
        return {"loss": models.Metric(jnp.mean(error**2, axis=-1))}


STAIRS = Params(schedules.PiecewiseConstant, boundaries=[4], values=[1, 0.1])
ADAFACTOR = Params(optimizers.ShardedAdafactor, min_dim_size_to_factor=8, beta1=0.5)
SHAMPOO = optimizers.DistributedShampoo.Params().Set(
    block_size=16, start_preconditioning_step=1, preconditioning_compute_steps=2
)
LEARNERS = {
    "adam_and_adafactor": learners.MultiOptimizerLearner.Params().Set(
        auxiliary_optimizers=[ADAFACTOR.Set(learning_rate=0.02, lr_schedule=STAIRS)],
        auxiliary_regex=["second"],
        ema=Params(learners.Ema, decay=0.5, overwrite_every=5),
        loss_scale=Params(learners.LossScale, initial_scale=4, dynamic_growth_steps=2),
    ),
    "shampoo": Params(learners.Learner, optimizer=SHAMPOO),
    "small_shampoo": Params(
        learners.Learner, optimizer=SHAMPOO.Set(best_effort_memory_usage_reduction=True)
    ),
}


@pytest.mark.parametrize("name", LEARNERS)
def test_a_resumed_run_equals_an_unbroken_one_and_its_slots_are_split(name):
    params = trainer.Experiment.Params().Set(
        model=Autoencoder.Params(),
        data=Points.Params(),
        learner=LEARNERS[name],
        batch_size=16,
        num_steps=6,
        log_every=1,
        eval_every=None,
    )
    params.learner.optimizer.Set(learning_rate=0.01, lr_schedule=STAIRS)

    unbroken = trainer.train(params, "unbroken")
    trainer.train(params, "resumed", stop_at=3)
    resumed = trainer.train(params, "resumed")

    rows = helpers.rows("resumed")
    assert rows == helpers.rows("unbroken")
    jax.tree.map(np.testing.assert_array_equal, resumed.state, unbroken.state)
    assert rows[-1]["loss"] < rows[0]["loss"]
    assert [row["learning_rate"] for row in rows] == pytest.approx([0.01] * 4 + [0.001] * 2)
    large = [leaf for leaf in jax.tree.leaves(resumed.state) if leaf.size > SIDE]
    assert len(large) > 2
    assert {leaf.nbytes / leaf.addressable_shards[0].data.nbytes for leaf in large} == {8}
    if params.learner.loss_scale is not None:
        assert [row["loss_scale"] for row in rows] == [4, 4, 8, 8, 16, 16]
        rates = [row["learning_rate/auxiliary_optimizers[0]"] for row in rows]
        assert rates == pytest.approx([0.02] * 4 + [0.002] * 2)
