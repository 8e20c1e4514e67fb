import jax
import numpy as np
import pytest

from trainer import ConfigError
from trainer.losses import robust_loss

loss_and_slopes = jax.jit(jax.vmap(jax.value_and_grad(robust_loss, argnums=(0, 1, 2))))


def assert_finite(x, alpha, scale):
    loss, slopes = loss_and_slopes(*(np.ravel(a).astype(np.float32) for a in (x, alpha, scale)))
    assert np.isfinite([loss, *slopes]).all()
    assert (loss >= 0).all()
    assert (np.sign(np.ravel(x)) * slopes[0] >= 0).all()
    assert (slopes[2] <= 0).all()


def test_random_draws_are_finite():
    rng, n = np.random.default_rng(0), 100_000
    x = rng.normal(size=n) * 10 ** rng.uniform(-8, 8, n)
    assert_finite(x, rng.integers(-160, 31, n) / 10, 10 ** rng.uniform(-5, 5, n))


def test_extremes_are_finite():
    sizes = np.array([0, np.exp(-80), 1, np.exp(80), np.inf])
    alphas = np.array([0, 1e-30, 1e-3, 1, 2 - 2e-7, 2, 2 + 3e-7, 3, 100, 1e10, np.exp(80), np.inf])
    scales = [np.exp(-80), 1e-5, 1, 1e5, np.exp(80)]
    assert_finite(*np.meshgrid([*sizes, *-sizes], [*alphas, *-alphas], scales))


@pytest.mark.quick
def test_special_shapes_have_their_closed_forms_far_out_too():
    x = np.array([1e-6, 0.5, 3.0, 1e17, 1e30])
    forms = {
        2: np.minimum(x**2 / 2, 1e35),
        1: np.expm1(np.log1p(x**2) / 2),
        0: np.log1p(x**2 / 2),
        -2: 2 * x**2 / (x**2 + 4),
        -np.inf: -np.expm1(-(x**2) / 2),
    }
    losses = jax.jit(robust_loss)(x, np.array(list(forms))[:, None], 1)
    np.testing.assert_allclose(losses, list(forms.values()), rtol=2e-5)


def test_the_curvature_at_zero_is_that_of_the_bowl():
    assert jax.jit(jax.grad(jax.grad(robust_loss)))(0.0, 0.5, 2.0) == pytest.approx(1 / 4)


def test_a_scale_of_zero_is_refused():
    with pytest.raises(ConfigError, match="scale of robust_loss must be above 0"):
        robust_loss(1.0, 1.0, 0)
