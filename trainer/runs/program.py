"""An experiment made concrete for some devices: its data, model, learner and shardings."""

import contextlib
import functools
import math
import warnings
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from trainer.config import Params
from trainer.core import platforms
from trainer.core.background import compile_in_background
from trainer.core.errors import ConfigError
from trainer.core.train_state import TrainState
from trainer.core.weight_params import NON_TRAINABLE
from trainer.models.functions import ModelFunctions
from trainer.partitioning import BATCH_AXES
from trainer.partitioning.mesh import abstract_mesh, device_mesh
from trainer.partitioning.placement import place_variables
from trainer.partitioning.sharding import shardings_of
from trainer.runs.experiment import Experiment, build_experiment

VARIABLES = "variables/"

_MOST_STEPS_PER_DISPATCH = 100
_BLOCK_BYTES_PER_DEVICE = 16 << 20


class Program:
    """All that is fixed about a run. Building it checks the config, and allocates nothing.

    Attributes:
        params: The config as it was given, references included.
        example_offset: The examples of the steps so far, less `step × batch_size`. It is zero
            until a resume changes the batch size.
        experiment: The config, resolved.
        sizes: The size of each mesh axis.
        example: The shapes of one example.
        model: The model, as pure functions.
        specs: The weight params of each variable, with their final split.
        assignments: What the learner does with each variable.
        state_specs: The weight params of the whole `TrainState`.
        shardings: The sharding of the whole `TrainState`.
        notices: What the user should know about the sharding.
    """

    def __init__(
        self,
        params: Params[Experiment],
        planned_devices: int | None = None,
        *,
        example_offset: int = 0,
    ) -> None:
        """Uses this job's devices, or with `planned_devices`, that many imaginary ones."""
        self.params, self.example_offset = params, example_offset
        self.experiment = experiment = build_experiment(params, example_offset)
        mesh = experiment.mesh.Instantiate()
        self.sizes = mesh.sizes(planned_devices or jax.device_count())
        self.mesh: Any = (
            abstract_mesh(self.sizes) if planned_devices else device_mesh(self.sizes, jax.devices())
        )
        self.batch_shards = math.prod(self.sizes[axis] for axis in BATCH_AXES)
        self.microbatch_size = self._checked_microbatch_size()
        model = experiment.model.Instantiate()
        model.check_mesh(self.sizes)
        self.data = experiment.data.Instantiate()
        self.example = self.data.example_spec()
        self.model = ModelFunctions(
            model.fit_to_data(self.example).Instantiate(),
            jax.eval_shape(self.data.on_device, self.abstract_batch(self.microbatch_size)),
            experiment.precision,
        )
        self.specs, self.notices = place_variables(self.model.specs, mesh, self.sizes)
        self.learner = experiment.learner.Instantiate()
        self.assignments = self.learner.assignments(self.specs)
        self._narrow_frozen_variables()
        with self.in_mesh():
            self.state_specs = self.learner.state_specs(self.specs)
        self.shardings = shardings_of(self.state_specs, self.mesh)
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        # A block is [steps, microbatches, examples, ...].
        self.block_sharding = NamedSharding(self.mesh, PartitionSpec(None, None, BATCH_AXES))

    def in_mesh(self) -> contextlib.AbstractContextManager[Any]:
        """Returns the context in which the model and the learner are traced."""
        return jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh)

    @property
    def avoids_loops(self) -> bool:
        """XLA:CPU gives a convolution's gradient its fast form only outside any loop."""
        return self.model.has_convolutions and platforms.current().name == "cpu"

    @property
    def capacity(self) -> int:
        """The most steps that one dispatch can run."""
        return self._block_size(self.batch_shards)[0]

    def block_bytes(self, batch_shards: int) -> int:
        """Returns what a device holds of the examples read ahead, with the batch so split."""
        return math.prod(self._block_size(batch_shards))

    def model_inputs(self, batch: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """Turns a batch from the host into what the model takes, inside a compiled step."""
        return self.model.cast_inputs(self.data.on_device(dict(batch)))

    def eval_variables(self, state: TrainState) -> dict[str, jax.Array]:
        """Returns the variables to evaluate: with `eval_ema`, their average."""
        if self.experiment.eval_ema:
            return self.learner.averaged_variables(state)
        return state.mdl_vars

    def abstract_batch(
        self, *leading: int, sharding: Any = None
    ) -> dict[str, jax.ShapeDtypeStruct]:
        """Returns stand-ins for examples, with these dimensions in front."""
        return {
            name: jax.ShapeDtypeStruct((*leading, *a.shape), a.dtype, sharding=sharding)
            for name, a in self.example.arrays.items()
        }

    def abstract_state(self) -> TrainState:
        """Returns stand-ins for the state, with their shardings."""
        return jax.tree.map(
            lambda spec, sharding: spec.abstract().update(sharding=sharding),
            self.state_specs,
            self.shardings,
        )

    def named(self, state: TrainState) -> dict[str, Any]:
        """Returns the state's leaves under their names in a checkpoint."""
        leaves = jax.tree.leaves(state)
        return {name: leaves[index] for name, index in self._leaf_indices.items()}

    @functools.cached_property
    def _leaf_indices(self) -> dict[str, int]:
        """Naming the slots takes a trace of the optimizers, which each save need not repeat."""
        structure: Any = jax.tree.structure(self.state_specs)
        return self.learner.named_leaves(
            structure.unflatten(range(structure.num_leaves)), self.specs
        )

    def root_key(self) -> np.ndarray:
        """Returns the bits of the key from which all of the model's randomness derives."""
        return np.array([0, self.experiment.seed], np.uint32)

    def make_state(self, loaded: Mapping[str, jax.Array]) -> TrainState:
        """Returns the state, sharded from the start: `loaded` by name, and the rest fresh."""
        make = self._compile_state_maker(dict(loaded)) if loaded else self.fresh_state_maker
        return jax.block_until_ready(make.result()(dict(loaded), self.root_key()))

    @functools.cached_property
    def fresh_state_maker(self) -> Future[Any]:
        """The executable for a state with nothing loaded. Reading this starts its compilation."""
        return self._compile_state_maker({})

    def _compile_state_maker(self, loaded: dict[str, jax.Array]) -> Future[Any]:
        def make(loaded: dict[str, jax.Array], key: jax.Array) -> TrainState:
            variables = {p: loaded[VARIABLES + p] for p in self.specs if VARIABLES + p in loaded}
            if len(variables) < len(self.specs):
                variables = {**self.model.init(key_for(key, -1)), **variables}
            variables = {path: variables[path].astype(s.dtype) for path, s in self.specs.items()}
            fresh = self.named(self.learner.init_state(variables, self.specs))
            merged = {name: loaded.get(name, a).astype(a.dtype) for name, a in fresh.items()}
            return self.learner.from_named_leaves(merged, self.specs)

        with self.in_mesh(), warnings.catch_warnings(action="ignore", category=UserWarning):
            # JAX warns of donated arrays that it cannot reuse, such as repeated counters.
            sharded = jax.jit(make, out_shardings=self.shardings, donate_argnums=0)
            lowered = sharded.lower(loaded, self.root_key())
        # It runs once, and on a CPU optimizing the random draws takes longer than they do.
        options = {"xla_backend_optimization_level": 0} if platforms.current().name == "cpu" else {}
        return compile_in_background(lowered, options)

    def _block_size(self, batch_shards: int) -> tuple[int, int]:
        """Returns the steps in a block, and the bytes that a device holds of each."""
        example = sum(a.size * a.dtype.itemsize for a in self.example.arrays.values())
        step = example * self.experiment.batch_size // batch_shards
        most = 1 if self.avoids_loops else _MOST_STEPS_PER_DISPATCH
        return max(1, min(most, _BLOCK_BYTES_PER_DEVICE // max(step, 1))), step

    def _narrow_frozen_variables(self) -> None:
        frozen = [
            spec
            for path, spec in self.specs.items()
            if self.assignments[path].frozen and NON_TRAINABLE not in spec.collections
        ]
        self.experiment.refuse_unless(bool(frozen), "frozen variables", "frozen_precision")
        for spec in frozen:
            spec.dtype = jnp.dtype(self.experiment.frozen_precision)

    def _checked_microbatch_size(self) -> int:
        batch, microbatches = self.experiment.batch_size, self.experiment.microbatches
        parts = self.batch_shards * microbatches
        if batch % parts:
            factors = {f"mesh.{axis}": self.sizes[axis] for axis in BATCH_AXES}
            factors["microbatches"] = microbatches
            over = " × ".join(f"{name}={size}" for name, size in factors.items() if size > 1)
            near = [n for n in (batch // parts * parts, (batch // parts + 1) * parts) if n]
            raise ConfigError(
                f"batch_size={batch} does not divide over {over}. "
                f"Try batch_size={' or '.join(map(str, near))}."
            )
        return batch // microbatches


def key_for(root: jax.Array, step: jax.typing.ArrayLike) -> jax.Array:
    """Returns the random key of a step. Step -1 is the initialization."""
    key = jax.random.wrap_key_data(root, impl="threefry2x32")
    return jax.random.fold_in(key, step + 1)
