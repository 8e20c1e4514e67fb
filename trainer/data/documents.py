"""Reads the documents in text files, JSON Lines, TFDS shards and files of token ids."""

import dataclasses
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainer.core.errors import DataError, some
from trainer.data import reading, tfds_files

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_ID_SUFFIXES = (".npy", ".bin")
MAX_NESTING = 100

_PIECE = 2**16
# Tokenizers split before a space between words, so a cut there changes no token.
_CUTS = (re.compile(r"(?s:.*)\w(?= \w)"), re.compile(r"(?s:.*)\S\n(?=\S)"))


class Piece(NamedTuple):
    """A part of a document. Documents come in parts so that their size needs no limit."""

    content: str | np.ndarray
    starts_document: bool
    is_prompt: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reader:
    """The settings of `Text` that decide how files are read."""

    vocab_size: int
    takes_text: bool
    text_field: str
    encoding: str | None
    token_dtype: str | None
    param_path: Callable[[str], str] = dataclasses.field(repr=False)

    def pieces(self, path: Path) -> Iterator[Piece]:
        """Yields the pieces of each document in a file."""
        suffix = reading.suffix_of(path)
        if suffix in _JSON_SUFFIXES:
            return self._json_lines(path)
        if suffix in _ID_SUFFIXES:
            return _document(self._ids(path))
        if tfds_files.is_shard(path):
            return self._shard(path)
        self._check_takes_text(str(path))
        return _document(
            _cut(reading.read_blocks(path, self.encoding, self.param_path("encoding")))
        )

    def _check_takes_text(self, place: str) -> None:
        if not self.takes_text:
            raise DataError(
                f"{place} holds text, but {self.param_path('vocab_size')} is for token ids. "
                f"Set it to null, and read bytes or name a {self.param_path('tokenizer')}."
            )

    def _json_lines(self, path: Path) -> Iterator[Piece]:
        lines = reading.read_lines(path, self.encoding, self.param_path("encoding"))
        for number, line in enumerate(lines, 1):
            # Files that were joined with `cat` have a byte-order mark at each seam.
            if line := line.removeprefix("\ufeff").strip():
                place = f"{path}, line {number}"
                yield from self._record(_parse_record(line, place), place)

    def _shard(self, path: Path) -> Iterator[Piece]:
        for number, record in enumerate(tfds_files.read_shard(path)):
            place = f"{path}, record {number}"
            try:
                texts = {k: v.decode() if isinstance(v, bytes) else v for k, v in record.items()}
            except UnicodeDecodeError:
                raise DataError(f"{place}: not valid UTF-8.") from None
            yield from self._record(
                {k: v.tolist() if hasattr(v, "tolist") else v for k, v in texts.items()}, place
            )

    def _record(self, record: dict[str, Any], place: str) -> Iterator[Piece]:
        is_pair = "prompt" in record and "completion" in record
        if is_pair and (self.text_field == "text" or self.text_field not in record):
            if self.text_field in record:
                raise DataError(
                    f"{place}: has both 'text' and a 'prompt' with its 'completion', "
                    "so it is unclear what to train on. Keep one or the other."
                )
            yield Piece(self._text(record, "prompt", place), starts_document=True, is_prompt=True)
            for part in _cut([self._text(record, "completion", place)]):
                yield Piece(part, starts_document=False)
        elif self.text_field in record:
            yield from _document(_cut([self._text(record, self.text_field, place)]))
        elif "input_ids" in record:
            ids = record["input_ids"]
            if not isinstance(ids, list) or any(type(token) is not int for token in ids):
                raise DataError(f"{place}: 'input_ids' must be a list of integers.")
            yield Piece(self._checked(np.array(ids), place, 0), starts_document=True)
        else:
            raise DataError(
                f"{place}: needs {self.text_field!r}, or 'prompt' and 'completion', or "
                f"'input_ids', but has {some((repr(key[:40]) for key in record), 8) or 'none'}. "
                f"To read another field, set {self.param_path('text_field')}."
            )

    def _text(self, record: dict[str, Any], field: str, place: str) -> str:
        self._check_takes_text(place)
        value = record[field]
        if not isinstance(value, str):
            shown = json.dumps(value, default=str)[:40]
            raise DataError(f"{place}: {field!r} must be a string, not {shown}.")
        if not value.isascii() and (half := re.search("[\ud800-\udfff]", value)):
            raise DataError(f"{place}: {field!r} holds {half[0]!a}, which is half a character.")
        return value

    def _ids(self, path: Path) -> Iterator[np.ndarray]:
        with reading.open_bytes(path) as file:
            dtype, expected = self._id_header(file, path)
            count = 0
            while data := file.read(reading.BLOCK):
                if len(data) % dtype.itemsize:
                    raise DataError(f"{path} ends in the middle of a {dtype.name}. Is it cut off?")
                yield self._checked(np.frombuffer(data, dtype), str(path), count)
                count += len(data) // dtype.itemsize
        if expected not in (None, count):
            raise DataError(f"{path} should hold {expected} ids, but has {count}. Copy it again.")

    def _id_header(self, file: Any, path: Path) -> tuple[np.dtype, int | None]:
        if reading.suffix_of(path) == ".bin":
            if self.token_dtype is None:
                field = self.param_path("token_dtype")
                raise DataError(f"{path} does not say how wide its ids are. Add {field}=uint16.")
            return np.dtype(self.token_dtype).newbyteorder("<"), None
        npy = np.lib.format
        try:
            is_old = npy.read_magic(file) == (1, 0)
            header = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
            shape, _, dtype = header(file)
        except ValueError as error:
            raise DataError(f"{path} is not a .npy file: {error}.") from None
        if len(shape) != 1 or dtype.kind not in "iu":
            raise DataError(f"{path} must hold one row of integer ids, not {dtype}{list(shape)}.")
        return dtype, shape[0]

    def _checked(self, ids: np.ndarray, place: str, offset: int) -> np.ndarray:
        if len(ids) and not 0 <= int(ids.min()) <= int(ids.max()) < self.vocab_size:
            index = int(np.argmax((ids < 0) | (ids >= self.vocab_size)))
            raise DataError(
                f"{place}: token {offset + index} is {ids[index]}, outside the vocabulary of "
                f"{self.vocab_size}. Set {self.param_path('vocab_size')}, or the "
                f"{self.param_path('tokenizer')} that made these ids."
            )
        return ids


