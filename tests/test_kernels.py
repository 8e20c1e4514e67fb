"""Each fast kernel against its plain form, and as much of the accelerator path as a CPU shows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import trainer
from tests import helpers
from trainer.core.platforms import Platform, assuming
from trainer.layers import kernels
from trainer.runs.dispatch import Repeated
from trainer.runs.program import Program


def assert_same_with_gradients(fast, plain, *shapes):
    random = np.random.RandomState(0)
    inputs = [random.randn(*shape).astype(np.float32) for shape in shapes]
    cotangent = random.randn(*jax.eval_shape(plain, *inputs).shape).astype(np.float32)

    def results(function):
        output, backward = jax.vjp(function, *inputs)
        return output, *backward(cotangent)

    for found, expected in zip(*jax.jit(lambda: (results(fast), results(plain)))(), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("shape", [(8, 2), (3, 5)])
def test_projection_equals_autodiff(shape):
    assert_same_with_gradients(kernels.project, jnp.matmul, (2, 150, shape[0]), shape)


def test_gelu_equals_autodiff():
    # Where tanh saturates, each float32 slope is up to 4e-6 from the true one.
    x = np.linspace(-12, 12, 2001, dtype=np.float32)
    found, expected = (
        jax.jit(jax.vmap(jax.value_and_grad(gelu)))(x) for gelu in (kernels.gelu, jax.nn.gelu)
    )
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("center", [False, True])
def test_normalization_equals_autodiff(center):
    def plain(x):
        x = x - center * x.mean(-1, keepdims=True)
        return x / jnp.sqrt((x**2).mean(-1, keepdims=True) + 0.01)

    assert_same_with_gradients(lambda x: kernels.standardize(x, 0.01, center), plain, (2, 3, 7))


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
@pytest.mark.parametrize("packed", [False, True])
def test_attention_equals_autodiff(platform, packed):
    ids = np.array([[1, 1, 2, 2, 2], [1, 2, 2, 3, 0]]) if packed else np.ones((2, 5))
    visible = np.tri(5, dtype=bool) & (ids[:, :, None] == ids[:, None, :])

    def plain(query, key, value):
        key, value = key[:, :, [0, 0, 1, 1]], value[:, :, [0, 0, 1, 1]]
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / 3**0.5
        weights = jax.nn.softmax(jnp.where(visible[:, None], scores, -jnp.inf))
        return jnp.einsum("bhqk,bkhd->bqhd", weights, value)

    def fast(*arrays):
        with assuming(Platform(platform)):
            return kernels.attend(*arrays, visible if packed else None, fuse=True)

    assert_same_with_gradients(fast, plain, (2, 5, 4, 3), (2, 5, 2, 3), (2, 5, 2, 3))


@pytest.mark.parametrize(
    ("platform", "dtype", "time", "depth", "expected"),
    [
        (Platform("gpu", 9), "bfloat16", 64, 128, "cudnn"),
        (Platform("gpu", 8), "float16", 64, 32, "cudnn"),
        (Platform("gpu", 9), "float32", 64, 128, "xla"),
        (Platform("gpu", 9), "bfloat16", 64, 20, "xla"),
        (Platform("gpu", 9), "bfloat16", 64, 512, "xla"),
        (Platform("gpu", 9), "bfloat16", 1, 128, "xla"),
        (Platform("gpu", 7), "float16", 64, 128, "xla"),
        (Platform("gpu"), "bfloat16", 64, 128, "xla"),
        (Platform("tpu"), "bfloat16", 64, 128, "xla"),
    ],
)
def test_cudnn_is_chosen_only_where_it_runs(platform, dtype, time, depth, expected):
    query, key = (jax.ShapeDtypeStruct((2, n, 4, depth), dtype) for n in (time, 64))

    assert kernels.attention_kernel(platform, query, key) == expected


@pytest.mark.parametrize(("platform", "target"), [("gpu", "cuda"), ("tpu", "tpu")])
def test_the_step_lowers_for_accelerators_in_bfloat16_without_cpu_tricks(platform, target):
    params = trainer.load_config(
        *helpers.small_lm("precision=bfloat16", "mesh.mdl=2", "model.dim=64")
    )

    with assuming(Platform(platform)):
        program = Program(params)
        traced = Repeated(program, train=True).traced
    with program.in_mesh():
        text = traced.lower(lowering_platforms=(target,)).as_text()

    matmuls = [line for line in text.splitlines() if "dot_general" in line]
    assert matmuls
    assert all("xbf16>" in line for line in matmuls)
    assert "optimization_barrier" not in text


def test_a_large_vocabulary_never_has_all_its_logits_at_once():
    words = helpers.small_lm("model.vocab_size=128000", "data.seq_len=64", "model.dim=64")

    text = str(Repeated(Program(trainer.load_config(*words)), train=True).traced.jaxpr)

    assert "f32[8,1,128000]" in text
    assert not any(shape in text for shape in ("8,64,128000", "512,128000", "64,8,1,128000"))
