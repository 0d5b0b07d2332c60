"""Derivatives of distances and standard deviations where those are zero."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gaussjax as gj

pytestmark = pytest.mark.usefixtures("as_users_run")
FACTOR = np.float32([[1], [2], [-1]])
MATRIX = np.eye(3, dtype=np.float32) + FACTOR @ FACTOR.T
STRUCTURES = {
    "Dense": lambda: gj.Dense(MATRIX),
    "Cholesky": lambda: gj.Cholesky(np.linalg.cholesky(MATRIX)),
    "LowRank": lambda: gj.LowRank(1.0, FACTOR),
}


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
def test_a_distance_has_no_curvature_at_the_mean(outer, inner):
    gaussian = gj.MomentGaussian(1.0, MATRIX, validate=False)

    def derivatives(x):
        return inner(gaussian.mahalanobis)(x), outer(inner(lambda x: gaussian.mahalanobis(x) ** 2))(
            x
        )

    slopes, curvatures = jax.jit(jax.vmap(derivatives))(np.float32([[1, 1, 1], [1, 2, 4]]))
    np.testing.assert_array_equal(slopes[0], 0)
    assert np.isnan(np.diag(curvatures[0])).all()
    np.testing.assert_allclose(curvatures[1], 2 * np.linalg.inv(MATRIX), atol=1e-5)


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_a_standard_deviation_has_no_slope_in_a_zero_variance(mode):
    def deviations(v):
        factor = np.float32([[0], [0]])
        matrices = gj.Diagonal(v), gj.Dense(jnp.diag(v)), gj.LowRank(v, factor)
        stddevs = jnp.stack([gj.MomentGaussian(0.0, matrix).stddev for matrix in matrices])
        return jnp.stack([stddevs.sum(1), (stddevs**2).sum(1)])

    slopes = jax.jit(mode(deviations))(np.float32([0, 4]))
    assert np.isnan(slopes[..., 0]).all()
    np.testing.assert_allclose(slopes[..., 1], [[0.25] * 3, [1] * 3], rtol=1e-6)


@pytest.mark.parametrize("kind", STRUCTURES)
def test_a_variance_that_stays_zero_does_not_spoil_derivatives(kind):
    def loss(scale):
        gaussian = gj.MomentGaussian(0.0, STRUCTURES[kind](), validate=False).affine(scale)
        return gaussian.impute(1.0, [False, True, False]).stddev.sum()

    # Each standard deviation is proportional to the scale.
    expected = np.sqrt(np.diag(MATRIX - np.outer(MATRIX[1], MATRIX[1]) / MATRIX[1, 1])).sum()
    found = jax.jit(lambda scale: jax.jvp(jax.grad(loss), (scale,), (1.0,)))(2.0)
    np.testing.assert_allclose(found, [expected, 0], atol=1e-5)


def test_a_row_of_padding_does_not_spoil_derivatives():
    def loss(scale):
        rows = np.float32([[[3, 4]], [[0, 0]]])
        return gj.MomentGaussian(0.0, gj.Cholesky(scale * jnp.eye(2))).affine(rows).stddev.sum()

    np.testing.assert_allclose(jax.jit(jax.grad(loss))(2.0), 5, rtol=1e-6)
