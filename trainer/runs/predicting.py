"""A model's outputs for the examples of a new file."""

import csv
import io
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from trainer.core import processes
from trainer.core.console import say
from trainer.core.errors import ConfigError, DataError, RunError
from trainer.core.files import output_file
from trainer.data.labelled import as_columns
from trainer.models import LanguageModel, TransformerLm
from trainer.models.base import Batch
from trainer.models.functions import Variables
from trainer.models.supervised import BaseNetworkModel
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

    def forward(variables: Variables, batch: Batch, root_key: jax.Array) -> Any:
        inputs = program.model_inputs(batch)
        result = program.model.apply(variables, "predict", inputs, key=key_for(root_key, -1)).result
        return _checked(result, size)

    compiled = jax.jit(forward, out_shardings=program.replicated)
    rows, size = NamedSharding(program.mesh, PartitionSpec(BATCH_AXES)), program.microbatch_size
    outputs: list[Any] = []
    for start in range(0, len(examples), size):
        batch = {
            name: jax.make_array_from_callback(x.shape, rows, x.__getitem__)
            for name, x in examples[np.arange(start, start + size) % len(examples)].items()
        }
        with program.in_mesh():
            result = compiled(trained.variables, batch, program.root_key())
        outputs.append(jax.tree.map(lambda x: np.asarray(x.addressable_data(0)), result))
    found = jax.tree.map(lambda *parts: np.concatenate(parts)[: len(examples)], *outputs)
    for array in jax.tree.leaves(found):
        if len(bad := np.argwhere(~np.isfinite(array))):
            raise RunError(
                f"The model's output for example {bad[0][0] + 1} of {file} is not finite."
            )
    if isinstance(found, dict):
        return _named_columns(found)
    if type(program.model.model).predict is not BaseNetworkModel.predict:
        say("predict's array is decoded as the data's labels. A dict is written as it is.")
    return program.data.decode_outputs(found.astype(np.float32))


def _named_columns(arrays: Mapping[str, np.ndarray]) -> Columns:
    columns: Columns = {}
    for name, array in arrays.items():
        new = as_columns(name, array)
        if taken := columns.keys() & new.keys():
            raise ConfigError(f"Two of predict's arrays give the column {min(taken)}. Rename one.")
        columns |= new
    return columns


def _checked(result: Any, size: int) -> Any:
    """Returns an array, or a dict of them, with floats as float32."""

    def checked(x: Any) -> jax.Array:
        if not isinstance(x, jax.Array) or x.shape[:1] != (size,):
            raise ConfigError(
                "predict must return an array with a row for each example, or a dict of such "
                f"arrays, but gave {getattr(x, 'shape', type(x).__name__)} for {size} examples."
            )
        return x.astype(np.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x

    if isinstance(result, Mapping) and result:
        return {str(name): checked(x) for name, x in result.items()}
    return checked(result)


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
        line = opened.readline(1 << 20)
    is_json = line.startswith("{")
    names = re.findall(r'"([^"]*)":', line) if is_json else re.split(r"[,\t]", line.strip())
    return not line or names == list(columns) or line.lstrip('{"').startswith("prediction")
