"""Low-rank matrices whose factor dwarfs their diagonal, in float32 as users run them."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose
from oracles import dense_of

import gaussjax as gj
from gaussjax.linalg.sums import root_of_sum

pytestmark = pytest.mark.usefixtures("as_users_run")
EPS = np.finfo(np.float32).eps


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def centred(covariance):
    return gj.MomentGaussian(0.0, covariance, validate=False)


def test_density_is_right_however_the_compiler_rounds_the_row_scores():
    factors, x = normal(2000, 3, 2), np.ones(3)
    density = jax.jit(lambda factor: centred(gj.LowRank(0.1, factor)).log_prob(jnp.ones(3)))
    right = oracles.log_prob(x, 0, dense_of(gj.LowRank(0.1, factors)))
    assert_allclose(right[75], -10.127, rtol=1e-4)
    assert_allclose([density(factor) for factor in factors], right, rtol=1e-5)


@jax.jit
def divergence(diag, factor, other_diag, other_factor):
    return centred(gj.LowRank(diag, factor)).kl_divergence(
        centred(gj.LowRank(other_diag, other_factor))
    )


def divergence_of_multiples(variance, factor, ratio):
    """KL of s I + U U^T to s I + c^2 U U^T, and its derivative in c, from U's singular values."""
    squares = np.linalg.svd(factor.astype(float), compute_uv=False) ** 2
    other = variance + ratio**2 * squares
    shares = (variance + squares) / other
    return (shares - 1 - np.log(shares)).sum() / 2, ((1 - shares) * ratio * squares / other).sum()


def test_divergence_and_its_derivative_from_a_blunt_diagonal_to_a_sharp_one():
    factor = normal(50, 3)
    function = jax.jit(jax.value_and_grad(lambda c, s: divergence(s, factor, s, c * factor)))
    for variance in 10.0 ** np.arange(2, -7, -1):
        right = divergence_of_multiples(variance, factor, 1.5)
        assert_allclose(function(1.5, variance), right, rtol=1e-3 if variance < 1e-3 else 1e-4)
    assert_allclose(right[0], 0.3831, rtol=1e-3)


def test_divergence_in_a_hundred_thousand_dimensions():
    factor = normal(100_000, 16)
    for variance in (1.0, 0.01):
        assert_allclose(divergence(variance, factor, variance, 1.5 * factor), 2.043, rtol=1e-3)


@pytest.mark.parametrize("rotated", [False, True])
def test_divergence_of_neighbours_keeps_its_relative_accuracy(rng, rotated):
    diag, factor = rng.uniform(0.5, 2, (200, 7)), rng.normal(size=(200, 7, 3))
    turn = np.linalg.qr(rng.normal(size=(200, 3, 3))).Q if rotated else np.eye(3)
    for gap in (1e-4, 1e-3, 1e-2, 0.05, 0.1, 0.2):
        moved = (x * (1 + gap * rng.uniform(-1, 1, x.shape)) for x in (diag, factor @ turn))
        p, q = gj.LowRank(diag, factor), gj.LowRank(*moved)
        right = oracles.kl_divergence(np.zeros(7), dense_of(p), 0, dense_of(q))
        # Rounding the inputs changes the divergence by about eps / gap of itself.
        assert_allclose(divergence(*jax.tree.leaves((p, q))), right, rtol=1e-4 + 10 * EPS / gap)


def test_posteriors_of_a_vague_prior_and_sharp_sensors():
    @jax.jit
    def results(matrix):
        prior = gj.MomentGaussian(jnp.zeros(10), 1e6)
        p, q = (gj.LinearGaussian(matrix, r).update(prior, 0.0).posterior for r in (0.01, 0.02))
        return p.kl_divergence(q), p.cross_entropy(p)

    assert_allclose(results(normal(3, 10)), [0.28972, 53.194], rtol=1e-4)


def test_a_posterior_along_the_rows_that_it_observed():
    @jax.jit
    def results(x):
        p, _ = gj.LinearGaussian(x, 1e-4).update(gj.MomentGaussian(jnp.zeros(20), 1e6), 0.0)
        return p.affine(x).variance, p.log_mgf(x)

    variance, log_mgf = results(normal(8, 20))
    assert_allclose(variance, 1e-4, rtol=5e-3)
    assert_allclose(log_mgf, 5e-5, rtol=5e-3)


def test_a_variance_that_one_short_column_explains():
    """The last row is not among the two longest, and its leverage runs from 0 to 1."""
    function = jax.jit(lambda factor: gj.LowRank(1.0, factor).inverse().diagonal()[-1])
    for length in 2.0 ** np.arange(-2, 14):
        factor = np.float32([[1e5, 0]] * 3 + [[0, length]])
        assert_allclose(function(factor), 1 / (1 + length**2), rtol=1e-5)


def test_root_of_a_sum_from_orthogonal_rows_to_parallel_ones():
    """The determinant of I + R R^T, and its derivative, for R = [[c, 0], [c, h]]."""

    @jax.jit
    @jax.value_and_grad
    def logdet(h, c):
        lower = root_of_sum(jnp.ones(2), jnp.array([[c, c * h], [c, 1.0]]))
        return 2 * jnp.log(jnp.diagonal(lower)).sum()

    for c in 2.0 ** np.arange(-2, 14):
        determinant = 2 + 3 * c**2
        assert_allclose(logdet(0.0, c), [np.log(determinant), -2 * c**3 / determinant], rtol=1e-5)


def test_whiten_and_unwhiten_pick_the_same_rows_among_near_ties(rng):
    factor = rng.normal(size=(300, 6, 2))
    factor /= np.linalg.norm(factor, axis=-1, keepdims=True)
    gaussian, x = centred(gj.LowRank(0.3, factor)), rng.normal(size=(300, 6))
    assert_allclose(gaussian.unwhiten(gaussian.whiten(x)), x, atol=1e-5)


def test_a_solve_is_differentiable_in_its_vector_alone():
    matrix = gj.LowRank(0.5, normal(4, 2))
    for jacobian in (jax.jacfwd, jax.jacrev):
        right = np.linalg.inv(dense_of(matrix))
        assert_allclose(jax.jit(jacobian(matrix.solve))(jnp.ones(4)), right, atol=1e-5)