def has_records(path: str | Path) -> bool:
    """Tells from its name whether a file holds records with fields."""
    return reading.suffix_of(path) in _JSON_SUFFIXES or tfds_files.is_shard(path)


def _document(parts: Iterable[Any]) -> Iterator[Piece]:
    for index, part in enumerate(parts):
        yield Piece(part, starts_document=index == 0)


def _cut(blocks: Iterable[str]) -> Iterator[str]:
    """Yields the same text in pieces that a tokenizer can take one by one."""
    text = ""
    for block in blocks:
        text, start = text + block, 0
        while len(text) - start > _PIECE:
            stop = start + _PIECE
            cuts = (cut.match(text, stop - 4096, stop) for cut in _CUTS)
            stop = next((cut.end() for cut in cuts if cut), stop)
            yield text[start:stop]
            start = stop
        text = text[start:]
    if text:
        yield text


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        last = {key: index for index, (key, _) in enumerate(pairs)}
        repeated = next(key for index, (key, _) in enumerate(pairs) if last[key] != index)
        raise ValueError(f"the field {repeated[:40]!r} is there twice")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _parse_record(line: str, place: str) -> dict[str, Any]:
    fix = "Each line must hold one JSON object"
    try:
        record = _DECODER.decode(line)
        if line.count("[") + line.count("{") > MAX_NESTING:
            _check_nesting(record, MAX_NESTING)
    except RecursionError:
        raise DataError(f"{place}: nested deeper than the limit of {MAX_NESTING}.") from None
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise DataError(f"{place}: broken JSON ({problem}). {fix}.") from None
    except ValueError as error:
        raise DataError(f"{place}: {error}.") from None
    if not isinstance(record, dict):
        raise DataError(f'{place}: found {line[:20]!r}. {fix}, such as {{"text": "..."}}.')
    return record


def _check_nesting(value: Any, levels: int) -> None:
    if isinstance(value, dict | list):
        if not levels:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _check_nesting(item, levels - 1)
