"""Continue a text with a language model.

usage: trainer generate WORKDIR [path=value ...] --prompt TEXT [flags]

It prints the prompt and what follows, and stops at the tokenizer's end token.

Example:
  trainer generate runs/my_run --prompt "In the beginning" --temperature 0.8 --top_p 0.9
"""

import re
import sys

from absl import flags

from trainer.cli import command, jobs
from trainer.core.errors import ConfigError

_SAMPLING = ("max_tokens", "temperature", "top_p", "seed", "slide")


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("prompt", None, "The text to go on from.", values)
    flags.DEFINE_integer(
        "max_tokens", None, "The most tokens to add (200, or as many as fit).", flag_values=values
    )
    flags.DEFINE_float("temperature", 1, "Divides the logits (1); 0 is greedy.", flag_values=values)
    flags.DEFINE_float(
        "top_p", 1, "Draw from the likeliest tokens with this much probability.", flag_values=values
    )
    flags.DEFINE_integer("seed", 0, "Decides the draws (0).", flag_values=values)
    flags.DEFINE_bool(
        "slide", False, "Go on past the model's last position, dropping the oldest text.", values
    )
    command.define_step(values)
    command.define_ema(values)
    jobs.define_flags(values)


def run(words: list[str], values: flags.FlagValues) -> None:
    workdir, *overrides = command.positional(words, "WORKDIR", overrides=True)
    if values.prompt is None:
        raise ConfigError('--prompt is missing. Add --prompt "The text to go on from".')
    jobs.start(values)
    from trainer.core import processes
    from trainer.runs import devices
    from trainer.runs.generating import Generator, Sampling
    from trainer.runs.trained import load_trained

    try:
        sampling = Sampling(**{name: getattr(values, name) for name in _SAMPLING})
    except ConfigError as error:
        raise ConfigError(f"--{error}") from None
    overrides += ["eval_ema=true"] if values.ema else []
    with devices.explained_failures():
        trained = load_trained(workdir, overrides, values.step)
        text = values.prompt + Generator(trained.program, sampling)(
            trained.variables, values.prompt
        )
    if sys.stdout.isatty():  # A terminal would obey the control codes that a model writes.
        text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda code: repr(code[0])[1:-1], text)
    if processes.is_primary():
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding))
