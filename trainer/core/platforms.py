"""The kind of device for which code is being traced, which decides among kernels."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

import jax


@dataclasses.dataclass(frozen=True)
class Platform:
    """A kind of device.

    Attributes:
        name: `cpu`, `gpu` or `tpu`.
        cuda_capability: An NVIDIA GPU's major compute capability, such as 9 for an H100.
    """

    name: str
    cuda_capability: int | None = None


_assumed: contextvars.ContextVar[Platform | None] = contextvars.ContextVar("platform", default=None)


def current() -> Platform:
    """Returns the platform that is assumed, or else that of JAX's default device."""
    if assumed := _assumed.get():
        return assumed
    device = jax.devices()[0]
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]  # AMD's is `gfx...`.
    return Platform(device.platform, int(major) if major.isdecimal() else None)


@contextlib.contextmanager
def assuming(platform: Platform) -> Iterator[None]:
    """Traces for another platform, so that a step can be lowered for hardware that is not here."""
    token = _assumed.set(platform)
    try:
        yield
    finally:
        _assumed.reset(token)
