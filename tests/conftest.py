"""Every test runs on CPU, with 8 virtual devices in this process and caches of its own."""

import os
import shutil
import tempfile

import pytest

os.environ["JAX_PLATFORMS"] = "cpu"
# The tests spend most of their time compiling minute models, so optimizing those does not pay.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# xdist's workers inherit the folder, so that what one compiles serves the others.
_OWNS_CACHE = "TRAINER_CACHE" not in os.environ
if _OWNS_CACHE:
    os.environ["TRAINER_CACHE"] = tempfile.mkdtemp(prefix="trainer-tests-")


def pytest_configure():
    import jax

    jax.config.update("jax_num_cpu_devices", 8)


def pytest_unconfigure():
    if _OWNS_CACHE:
        shutil.rmtree(os.environ["TRAINER_CACHE"], ignore_errors=True)


def pytest_make_parametrize_id(val, argname):
    """Keeps files' bytes out of test names: they may hold a time, and all workers must agree."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
