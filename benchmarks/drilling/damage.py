"""Harm to the files of a workdir, and a file system that can really be filled."""

import contextlib
import errno
import os
import random
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

KINDS = ("flipped bit", "cut file", "missing file")
LOOSE_PARTS = {
    "config.yaml": ["config.yaml"],
    "run.json": ["run.json"],
    "metrics.jsonl": ["metrics.jsonl"],
    "events.jsonl": ["events.jsonl"],
    "tensorboard": ["tensorboard/*"],
    "lock": [".trainer.lock"],
}
CHECKPOINT_PARTS = {
    "manifest": ["manifest.json"],
    "array data": ["state/**/d/*"],
    "Orbax metadata": ["state/_*", "state/**/manifest.ocdbt", "state/array_metadatas/*"],
}

# The drill's own note, in a checkpoint's folder, that it has harmed that checkpoint.
_HARMED = "harmed-by-the-drill"
_UNSHARE = ["unshare", "--map-root-user", "--mount"]
_IN_NAMESPACE = "DRILL_IN_NAMESPACE"


def harm(folder: Path, part: str, kind: str, generator: random.Random) -> bool:
    """Harms one file of a workdir or a checkpoint. Returns False if it has no such file."""
    patterns = (LOOSE_PARTS | CHECKPOINT_PARTS)[part]
    files = sorted(file for pattern in patterns for file in folder.glob(pattern))
    files = [file for file in files if kind == "missing file" or file.stat().st_size]
    if not files:
        return False
    file = generator.choice(files)
    data = bytearray(file.read_bytes())
    if kind == "missing file":
        file.unlink()
    elif kind == "cut file":
        file.write_bytes(data[: generator.randrange(len(data))])
    else:
        data[generator.randrange(len(data))] ^= 1 << generator.randrange(8)
        file.write_bytes(data)
    if part in CHECKPOINT_PARTS:
        (folder / _HARMED).touch()
    return True


def checkpoints(workdir: Path, *, harmed: bool) -> list[int]:
    """Returns the steps that the drill has harmed, or those that it has not."""
    folders = workdir.glob("checkpoints/[0-9]*")
    return sorted(int(f.name) for f in folders if (f / _HARMED).exists() == harmed)


def contents(folder: Path) -> dict[Path, bytes]:
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def fill(disk: Path) -> None:
    """Takes all the space that is free on a file system."""
    try:
        with (disk / "ballast").open("ab", 0) as ballast:
            while True:
                ballast.write(bytes(1 << 16))
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise


def free(disk: Path) -> None:
    (disk / "ballast").unlink(missing_ok=True)


def enter_mount_namespace() -> bool:
    """Restarts this program in a mount namespace of its own, if the system allows one."""
    if _IN_NAMESPACE in os.environ:
        return True
    probe = [*_UNSHARE, "mount", "-t", "tmpfs", "tmpfs", str(Path(__file__).parent)]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        return False
    os.environ[_IN_NAMESPACE] = "1"
    os.execvp(_UNSHARE[0], [*_UNSHARE, sys.executable, *sys.argv])


@contextlib.contextmanager
def small_disk(folder: Path) -> Iterator[None]:
    """Mounts 16 MiB on a folder. If the drill fails, what was on it is kept beside it."""
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", folder], check=True)
    try:
        yield
    except BaseException:
        shutil.copytree(folder, folder.with_name("copy-of-disk"))
        raise
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
