"""A classifier's or regressor's outputs for the examples of a new file."""

import csv
import io
import math
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from trainer.core import processes
from trainer.core.errors import ConfigError, DataError, RunError
from trainer.core.files import output_file
from trainer.models import LanguageModel, TransformerLm
from trainer.models.base import Batch
from trainer.models.functions import Variables
from trainer.partitioning import BATCH_AXES
from trainer.runs.program import key_for
from trainer.runs.trained import Trained
from trainer.writers import jsonl

_SUFFIXES = (".csv", ".tsv", ".jsonl")

Columns = dict[str, list[Any]]


def write_predictions(trained: Trained, file: str, out: Path) -> None:
    """Writes a row for each example of `file`, in its order."""
    if out.suffix.lower() not in _SUFFIXES or out.is_dir():
        raise ConfigError(f"--out must be a file that ends in {' or '.join(_SUFFIXES)}: {out}.")
    columns = predict(trained, file)
    processes.on_primary(lambda: _write(columns, file, out))


def predict(trained: Trained, file: str) -> Columns:
    """Returns the model's outputs as the data names them, such as `prediction`."""
    program = trained.program
    if isinstance(program.model.model, TransformerLm | LanguageModel):
        raise ConfigError("This is a language model. For its text, use `trainer generate`.")
    trained.check_encoding()
    examples = processes.together(lambda: program.data.read_inputs(file))
    if not len(examples):
        raise DataError(f"{file} has no examples.")

    def forward(variables: Variables, batch: Batch, root_key: jax.Array) -> jax.Array:
        inputs = program.model_inputs(batch)
        return program.model.apply(variables, "predict", inputs, key=key_for(root_key, -1)).result

    compiled = jax.jit(forward, out_shardings=program.replicated)
    rows, size = NamedSharding(program.mesh, PartitionSpec(BATCH_AXES)), program.microbatch_size
    outputs = []
    for start in range(0, len(examples), size):
        batch = {
            name: jax.make_array_from_callback(x.shape, rows, x.__getitem__)
            for name, x in examples[np.arange(start, start + size) % len(examples)].items()
        }
        with program.in_mesh():
            result = compiled(trained.variables, batch, program.root_key())
        outputs.append(np.asarray(result.addressable_data(0), np.float32))
    found = np.concatenate(outputs)[: len(examples)]
    if len(bad := np.argwhere(~np.isfinite(found))):
        raise RunError(f"The model's output for example {bad[0][0] + 1} of {file} is not finite.")
    return program.data.decode_outputs(found)


def _write(columns: Columns, file: str, out: Path) -> None:
    # The outputs were float32, so more digits would be noise.
    rows = [
        [float(f"{x:.7g}") if isinstance(x, float) and math.isfinite(x) else x for x in row]
        for row in zip(*columns.values(), strict=True)
    ]
    text = io.StringIO()
    if out.suffix.lower() == ".jsonl":
        text.writelines(jsonl.encode(dict(zip(columns, row, strict=True))) for row in rows)
    else:
        delimiter = "\t" if out.suffix.lower() == ".tsv" else ","
        csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([list(columns), *rows])
    with output_file(out) as temporary:
        if out.exists() and (os.path.samefile(file, out) or not _holds_predictions(out, columns)):
            raise ConfigError(
                f"{out} exists and is not a file of predictions. Choose another name."
            )
        temporary.write_bytes(text.getvalue().encode())


def _holds_predictions(file: Path, columns: Columns) -> bool:
    """Tells an earlier output, or an empty file, from data that a slip would overwrite."""
    with file.open(errors="replace") as opened:
        start = opened.read(200)
    return not start or start.lstrip('{"').startswith(next(iter(columns)))
