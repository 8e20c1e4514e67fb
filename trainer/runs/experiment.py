"""`Experiment`, the root of every config."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from trainer.checkpoints.retention import Checkpointing
from trainer.config import Configurable, Params, PositiveFloat, PositiveInt, Range, template
from trainer.config.params import freeze
from trainer.data import BaseData
from trainer.learners import Learner, LossScale
from trainer.models import BaseModel, lora
from trainer.partitioning import Mesh
from trainer.runs.callbacks import BaseCallback
from trainer.runs.early_stopping import EarlyStopping
from trainer.runs.generating import Samples  # noqa: F401 (configs find it by name)
from trainer.runs.recovery import Recovery
from trainer.runs.warm_start import InitFrom
from trainer.writers import BaseWriter, TensorBoard

# These don't change what is learned, so a config that differs only in them is the same run's.
INCIDENTAL = (
    "mesh",
    "log_every",
    "eval_every",
    "eval_examples",
    "checkpoint",
    "writers",
    "peak_flops",
)


class Experiment(Configurable):
    """Everything that describes a run.

    Attributes:
        seed: Decides the first variables, the order of the data, and all other randomness.
        num_steps: The number of steps to train for.
        num_epochs: In place of `num_steps`: the number of passes over the train split.
        batch_size: The examples in one step, over all devices.
        microbatches: The number of parts in which a step's batch is processed, to save memory.
        precision: What variables and inputs are cast to for the computation. Trained variables
            stay float32. `float16` turns loss scaling on.
        frozen_precision: The type in which frozen variables are stored, to save memory.
        log_every: Logs at each multiple of this step, and at the last; null only at the last.
        eval_every: Evaluates at each multiple of this step, and at the last; null never.
        eval_examples: Evaluates on only this many first examples of each eval set.
        eval_ema: Whether evaluation uses the average that `learner.ema` keeps.
        deterministic: Whether to use only GPU kernels that repeat bit for bit, which are slower.
            CPUs and TPUs always do.
        compiler_options: XLA's options for the step, by name.
        peak_flops: One device's peak FLOP/s, to log `mfu` on hardware whose peak is not built in.
        model: What is trained.
        data: What it is trained on.
        learner: How gradients change the variables.
        mesh: How the devices share the work.
        checkpoint: When to save, and what to keep.
        init_from: A warm start from another run, or from a safetensors file.
        recovery: What to do when training diverges.
        early_stopping: Ends the run when an eval metric stops improving.
        writers: Where metrics go, besides `metrics.jsonl`.
        callbacks: Code to run every so many steps.
    """

    seed: Annotated[int, Range(at_least=0, below=2**31)] = 0
    num_steps: Annotated[int, Range(at_least=0, below=2**31)] | None = 1000
    num_epochs: PositiveFloat | None = None
    batch_size: PositiveInt = 32
    microbatches: PositiveInt = 1
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    frozen_precision: Literal["float32", "bfloat16", "float16"] = "float32"
    log_every: PositiveInt | None = 100
    eval_every: PositiveInt | None = 1000
    eval_examples: PositiveInt | None = None
    eval_ema: bool = False
    deterministic: bool = False
    compiler_options: Mapping[str, Any] | None = None
    peak_flops: PositiveFloat | None = None
    model: Params[BaseModel]
    data: Params[BaseData]
    learner: Params[Learner] = template(Learner)
    mesh: Params[Mesh] = template(Mesh)
    checkpoint: Params[Checkpointing] = template(Checkpointing)
    init_from: Params[InitFrom] | None = None
    recovery: Params[Recovery] = template(Recovery)
    early_stopping: Params[EarlyStopping] | None = None
    writers: Sequence[Params[BaseWriter]] = dataclasses.field(
        default_factory=lambda: [TensorBoard.Params()]
    )
    callbacks: Sequence[Params[BaseCallback]] = ()

    def validate(self) -> None:
        if self.num_steps is None:
            raise self.invalid("num_steps", "leaves the run no length. Set it, or num_epochs.")
        if self.num_epochs is not None:
            raise self.invalid("num_epochs", "and num_steps are both set. Make one of them null.")
        if self.eval_ema and self.learner.ema is None:
            raise self.invalid("eval_ema", "needs an average. Add learner.ema.decay=0.999.")
        if self.checkpoint.keep_best and self.eval_every is None:
            raise self.invalid("eval_every", "leaves checkpoint.keep_best nothing to rank by.")
        if self.early_stopping is not None and self.eval_every is None:
            raise self.invalid("eval_every", "leaves early_stopping nothing to watch.")
        if self.recovery.rollback and self.checkpoint.every is None:
            raise self.recovery.Instantiate().invalid(
                "rollback", "needs steps to return to. Add checkpoint.every=1000, or similar."
            )
        for value in self.params.__arguments__.values():
            for part in value if isinstance(value, tuple) else [value]:
                if isinstance(part, Params):
                    part.Instantiate()


def resolve_without_data(params: Params[Experiment]) -> Params[Experiment]:
    """Resolves and checks every reference, with a stand-in for a length that is given in epochs."""
    return freeze(params.Copy().Set(num_steps=10**6) if params.num_steps is None else params)


def build_experiment(params: Params[Experiment], example_offset: int = 0) -> Experiment:
    """Builds an experiment, with the settings that follow from others filled in."""
    params = params.Copy()
    if params.num_epochs is not None and params.num_steps is None:
        known = resolve_without_data(params)
        examples = known.num_epochs * known.data.Instantiate().epoch_size()
        steps = math.ceil((examples - example_offset) / known.batch_size)
        params.Set(num_steps=max(steps, 0), num_epochs=None)
    if params.precision == "float16" and params.learner.loss_scale is None:
        params.learner.loss_scale = LossScale.Params()
    if "model" in params.__arguments__ and params.model.lora is not None:
        lora.train_adapters(params.learner)
    return params.Instantiate()
