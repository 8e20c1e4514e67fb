"""Everything about a run that can be built and checked without a workdir, and without compiling."""

from collections.abc import Sequence

from trainer.config import Params
from trainer.models import BaseModel
from trainer.runs import changes, summary
from trainer.runs.dispatch import Repeated, check_compiler_options
from trainer.runs.evaluation import Evaluator
from trainer.runs.experiment import Experiment
from trainer.runs.metrics import Objective
from trainer.runs.program import Program
from trainer.writers.jsonl import Row


class Job:
    """Building one finds every mistake that can be found before training.

    Attributes:
        program: The experiment, made concrete.
        identity: What checkpoints record of the config and the data.
        summary: The run's opening lines.
        step: The training step.
        evaluator: The evaluation, unless it is off.
        callbacks: The callbacks.
        best: What `checkpoint.keep_best` ranks by, if it is on.
    """

    def __init__(
        self, params: Params[Experiment], *, is_new_run: bool = False, example_offset: int = 0
    ) -> None:
        self.program = program = Program(params, example_offset=example_offset)
        experiment = program.experiment
        check_compiler_options(program)
        self.identity = changes.identity(program)
        self.summary = summary.describe(program)
        is_pretrained = type(program.model.model)._pretrained is not BaseModel._pretrained
        if is_new_run and experiment.init_from is None and not is_pretrained:
            _ = program.fresh_state_maker  # Another core compiles it while this one traces.
        self.step = Repeated(program, train=True)
        self.evaluator = None if experiment.eval_every is None else Evaluator(program)
        self.callbacks = [callback.Instantiate() for callback in experiment.callbacks]
        for callback in self.callbacks:
            callback._prepare(program)
        for writer in experiment.writers:
            writer.Instantiate().check()
        self.best = None
        if self.evaluator and experiment.checkpoint.keep_best:
            policy, known = experiment.checkpoint.Instantiate(), self.evaluator.metric_names()
            self.best = Objective.of_best(policy, known)
        self._stopping = None
        if self.evaluator and experiment.early_stopping is not None:
            rule, known = experiment.early_stopping.Instantiate(), self.evaluator.metric_names()
            self._stopping = rule, Objective.checked(rule, "metric", "mode", known)

    def stops_early(self, rows: Sequence[Row]) -> bool:
        """Tells whether early stopping ends a run with this history."""
        if self._stopping is None:
            return False
        rule, objective = self._stopping
        steps = sorted({row["step"] for row in rows if "examples" in row})
        return rule.is_due(steps, objective.costs(rows))

    def describe_best(self, rows: Sequence[Row]) -> str:
        """Says when the metric that early stopping watches was at its best."""
        assert self._stopping is not None
        objective = self._stopping[1]
        if costs := objective.costs(rows):
            return f"{objective.metric} was best at step {min(costs, key=costs.__getitem__)}"
        return f"{objective.metric} was never finite"
