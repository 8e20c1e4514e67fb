"""Finds users' files, and reads them whatever their compression, encoding and line ends."""

import codecs
import contextlib
import glob
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated, Any

from trainer.config.marks import Mark
from trainer.core.errors import ConfigError, DataError, suggest

MAX_LINE = 64 * 2**20
BLOCK = 2**20

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # It starts with UTF-16's, so it goes first.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "an Office file",
    b"%PDF-": "a PDF",
    b"PAR1\x15": "Parquet",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
}


class _IsEncoding(Mark):
    def apply(self, value: Any, path: str) -> Any:
        try:
            "a".encode(value)
        except LookupError:
            raise ConfigError(f"{path}={value} is not an encoding, such as cp1251.") from None
        return value


Encoding = Annotated[str, _IsEncoding()]


def is_many(path: str) -> bool:
    """Tells whether a path is a folder or a glob."""
    return os.path.isdir(path) or (not os.path.exists(path) and glob.escape(path) != path)


def find_files(path: str, param: str) -> list[Path]:
    """Returns the files that a file, folder or glob stands for, sorted, without hidden ones."""
    if not is_many(path):
        return [existing_file(path, param)]
    pattern = os.path.join(glob.escape(path), "**") if os.path.isdir(path) else path
    found = [name for name in sorted(glob.glob(pattern, recursive=True)) if not os.path.isdir(name)]
    if not found:
        raise DataError(f"{param}={path} has no files. Give a file, a folder or a glob that has.")
    return [existing_file(name, param) for name in found]


def existing_file(path: str, param: str) -> Path:
    """Returns `path`, after checking that it is a file that can be read more than once."""
    file = Path(path)
    if not os.path.exists(file):
        beside = os.listdir(file.parent) if os.access(file.parent / ".", os.X_OK | os.R_OK) else []
        hint = suggest(file.name, beside, otherwise="Check the spelling.")
        hint += " If it has moved, give its new path."
        raise DataError(f"{param}={path} does not exist. {hint}")
    if not file.is_file():
        raise DataError(f"{param}={path} must be a regular file, and not a folder or a pipe.")
    if not os.access(file, os.R_OK):
        raise DataError(f"{param}={path} cannot be read. Check its permissions.")
    return file


def suffix_of(path: str | Path) -> str:
    """Returns the lower-case extension, not counting `.gz`."""
    return os.path.splitext(str(path).lower().removesuffix(".gz"))[1]


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file, through gzip if it is compressed."""
    try:
        with path.open("rb") as file:
            packed: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            yield packed
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DataError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None


def read_blocks(path: Path, encoding: str | None, param: str) -> Iterator[str]:
    """Yields a file's text in pieces, with `\\n` for line ends and no byte-order mark.

    `param` is the full path of the field that sets `encoding`, for messages.
    """
    encoding = encoding or _detect_encoding(path, param)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line, is_first = 1, True
    with open_bytes(path) as file:
        while True:
            data = file.read(BLOCK)
            try:
                text = decoder.decode(data, final=not data)
            except UnicodeError as error:
                before = data[: getattr(error, "start", 0)].decode(encoding, "replace")
                raise _not_encoded_as(encoding, path, line + before.count("\n"), param) from None
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise DataError(
                    f"{path}, line {line}: a zero byte, which text does not have. Remove it, or "
                    f"if the file is UTF-16, add {param}=utf-16-le."
                )
            yield text.removeprefix("\ufeff") if is_first else text
            line, is_first = line + text.count("\n"), False
            if not data:
                return


def read_lines(path: Path, encoding: str | None, param: str) -> Iterator[str]:
    """Yields a file's lines without their ends, and refuses one that is over `MAX_LINE`."""
    pending: list[str] = []
    count = 0
    for block in read_blocks(path, encoding, param):
        first, *rest = block.split("\n")
        pending.append(first)
        if sum(map(len, pending)) > MAX_LINE:
            raise DataError(
                f"{path}, line {count + 1}: over the limit of {MAX_LINE:,} characters. "
                "Put each record on a line of its own."
            )
        if rest:
            yield "".join(pending)
            yield from rest[:-1]
            pending, count = [rest[-1]], count + len(rest)
    if any(pending):
        yield "".join(pending)


def _detect_encoding(path: Path, param: str) -> str:
    with open_bytes(path) as file:
        head = file.read(4096)
    for magic, name in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise DataError(f"{path} is {name}. Save it as text, plain or gzipped.")
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) < len(head) / 40:
        return "utf-16-be" if even > odd else "utf-16-le"
    return _utf8_or_windows(path, param)


def _utf8_or_windows(path: Path, param: str) -> str:
    """Takes a file for Windows-1252 only if none of it is UTF-8 and it reads as Western text."""
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    line, bad_line, other_script = 1, None, False
    with open_bytes(path) as file:
        while data := file.read(BLOCK):
            if b"\0" in data:
                return "utf-8"  # Reading it reports the place.
            text = decoder.decode(data)
            if not text.isascii():
                if bad_line is None and (bad := re.search("[\udc80-\udcff]", text)):
                    bad_line = line + text.count("\n", 0, bad.start())
                # Western words have accents here and there, and never five in a row.
                other_script = other_script or bool(
                    re.search("[^\0-\x7f\udc80-\udcff]|[\udcc0-\udcff]{5}", text)
                )
            line += text.count("\n")
    if bad_line is None and decoder.decode(b"", final=True):
        bad_line = line
    if bad_line is not None and other_script:
        raise _not_encoded_as("utf-8", path, bad_line, param)
    return "utf-8" if bad_line is None else "cp1252"


def _not_encoded_as(encoding: str, path: Path, line: int, param: str) -> DataError:
    return DataError(
        f"{path}, line {line}: not valid {encoding}. Save the whole file as UTF-8, "
        f"or name its encoding, as in {param}=cp1251."
    )
