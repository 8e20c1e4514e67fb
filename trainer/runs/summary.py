"""What a run says of itself when it starts."""

import math

import jax

from trainer.config.params import class_of
from trainer.core.console import format_bytes
from trainer.core.errors import some
from trainer.runs.program import Program


def describe(program: Program) -> list[str]:
    """Returns the opening lines: the model, the data, the mesh, and who owns which variables."""
    experiment, model = program.experiment, program.model.model
    sizes = {path: math.prod(spec.full_shape) for path, spec in program.specs.items()}
    state_bytes = sum(spec.nbytes for spec in jax.tree.leaves(program.state_specs))
    label = " ".join(filter(None, [class_of(experiment.model).__name__, model.name]))
    examples = program.data.epoch_size()
    total = (experiment.num_steps or 0) * experiment.batch_size + program.example_offset
    epochs = total / examples
    axes = ", ".join(f"{axis}={size}" for axis, size in program.sizes.items())
    hosts = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
    lines = [
        (
            "model",
            f"{label}, {sum(sizes.values()):,} parameters, {experiment.precision}, "
            f"{format_bytes(state_bytes)} of state",
        ),
        (
            "data",
            f"{type(program.data).__name__}, {examples:,} examples; "
            f"{experiment.num_steps:,} steps of {experiment.batch_size} ({epochs:.3g} epochs)",
        ),
        ("mesh", f"{axes} on {jax.device_count()} × {jax.devices()[0].device_kind}{hosts}"),
    ]
    groups: dict[str, list[str]] = {}
    for path in program.specs:
        groups.setdefault(owner_of(program, path), []).append(path)
    for owner, paths in groups.items():
        noun = "variable" if len(paths) == 1 else "variables"
        count = f"{len(paths)} {noun}, {sum(sizes[path] for path in paths):,} parameters"
        lines.append(("learner", f"{owner}: {count} ({some(paths, 2)})"))
    return [f"{title:<9}{text}" for title, text in lines] + program.notices


def owner_of(program: Program, path: str) -> str:
    """Says what changes a variable, such as `optimizer (Adam)` or `frozen`."""
    assignment = program.assignments[path]
    if assignment.overwritten:
        return "overwritten"
    if assignment.optimizer is None:
        return "frozen" if assignment.frozen else "not trained"
    field, _, index = assignment.optimizer.rstrip("]").partition("[")
    params = getattr(program.learner, field)
    return f"{assignment.optimizer} ({class_of(params[int(index)] if index else params).__name__})"
