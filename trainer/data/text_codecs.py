"""Ways to turn text into token ids, and back."""

import abc
from collections.abc import Iterable, Sequence

import numpy as np

from trainer.core.errors import ConfigError


class Codec(abc.ABC):
    """Turns text into token ids, and back.

    Attributes:
        vocab_size: One more than the largest id.
        eos_id: The token that ends each document, if there is one.
        prefix: The tokens that start each document.
        identity: Text that is equal for two codecs only if they give the same ids.
    """

    vocab_size: int
    eos_id: int | None = None
    prefix: tuple[int, ...] = ()
    identity: str

    @abc.abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Returns the ids of each text, with no special tokens added."""

    @abc.abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of `ids`, special tokens included."""

    def encode(self, text: str) -> list[int]:
        """Returns the ids of `text`, with no special tokens added."""
        return self.encode_batch([text])[0].tolist()

    def encode_prompt(self, text: str) -> list[int]:
        """Returns the ids of `text` as the start of a document."""
        return [*self.prefix, *self.encode(text)]


class Bytes(Codec):
    """The bytes of UTF-8."""

    vocab_size = 256
    identity = "bytes"

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode("utf-8", "surrogateescape"), np.uint8) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(map(int, ids)).decode("utf-8", "replace")


class Numerals(Codec):
    """Stands in when ids come without their tokenizer: the text of 3 and 14 is ` 3 14`."""

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size, self.identity = vocab_size, f"numerals {vocab_size}"

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        for word in (word for text in texts for word in text.split()):
            if not word.isdecimal() or int(word) >= self.vocab_size:
                raise ConfigError(
                    f"{word[:40]!r} is not a token id below {self.vocab_size}. "
                    "This data has no tokenizer, so write ids, such as '3 14'."
                )
        return [np.array([int(word) for word in text.split()], np.int64) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(f" {token}" for token in ids)
