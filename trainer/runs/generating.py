"""Text from a language model, for `trainer generate` and for samples during training."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.config import Configurable, NonNegativeFloat, PositiveInt, Range
from trainer.core.errors import ConfigError, RunError
from trainer.data import Codec
from trainer.layers.attention import Layout
from trainer.models import LanguageModel, TransformerLm
from trainer.models.functions import Variables
from trainer.runs.callbacks import BaseCallback, Snapshot

if TYPE_CHECKING:  # The experiment imports this module, so that configs can name `Samples`.
    from trainer.runs.program import Program

_DEFAULT_MAX_TOKENS = 200
# Buffers grow in such steps, so that similar lengths share a compiled program.
_ROUND_TO = 64


class Sampling(Configurable):
    """How the next tokens are chosen.

    Attributes:
        max_tokens: The most tokens to add; by default 200, or as many as the model has room for.
        temperature: Divides the logits. At 0 the likeliest token is always taken.
        top_p: Draws from the fewest likeliest tokens that hold this share of the probability.
        seed: Decides the draws.
        slide: Whether to go on past the model's last position, by dropping the older half of
            the context each time it is full.
    """

    max_tokens: Annotated[PositiveInt, Range(at_most=2**20)] | None = None
    temperature: NonNegativeFloat = 1.0
    top_p: Annotated[float, Range(above=0, at_most=1)] = 1.0
    seed: Annotated[int, Range(at_least=0, below=2**31)] = 0
    slide: bool = False

    def draw(self, logits: jax.Array, key: jax.Array) -> jax.Array:
        """Returns a token for a vector of logits."""
        if self.temperature < np.finfo(np.float32).tiny:
            return jnp.argmax(logits)
        logits = logits.astype(jnp.float32)
        logits = (logits - logits.max()) / self.temperature
        if self.top_p == 1:
            return jax.random.categorical(key, logits)
        order = jnp.argsort(-logits)
        shares = jax.nn.softmax(logits[order])
        is_kept = (jnp.cumsum(shares) - shares < self.top_p).at[0].set(True)
        return order[jax.random.categorical(key, jnp.where(is_kept, logits[order], -jnp.inf))]


class Generator:
    """Continues prompts. Every process of a job must make the same calls.

    Args:
        program: A run of a language model on text.
        sampling: How to choose tokens.
        prefix: What messages put before the name of a field of `sampling`.
    """

    def __init__(self, program: "Program", sampling: Sampling, prefix: str = "--") -> None:
        self._program, self._sampling, self._prefix = program, sampling, prefix
        model = program.model.model
        if not isinstance(model, TransformerLm | LanguageModel):
            raise ConfigError(
                f"Generating text needs a TransformerLm, PretrainedLm or LanguageModel, and this "
                f"model is a {type(model).__name__}. For its outputs, use `trainer predict`."
            )
        if not hasattr(program.data, "codec"):
            raise ConfigError(
                f"Generating text needs a tokenizer, and {type(program.data).__name__} has none. "
                "Use data=Text, or give the class a `codec` that is a data.Codec."
            )
        self._codec: Codec = program.data.codec
        self._has_cache = isinstance(model, TransformerLm)
        # A user's network may have variables that depend on the length, so it always gets that.
        self._limit = program.example.arrays["inputs"].shape[0]
        if isinstance(model, TransformerLm):
            self._limit = model.longest_input()
        self._extend = jax.jit(self._extended, static_argnums=1, out_shardings=program.replicated)

    def check(self, prompt: str) -> tuple[list[int], int]:
        """Returns the prompt's ids and the most tokens to add, or refuses what does not fit."""
        ids, wanted = self._codec.encode_prompt(prompt), self._sampling.max_tokens
        if not ids:
            raise ConfigError("The prompt is empty, and this model needs a token to go on from.")
        if self._limit is None or self._sampling.slide:
            return ids, wanted or _DEFAULT_MAX_TOKENS
        room = self._limit - len(ids) + 1  # The last token is never an input.
        if room < (wanted or 1):
            fix = f"Set {self._prefix}max_tokens={room}" if room > 0 else "Shorten the prompt"
            raise ConfigError(
                f"The model has {self._limit} positions, too few for {len(ids)} tokens of prompt "
                f"and {wanted or 1} more. {fix}, or add {self._prefix}slide=true to drop the "
                "oldest context as it fills."
            )
        return ids, wanted or min(room, _DEFAULT_MAX_TOKENS)

    def __call__(self, variables: Variables, prompt: str) -> str:
        """Returns the text that follows `prompt`, up to the end token."""
        ids, count = self.check(prompt)
        start, limit = len(ids), self._limit or np.inf
        size = int(min(limit, -(-(start + count) // _ROUND_TO) * _ROUND_TO))
        size = size if self._has_cache else int(limit)
        while len(ids) < start + count:
            context = ids if len(ids) <= size else ids[-max(1, size // 2) :]
            tokens = np.zeros(size + 1, np.int32)
            tokens[: len(context)] = context
            stop = min(size + 1, len(context) + start + count - len(ids))
            with self._program.in_mesh():
                results = self._extend(variables, len(context), tokens, stop, len(ids) - start)
            tokens, end, is_finite = (np.asarray(x.addressable_data(0)) for x in results)
            if not is_finite:
                raise RunError("The model's logits are not finite, so it cannot write text.")
            ids = ids + tokens[len(context) : end].tolist()
            if ids[-1] == self._codec.eos_id:
                ids.pop()
                break
        # Decoded alone, the first new token could lose the space that it starts with.
        return self._codec.decode(ids)[len(self._codec.decode(ids[:start])) :]

    def _extended(
        self, variables: Variables, given: int, tokens: jax.Array, stop: jax.Array, done: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Fills `tokens` from `given` up to `stop` or an end token, after `done` earlier draws."""
        model, size = self._program.model, len(tokens) - 1
        variables, key = model.cast_variables(variables), jax.random.key(self._sampling.seed)
        apply = functools.partial(model.apply, variables, key=key)
        eos_id = -1 if self._codec.eos_id is None else self._codec.eos_id

        def advance(state: Any, unseen: int = 1) -> Any:
            tokens, end, is_finite, cache = state
            if self._has_cache:
                positions = (end - unseen + jnp.arange(unseen))[None]
                layout = Layout(positions, cache_len=size)
                applied = apply("next_logits", tokens[positions], layout, cache=cache)
                logits, cache = applied.result[0], applied.cache
            else:
                logits = apply("logits", tokens[None, :size]).result[0, end - 1]
            # A model's vocabulary may be padded with ids that stand for no text.
            logits = logits[: self._codec.vocab_size]
            token = self._sampling.draw(logits, jax.random.fold_in(key, done + end - given))
            return tokens.at[end].set(token), end + 1, is_finite & jnp.isfinite(logits.max()), cache

        first = advance((tokens, jnp.int32(given), True, {}), unseen=given)
        last = jax.lax.while_loop(
            lambda state: (state[1] < stop) & (state[0][state[1] - 1] != eos_id), advance, first
        )
        return last[:3]


class Samples(BaseCallback, Sampling):
    """Logs what a language model writes, to the terminal and to `events.jsonl`.

    Attributes:
        prompts: The texts to continue.
    """

    prompts: Sequence[str] = ("\n",)

    def validate(self) -> None:
        if not self.prompts or len(set(self.prompts)) < len(self.prompts):
            raise self.invalid("prompts", "must hold one or more texts, each once.")

    def _prepare(self, program: "Program") -> None:
        self._program = program
        self._generator = Generator(program, self, f"{self.param_path()}.")
        for prompt in self.prompts:
            self._generator.check(prompt)

    def __call__(self, run: Snapshot) -> Mapping[str, str]:
        variables = self._program.eval_variables(run.state)
        return {prompt: self._generator(variables, prompt) for prompt in self.prompts}
