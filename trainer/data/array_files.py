"""Reads arrays from IDX, NumPy and picture files."""

import math
import zipfile
import zlib
from pathlib import Path

import numpy as np

from trainer.core.errors import DataError, suggest
from trainer.data import reading, splits

_PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def read_idx(path: Path) -> np.ndarray:
    """Reads an IDX file of unsigned bytes."""
    with reading.open_bytes(path) as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:3] != b"\0\0\x08" or not 1 <= magic[3] <= 4:
            raise DataError(f"{path} is not an IDX file of unsigned bytes: it starts {magic!r}.")
        shape = [int.from_bytes(file.read(4), "big") for _ in range(magic[3])]
        size, data = math.prod(shape), bytearray()
        while len(data) <= size and (block := file.read(reading.BLOCK)):
            data += block
    if len(data) != size or not size:
        problem = "empty" if not size else "too short" if len(data) < size else "too long"
        raise DataError(f"{path} is {problem}: its header gives the shape {shape}. Copy it again.")
    return np.frombuffer(data, np.uint8).reshape(shape)


def read_numpy(path: Path, key: str, hint: str) -> np.ndarray:
    """Reads the array `key` of a .npz file, or the only one of a .npy file."""
    try:
        with path.open("rb") as file:
            if not file.read(6).startswith((b"PK", b"\x93NUMPY")):
                raise ValueError("it has another format")
            file.seek(0)
            saved = np.load(file, allow_pickle=False)
            arrays = {key: saved} if isinstance(saved, np.ndarray) else saved
            array = np.asarray(arrays[key]) if key in arrays else None
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(
            f"Cannot read {key!r} from {path} ({error}). Save arrays of numbers with numpy.savez."
        ) from None
    if array is None:
        raise DataError(f"{path} has no array {key!r}. {suggest(key, arrays)} {hint}")
    if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
        raise DataError(
            f"{path}: {key!r} is {array.dtype}{list(array.shape)}, "
            "but must hold numbers, with one row for each example."
        )
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        place = tuple(map(int, np.argwhere(~np.isfinite(array))[0]))
        raise DataError(f"{path}: {key}{list(place)} is {array[place]}. Fix or remove the example.")
    try:
        return splits.narrowed({key: array})[key]
    except DataError as error:
        raise DataError(f"{path}: {error}") from None


def array_names(path: str) -> list[str]:
    """Lists the arrays of a .npz file that `read_numpy` has read."""
    if not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


def read_inputs(path: str, key: str, shape: tuple[int, ...]) -> np.ndarray:
    """Reads a file of arrays, or pictures, which are fitted to `shape`."""
    if not reading.is_many(path) and reading.suffix_of(path) not in _PICTURES:
        file = reading.existing_file(path, "FILE")
        if reading.suffix_of(path) in (".npz", ".npy"):
            return read_numpy(file, key, "Save the inputs under that name.")
        return read_idx(file)
    return np.stack([_read_picture(file, shape) for file in reading.find_files(path, "FILE")])


def fitted(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Scales an image of uint8 until it covers height × width, and keeps the centre."""
    from PIL import Image, ImageOps

    picture = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
    picture = ImageOps.fit(picture, (width, height), Image.Resampling.BILINEAR)
    return np.asarray(picture).reshape(height, width, *image.shape[2:])


def _read_picture(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    from PIL import Image, ImageOps

    channels = math.prod(shape[2:])
    if len(shape) not in (2, 3) or channels not in _MODES:
        raise DataError(f"{path} cannot be an input of shape {list(shape)}. Give a .npz file.")
    try:
        with Image.open(path) as picture:
            if picture.mode.startswith(("I", "F")):
                raise ValueError("it has more than 8 bits a channel")
            pixels = np.asarray(ImageOps.exif_transpose(picture).convert(_MODES[channels]))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise DataError(f"Cannot read {path} as a picture: {error}.") from None
    return fitted(pixels, *shape[:2]).reshape(shape)
