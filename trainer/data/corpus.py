"""Documents as one cached array of tokens, and the windows that are cut from it."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data import cache, reading, splits
from trainer.data.documents import Piece, Reader
from trainer.data.splits import Batch
from trainer.data.text_codecs import Codec

_FILES = ("tokens", "starts", "loss_starts")
_ROWS_AT_ONCE = 128


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Tokenized documents, end to end.

    Attributes:
        tokens: All the ids.
        starts: Where each document starts in `tokens`.
        loss_starts: Each document's first token that is predicted.
        has_prompts: Whether any document is a prompt with its completion.
        content_hash: A hash of the three arrays.
    """

    tokens: np.ndarray
    starts: np.ndarray
    loss_starts: np.ndarray
    has_prompts: bool
    content_hash: str


def prepare(paths: Sequence[Path], reader: Reader, codec: Codec, *, joined: bool) -> Corpus:
    """Tokenizes files, unless that was done before. `joined` makes them one document."""
    dtype = np.min_scalar_type(codec.vocab_size - 1)

    def build(folder: Path) -> dict[str, Any]:
        cache.announce(sum(path.stat().st_size for path in paths), "Preparing text")
        pieces: Iterable[Piece] = itertools.chain.from_iterable(map(reader.pieces, paths))
        if joined:
            pieces = (p._replace(starts_document=i == 0) for i, p in enumerate(pieces))
        has_prompts = _write(folder, _encoded(pieces, codec), codec, dtype)
        hashed = cache.content_hash([folder / name for name in _FILES])
        return {"has_prompts": has_prompts, "content_hash": hashed}

    suffixes = [reading.suffix_of(path) for path in paths]
    key = splits.digest(cache.stamp(paths), suffixes, reader, codec.identity, joined)
    folder, facts = cache.cached("text", key, build)
    return Corpus(
        tokens=cache.mapped(folder / "tokens", dtype),
        starts=cache.mapped(folder / "starts", np.int64),
        loss_starts=cache.mapped(folder / "loss_starts", np.int64),
        **facts,
    )


def _encoded(pieces: Iterable[Piece], codec: Codec) -> Iterator[tuple[Piece, np.ndarray]]:
    """Pairs each piece with its ids. Tokenizers spread a group of texts over the cores."""
    remaining = iter(pieces)
    while group := list(_take_group(remaining)):
        ids = iter(codec.encode_batch([p.content for p in group if isinstance(p.content, str)]))
        for piece in group:
            yield piece, next(ids) if isinstance(piece.content, str) else piece.content


def _take_group(pieces: Iterator[Piece]) -> Iterator[Piece]:
    size = 0
    for piece in itertools.islice(pieces, 4096):
        yield piece
        size += len(piece.content)
        if size >= reading.BLOCK:
            return


def _write(
    folder: Path, encoded: Iterable[tuple[Piece, np.ndarray]], codec: Codec, dtype: np.dtype
) -> bool:
    """Writes the arrays of a `Corpus`, and returns whether there were prompts."""
    prefix = np.array(codec.prefix, dtype).tobytes()
    eos = np.array([] if codec.eos_id is None else [codec.eos_id], dtype).tobytes()
    size, ending, has_prompts = 0, b"", False
    with (
        (folder / "tokens").open("wb") as tokens,
        (folder / "starts").open("wb") as starts,
        (folder / "loss_starts").open("wb") as loss_starts,
    ):
        for piece, ids in encoded:
            data = ids.astype(dtype, copy=False).tobytes()
            if piece.starts_document:
                size += tokens.write(ending) // dtype.itemsize
                # Prepared ids have whatever special tokens their maker wanted.
                data, ending = (
                    (prefix + data, eos) if isinstance(piece.content, str) else (data, b"")
                )
                unscored = len(data) // dtype.itemsize if piece.is_prompt else 0
                starts.write(np.int64(size).tobytes())
                loss_starts.write(np.int64(size + max(unscored, 1)).tobytes())
                has_prompts |= piece.is_prompt
            size += tokens.write(data) // dtype.itemsize
        tokens.write(ending)
    return has_prompts


class Windows:
    """The tokens from `start` to `stop`, where window i covers tokens iT to iT + T.

    Args:
        padded: Whether the tokens after the last whole window make one more.
        masked: Whether examples have `weights`, `segment_ids` and `positions`.
    """

    def __init__(
        self, corpus: Corpus, start: int, stop: int, seq_len: int, *, padded: bool, masked: bool
    ) -> None:
        self._corpus, self._start, self._stop = corpus, start, stop
        self._seq_len, self._masked = seq_len, masked
        self._bounds = self._whole_records() if corpus.has_prompts else None
        if self._bounds is not None:
            self._count = len(self._bounds)
        else:
            self._count = max(stop - start - 1 + (seq_len - 1) * padded, 0) // seq_len

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, indices: np.ndarray, /) -> Batch:
        indices, parts = np.asarray(indices, np.int64), []
        for start in range(0, max(len(indices), 1), _ROWS_AT_ONCE):
            parts.append(self._read(indices[start : start + _ROWS_AT_ONCE]))
            cache.release(self._corpus.tokens)
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _read(self, indices: np.ndarray) -> Batch:
        if self._bounds is None:
            first, stop = self._start + indices * self._seq_len, np.full(len(indices), self._stop)
        else:
            first, stop = self._bounds[indices].T
        places = first[:, None] + np.arange(self._seq_len + 1)
        real = places < stop[:, None]
        tokens = np.where(real, self._corpus.tokens.take(places, mode="clip"), 0).astype(np.int32)
        batch = {"inputs": tokens[:, :-1], "labels": tokens[:, 1:]}
        return batch | self._masks(places, real) if self._masked else batch

    def _masks(self, places: np.ndarray, real: np.ndarray) -> Batch:
        document = np.searchsorted(self._corpus.starts, places, side="right") - 1
        scored = real & (places >= self._corpus.loss_starts[document])
        origin = np.maximum(self._corpus.starts[document], places[:, :1])
        positions = places - origin
        return {
            "weights": scored[:, 1:].astype(np.float32),
            "segment_ids": (np.cumsum(positions == 0, axis=1) * real)[:, :-1].astype(np.int32),
            "positions": (positions * real)[:, :-1].astype(np.int32),
        }

    def _whole_records(self) -> np.ndarray:
        """Returns (start, stop) of windows that part no completion from its prompt.

        A record that is longer than a window is cut from its end backwards, so that as much of
        the prompt as fits stays with the completion. Windows with nothing to predict are left out.
        """
        starts, loss_starts, length = self._corpus.starts, self._corpus.loss_starts, self._seq_len
        ends = np.append(starts[1:], len(self._corpus.tokens))
        bounds, first = [], self._start
        while first < self._stop:
            record = ends.searchsorted(first, side="right")
            if ends[record] - first > length + 1:
                stops = range(ends[record], loss_starts[record], -length)
                bounds += [(max(stop - length - 1, first), stop) for stop in reversed(stops)]
                first = int(ends[record])
                continue
            after = ends.searchsorted(min(first + length + 1, self._stop), side="right")
            if (loss_starts[record:after] < ends[record:after]).any():
                bounds.append((first, int(ends[after - 1])))
            first = int(ends[after - 1])
        return np.array(bounds, np.int64).reshape(-1, 2)
