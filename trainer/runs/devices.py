"""Sets JAX up for a run, and explains the failures of its devices."""

import contextlib
import os
import re
from collections.abc import Iterator

import jax
from jax.experimental.compilation_cache import compilation_cache

from trainer.core.errors import RunError, first_line
from trainer.core.files import cache_folder


def use_compile_cache() -> None:
    """Keeps compiled steps on disk, unless the user has set JAX's cache up already."""
    if (
        jax.__version_info__ >= (0, 11)
        and jax.process_count() > 1
        and jax.default_backend() == "cpu"
    ):
        # JAX 0.12 hangs in Gloo's collectives when a step comes from the cache. 0.10 does not.
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
        return
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = cache_folder("xla")
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        # JAX decides once whether it has a cache, which a notebook may have made it do already.
        compilation_cache.reset_cache()


@contextlib.contextmanager
def explained_failures() -> Iterator[None]:
    """Turns running out of memory, and the loss of a peer, into errors that say what to do."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError, ValueError) as error:
        reason = first_line(error)
        if isinstance(error, MemoryError) or re.search(
            "RESOURCE_EXHAUSTED|[Oo]ut of memory", reason
        ):
            raise RunError(
                f"Out of memory ({reason}).\n"
                "For the activations: raise microbatches, set model.remat=full or "
                "precision=bfloat16, or lower batch_size.\n"
                "For the variables and slots: raise mesh.data or mesh.mdl, not mesh.replica.\n"
                "`trainer plan CONFIG --devices N --memory GIB` finds settings that fit."
            ) from None
        if jax.process_count() > 1 and re.search("Gloo|NCCL|UNAVAILABLE|peer", str(error)):
            raise PeerLost(
                f"Another process of this job has died or stopped answering ({reason}). "
                "Launch the job again to resume it."
            ) from None
        raise


class PeerLost(RunError):
    """A failure that the other processes cannot be told of."""
