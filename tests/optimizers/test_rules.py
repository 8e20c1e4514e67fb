"""What must hold for every rule: state, dtypes, stacks, checkpoint names and sharding."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from trainer import ConfigError, Params, schedules
from trainer import optimizers as o
from trainer.learners import Learner
from trainer.py_utils import weight_params

QUICKLY = {"xla_backend_optimization_level": 0}
SHAMPOO = "count graft_momentum momentum preconditioner_0_root preconditioner_1_root"
# Each rule, with the names that its slots have in checkpoints, which must never change.
RULES = [
    (Params(o.Sgd, momentum=0.9), "momentum"),
    (Params(o.Sgd, momentum=0.9, rate_in_momentum=True), "velocity"),
    (Params(o.Adagrad), "accumulator"),
    (Params(o.Adadelta), "step_variance variance"),
    (Params(o.RMSProp, centered=True, momentum=0.9), "mean variance velocity"),
    (Params(o.Adam, amsgrad=True, clip_threshold=0.5), "count max_variance mean variance"),
    (Params(o.AdamW), "count mean variance"),
    (Params(o.Lion), "count mean"),
    (Params(o.Lamb, weight_decay=0.1), "count mean variance"),
    (Params(o.Ftrl, initial_accumulator_value=0), "accumulator linear"),
    (
        Params(o.ShardedAdafactor, min_dim_size_to_factor=2, beta1=0.9),
        "column_variance count row_variance velocity",
    ),
    (Params(o.Sm3), "accumulator_0 accumulator_1 mean"),
    (Params(o.Muon), "count mean"),
    (
        Params(o.DistributedShampoo, preconditioning_compute_steps=2, start_preconditioning_step=2),
        f"{SHAMPOO} statistics_0 statistics_1",
    ),
    (Params(o.Optax, name="adabelief"), "count mu nu"),
]
every_rule = pytest.mark.parametrize(
    ("rule", "slots"), [pytest.param(*row, id=type(row[0].Instantiate()).__name__) for row in RULES]
)


def test_the_list_has_every_rule():
    tested = {type(rule.Instantiate()).__name__ for rule, _ in RULES}
    assert set(o.__all__) - tested == {"BaseOptimizer", "ShardedGradientTransformation"}


@every_rule
def test_state_stays_finite_and_typed_and_a_stack_trains_as_its_layers(rule, slots):
    warm_up = Params(schedules.Linear, start=(0, 0), limit=(2, 1))
    learner = Learner(optimizer=rule.Copy().Set(learning_rate=0.1, lr_schedule=warm_up))
    specs = {
        "stack": weight_params((3, 4), repeat_prefix=[2]),
        "layer": weight_params((3, 4)),
        "narrow": weight_params((3, 4), dtype=jnp.bfloat16),
    }
    rng = np.random.default_rng(0)

    def draw(size):
        stack = (size * rng.normal(size=(2, 3, 4)) * [[[100]], [[1]]]).astype(np.float32)
        return {"stack": stack, "layer": stack[1].copy(), "narrow": stack[1].astype(jnp.bfloat16)}

    start = draw(1)
    first = state = jax.jit(lambda v: learner.init_state(v, specs), compiler_options=QUICKLY)(start)
    step = jax.jit(lambda s, g: learner.step(s, g, specs), compiler_options=QUICKLY)
    for size in [0, 1, 1e-20, np.nan, 1, 1e3, 0, 1]:
        grads = draw(size)
        copies = {path: grad.copy() for path, grad in grads.items()}
        state = step(state, grads)
        assert all(grads[path].tobytes() == copies[path].tobytes() for path in grads)

    assert all(np.isfinite(np.array(leaf, float)).all() for leaf in jax.tree.leaves(state))
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, first)
    described = jax.tree.map(lambda s: (s.full_shape, s.dtype), learner.state_specs(specs))
    assert described == jax.tree.map(lambda array: (array.shape, array.dtype), state)
    assert not np.allclose(state.mdl_vars["layer"], start["layer"], rtol=0, atol=1e-5)
    np.testing.assert_allclose(state.mdl_vars["stack"][1], state.mdl_vars["layer"], 1e-3, 1e-4)

    named = learner.named_leaves(state, specs)
    assert (named["counters/updates"], named["counters/skipped_steps"]) == (7, 1)
    assert sorted(n.split("/")[2] for n in named if n.startswith("slots/narrow/")) == slots.split()
    for slot in slots.split():
        assert named[f"slots/stack/{slot}"].shape == (2, *named[f"slots/layer/{slot}"].shape)
        assert named[f"slots/narrow/{slot}"].dtype in (jnp.float32, jnp.int32)
    jax.tree.map(np.testing.assert_array_equal, learner.from_named_leaves(named, specs), state)


class Flattened(o.BaseOptimizer):
    def _get_raw_grad_transformation(self, lr):
        return optax.flatten(optax.adam(lr))


BY_NAME = "adafactor sm3 novograd lars muon galore prodigy schedule_free_adamw"


@pytest.mark.parametrize(
    "rule",
    [
        *(rule for rule, _ in RULES),
        *(Params(o.Optax, name=name) for name in BY_NAME.split()),
        Params(o.DistributedShampoo, best_effort_memory_usage_reduction=True),
        Flattened.Params(),
    ],
)
def test_each_large_slot_holds_an_eighth(rule):
    learner = Learner(optimizer=rule, bprop_variable_exclusion=["frozen"])
    shapes = {"square": (1024, 1024), "ragged": (784, 256), "frozen": (8, 8)}
    specs = {
        p: weight_params(s, tensor_split_dims_mapping=["data", "mdl"]) for p, s in shapes.items()
    }
    mesh = AbstractMesh((4, 2), ("data", "mdl"))
    with jax.sharding.use_abstract_mesh(mesh):
        named = learner.named_leaves(learner.state_specs(specs), specs)
    for name, spec in named.items():
        if spec.nbytes > 4096:
            shard = NamedSharding(mesh, PartitionSpec(*spec.full_split)).shard_shape(spec.shape)
            assert 8 * np.prod(shard) == np.prod(spec.shape), name


@pytest.mark.quick
def test_a_users_rule_keeps_its_schedule_when_its_slots_are_reset():
    class Signum(o.BaseOptimizer):
        def _get_raw_grad_transformation(self, lr):
            return optax.chain(
                optax.ema(0.9), optax.scale_by_sign(), optax.scale_by_learning_rate(lr)
            )

    stairs = Params(schedules.PiecewiseConstant, boundaries=[1], values=[100, 10])
    learner = Learner(optimizer=Params(Signum, learning_rate=1, lr_schedule=stairs))
    specs = {"w": weight_params(())}
    first = learner.init_state({"w": jnp.zeros(())}, specs)
    named = learner.named_leaves(learner.step(first, {"w": 1.0}, specs), specs)
    fresh = {n: v for n, v in learner.named_leaves(first, specs).items() if n.startswith("slots/")}

    state = learner.step(learner.from_named_leaves(named | fresh, specs), {"w": 1.0}, specs)

    assert sorted(fresh) == ["slots/w/count", "slots/w/count.2", "slots/w/ema"]
    assert state.mdl_vars["w"] == -110
    assert learner.rates(1) == {"optimizer": 10}


@pytest.mark.parametrize(
    ("name", "args"), [("adamw", {"b1": 0.8}), ("noisy_sgd", {"key": 0}), ("ademamix", {})]
)
def test_optax_by_name_follows_optax(name, args):
    ours = o.Optax(name=name, args=args, learning_rate=0.1, clip_gradient_norm_to_value=1)
    make = getattr(optax, name, None) or getattr(optax.contrib, name)
    grads = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)

    def changes(tx):
        w = jnp.ones(3)
        return jax.lax.scan(lambda s, g: tx.update(g, s, w)[::-1], tx.init(w), grads)[1]

    expected = changes(optax.chain(optax.clip_by_global_norm(1), make(0.1, **args)))
    np.testing.assert_allclose(changes(ours.get_grad_transformation()), expected, atol=1e-6)


def test_centered_rmsprop_survives_a_steady_gradient():
    tx = o.RMSProp(centered=True).get_grad_transformation()
    grads = jnp.linspace(10, 1000, 64)
    _, changes = jax.lax.scan(lambda s, _: tx.update(grads, s)[::-1], tx.init(grads), length=300)
    assert np.isfinite(changes).all()


@pytest.mark.parametrize(
    ("cls", "fields", "message"),
    [
        (o.Sgd, {"nesterov": True}, "nesterov=True would be ignored without momentum"),
        (o.Sgd, {"clip_gradient_value": 0}, "use null"),
        (o.ShardedAdafactor, {"decay_adam": 0.9}, "without decay_method=adam"),
        (o.Optax, {"name": "adabeleif"}, "Did you mean adabelief"),
        (o.Optax, {"args": {"epsroot": 0}}, "args.epsroot .* Did you mean eps_root"),
        (o.Optax, {"args": {"learning_rate": 1}}, "Set learning_rate instead"),
        (o.Optax, {"args": {"b1": "fast"}}, "args.b1 must be a number"),
        (o.Optax, {"name": "lbfgs"}, "cannot run on gradients and variables alone"),
        (o.Optax, {"name": "adamw", "skip_lp_1d_vectors": True}, "args.weight_decay=0"),
    ],
)
def test_bad_settings_are_refused(cls, fields, message):
    with pytest.raises(ConfigError, match=message):
        Params(cls, **fields).Instantiate()
