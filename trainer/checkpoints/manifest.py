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


def refuse_newer(version: int, place: Path) -> None:
    if version > FORMAT_VERSION:
        raise ConfigError(
            f"{place} is in format version {version}, and this release reads up to version "
            f"{FORMAT_VERSION}. Upgrade mesh-trainer."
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
        write_atomically(folder / FILE_NAME, _signed(content))

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / FILE_NAME
        try:
            data = path.read_bytes()
            content = json.loads(data)
            content.pop("sha256")
        except OSError as error:
            raise Damaged(f"{path} cannot be read: {error.strerror}") from None
        except (ValueError, KeyError, AttributeError, TypeError):
            raise Damaged(f"{path} is cut short or garbled") from None
        if _signed(content).encode() != data:
            raise Damaged(f"{path} does not match its own checksum")
        refuse_newer(content.pop("format_version"), path)
        if str(content["step"]) != folder.name:
            raise Damaged(f"{path} belongs to step {content['step']}")
        return cls(**content)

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


def _signed(content: dict[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(content, indent=1).encode()).hexdigest()
    return json.dumps({**content, "sha256": digest}, indent=1) + "\n"


def _crc32(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            crc = zlib.crc32(chunk, crc)
    return crc
