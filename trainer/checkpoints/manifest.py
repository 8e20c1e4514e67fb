"""`manifest.json`: what a checkpoint holds, and the checks that show it is whole."""

import dataclasses
import hashlib
import json
import zlib
from pathlib import Path
from typing import Any, Self

from trainer.core.errors import ConfigError, Damaged
from trainer.core.files import write_atomically

FORMAT_VERSION = 1
FILE_NAME = "manifest.json"
# Files are checked smallest first, up to this many bytes. The arrays' checksums cover the rest,
# and are computed in parallel on the devices; these serve to name the file at fault.
_FILE_CHECK_BUDGET = 2 << 30


def refuse_newer(version: int, place: Path, otherwise: str = "") -> None:
    if version > FORMAT_VERSION:
        raise ConfigError(
            f"{place} is in format version {version}, and this release reads up to version "
            f"{FORMAT_VERSION}. Upgrade mesh-trainer.{otherwise}"
        )


@dataclasses.dataclass(frozen=True)
class Manifest:
    """Everything in a checkpoint but the arrays' values.

    Attributes:
        step: The number of finished steps.
        checksum_algorithm: The name of the arrays' checksum.
        arrays: The `shape`, `dtype` and `checksum` of each array, by name.
        files: The `size`, and mostly the `crc32`, of each of Orbax's files.
        run: The rest of the run's state, as JSON data.
    """

    step: int
    checksum_algorithm: str
    arrays: dict[str, dict[str, Any]]
    files: dict[str, dict[str, int]]
    run: dict[str, Any]

    def write(self, folder: Path) -> None:
        content = {"format_version": FORMAT_VERSION, **vars(self)}
        # A line for each field. Indenting would take seconds for a long run's rows.
        body = "{\n" + "".join(f'"{key}": {json.dumps(v)},\n' for key, v in content.items())
        write_atomically(folder / FILE_NAME, body + _last_line(body.encode()).decode())

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / FILE_NAME
        try:
            data = path.read_bytes()
        except OSError as error:
            raise Damaged(f"{path} cannot be read: {error.strerror}") from None
        body = data[: -len(_last_line(b""))]
        if data != body + _last_line(body):
            raise Damaged(f"{path} does not match its own checksum")
        content = json.loads(data)
        refuse_newer(content["format_version"], path)
        if str(content["step"]) != folder.name:
            raise Damaged(f"{path} belongs to step {content['step']}")
        return cls(**{field.name: content[field.name] for field in dataclasses.fields(cls)})

    def check_files(self, folder: Path) -> None:
        """Raises `Damaged`, naming the file, if one is missing, cut or changed."""
        for name, expected in self.files.items():
            path = folder / name
            try:
                if (size := path.stat().st_size) != expected["size"]:
                    raise Damaged(f"{path} has {size:,} bytes, not {expected['size']:,}")
                if "crc32" in expected and _crc32(path) != expected["crc32"]:
                    raise Damaged(f"{path} does not match its checksum")
            except OSError as error:
                raise Damaged(f"{path} cannot be read: {error.strerror}") from None


def describe_files(folder: Path) -> dict[str, dict[str, int]]:
    """Returns the `files` entry for what is in `folder` now."""
    sizes = {path: path.stat().st_size for path in folder.rglob("*") if path.is_file()}
    files, total = {}, 0
    for path in sorted(sizes, key=lambda path: (sizes[path], path)):
        total += sizes[path]
        crc = {"crc32": _crc32(path)} if total <= _FILE_CHECK_BUDGET else {}
        files[path.relative_to(folder).as_posix()] = {"size": sizes[path], **crc}
    return files


def _last_line(body: bytes) -> bytes:
    return f'"sha256": "{hashlib.sha256(body).hexdigest()}"}}\n'.encode()


def _crc32(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            crc = zlib.crc32(chunk, crc)
    return crc
