"""Weights & Biases."""

import importlib.util
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from trainer.core import extras
from trainer.core.errors import RunError
from trainer.core.files import write_atomically
from trainer.writers.base import BaseWriter, scalars
from trainer.writers.jsonl import Row


class WandB(BaseWriter):
    """Logs to one Weights & Biases run for each workdir. It needs the `wandb` extra.

    A run there cannot be rewound, so steps that a resume or a rollback repeats are sent again.

    Attributes:
        project: The project to log to.
        entity: The user or team; by default the one that is logged in.
        mode: `offline` keeps the log in `wandb/` in the workdir, for `wandb sync`. By default
            the `wandb` library's own settings decide.
    """

    project: str = "trainer"
    entity: str | None = None
    mode: Literal["online", "offline"] | None = None

    def check(self) -> None:
        if importlib.util.find_spec("wandb") is None:
            raise extras.missing("wandb", extra="wandb", needed_by=self.param_path() or "WandB")

    def open(self, workdir: Path, config: Mapping[str, Any], rows: Sequence[Row]) -> None:
        import wandb

        id_file = workdir / "wandb" / "run_id"
        is_new = not id_file.is_file()
        run_id = secrets.token_hex(8) if is_new else id_file.read_text(errors="replace")
        try:
            self._run = wandb.init(
                project=self.project,
                entity=self.entity,
                mode=self.mode,
                id=run_id,
                name=workdir.name,
                dir=workdir,
                resume="allow",
                reinit="create_new",
                settings=wandb.Settings(silent=True, console="off"),
            )
        except wandb.Error as error:
            fix = f"Log in with `wandb login`, or add {self.param_path('mode')}=offline."
            raise RunError(f"Weights & Biases did not start: {error} {fix}") from None
        self._run.config.update(dict(config), allow_val_change=True)
        self._run.define_metric("*", step_metric="step")
        for row in rows if is_new else ():
            self.write(row)
        write_atomically(id_file, run_id)

    def write(self, row: Row) -> None:
        self._run.log({"step": row["step"], **scalars(row)})

    def close(self) -> None:
        self._run.finish()
