"""Derivatives that pass through a square root near or at its edge."""

import jax
import jax.numpy as jnp
import linear_oracles as textbook
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose

import gaussjax as gj
from gaussjax import LinearGaussian, MomentGaussian


@pytest.mark.usefixtures("as_users_run")
def test_a_density_and_a_variance_on_either_side_of_a_tiny_pivot():
    @jax.jit
    @jax.jacrev
    def slopes(h, variance):
        prior = MomentGaussian(0.0, variance * jnp.eye(3))
        posterior, _ = LinearGaussian(jnp.array([[1, 1, h]]), 0.01).update(prior, 0.0)
        return posterior.log_prob([0.1, 0, 1e4]), posterior.covariance_matrix[1, 2]

    for variance in 10.0 ** np.arange(0, 13):
        # The precision is I / variance + h h^T / 0.01.
        assert_allclose(slopes(0.0, variance), [-1e5, -(variance**2) / (2 * variance + 0.01)], 1e-4)


@pytest.mark.usefixtures("as_users_run")
def test_curvature_of_a_likelihood_of_deficient_rank():
    def evidence(h, rows):
        likelihood = LinearGaussian(h * jnp.ones((rows, 1)), 1.0).likelihood(jnp.arange(rows) + 1)
        return MomentGaussian(0.0, 1.0).product(likelihood).log_evidence

    curvature = jax.jit(jax.hessian(evidence), static_argnums=1)
    assert_allclose(curvature(0.0, 4), 96, rtol=1e-5)
    assert np.isnan(curvature(0.0, 5)) and np.isfinite(curvature(0.1, 5))


@pytest.mark.usefixtures("as_users_run")
def test_curvature_through_a_root_that_would_gain_rank_is_refused():
    def variance(h):
        return MomentGaussian(0.0, jnp.eye(2)).affine(h * jnp.ones((1, 2))).variance[0]

    both = jax.jit(lambda h: jax.jvp(jax.grad(variance), (h,), (1.0,)))
    assert_allclose(both(0.5), [2, 4], rtol=1e-5)
    assert_allclose(both(0.0), [0, np.nan])


@pytest.mark.usefixtures("as_users_run")
def test_evidence_at_a_noise_of_zero():
    def evidence(variance):
        return LinearGaussian(1.0, variance).update(MomentGaussian(0.0, 1.0), 2.0).log_evidence

    assert_allclose(jax.jit(jax.grad(evidence))(0.0), 1.5, rtol=1e-5)


@pytest.mark.usefixtures("as_users_run")
def test_a_draw_has_no_derivative_in_a_variance_of_zero():
    def draw(mean, variances):
        return MomentGaussian(mean, gj.Diagonal(variances)).sample(jax.random.key(0)).sum()

    in_mean, in_variances = jax.jit(jax.grad(draw, (0, 1)))(jnp.zeros(2), jnp.array([0.0, 1.0]))
    assert (in_mean == 1).all() and np.isnan(in_variances[0]) and np.isfinite(in_variances[1])


D = 3
FACTOR = np.array([[1.0], [0.5], [-2.0]])
# Each makes a covariance from variances, and its matrix.
COVARIANCES = {
    "Diagonal": (gj.Diagonal, np.diag),
    "Dense": (jnp.diag, np.diag),
    "LowRank": (lambda v: gj.LowRank(v, FACTOR), lambda v: np.diag(v) + FACTOR @ FACTOR.T),
    "Cholesky.inverse": (lambda v: gj.Cholesky(jnp.eye(D)).inverse(), lambda v: np.eye(D)),
}


def assert_two_derivatives(function, oracle):
    """In a number at zero. The oracles are smooth across it."""

    def along(f):
        return lambda v: jax.jvp(f, (v,), (1.0,))[1]

    first, second = jax.jit(lambda v: jax.jvp(along(function), (v,), (1.0,)))(0.0)
    below, here, above = (np.hstack([np.ravel(x) for x in oracle(v)]) for v in (-1e-4, 0, 1e-4))
    for actual, right in (
        (first, (above - below) / 2e-4),
        (second, (above + below - 2 * here) / 1e-8),
    ):
        oracles.assert_close(np.hstack([np.ravel(x) for x in actual]), right, 1e-4)


@pytest.mark.parametrize(
    ("kind", "k", "in_prior"),
    [
        ("Diagonal", 2, True),
        ("Dense", 3, True),
        ("Diagonal", 8, True),
        ("Cholesky.inverse", 4, False),
    ],
)
@pytest.mark.slow
def test_update_at_variances_of_zero(rng, kind, k, in_prior):
    """The first row's noise is zero, and the prior's second variance."""
    (build, dense), matrix, y = COVARIANCES[kind], rng.normal(size=(k, D)), rng.normal(size=k)

    def variances(v):
        return (v * in_prior - 1) * np.eye(D)[1] + 1, (v - 1) * np.eye(k)[0] + 1

    def function(v):
        prior, noise = variances(v)
        model = LinearGaussian(matrix, gj.Diagonal(noise))
        posterior, evidence = model.update(MomentGaussian(1.0, build(prior)), y)
        return posterior.mean, evidence

    def oracle(v):
        prior, noise = variances(v)
        return textbook.update(np.ones(D), dense(prior), matrix, np.diag(noise), y)[::2]

    assert_two_derivatives(function, oracle)


def test_other_calls_at_a_variance_of_zero(rng):
    matrix, zero = rng.normal(size=(2, D)), np.zeros(D)
    (low_rank, dense), other = COVARIANCES["LowRank"], oracles.random_lower(rng, D)

    def function(v):
        variances = jnp.array([1, v, 2])
        p, q = MomentGaussian(0.0, gj.Diagonal(variances)), MomentGaussian(0.0, low_rank(variances))
        natural = gj.NaturalGaussian(1.0, other @ other.T)
        return (
            p.affine(matrix).covariance_matrix,
            p.add_independent(MomentGaussian(0.0, gj.Cholesky(other))).entropy(),
            p.product(natural).log_evidence,
            q.factorize().covariance_matrix,
        )

    def oracle(v):
        p, precision = np.diag([1, v, 2]), other @ other.T
        growth = np.eye(D) + p @ precision
        return (
            matrix @ p @ matrix.T,
            -oracles.log_prob(zero, zero, p + precision),
            (np.linalg.solve(growth, p).sum() - oracles.logdet(growth)) / 2,
            dense([1, v, 2]),
        )

    assert_two_derivatives(function, oracle)


@pytest.mark.usefixtures("as_users_run")
def test_every_call_ignores_what_an_optimiser_leaves_above_the_diagonal():
    clean = MomentGaussian(jnp.zeros(2), gj.Cholesky([[1, 0], [0.5, 1]]))
    dirty = jax.tree.structure(clean).unflatten([clean.mean, jnp.array([[1, 7], [0.5, 1]])])
    sensor = LinearGaussian([[1, 2]], 1.0)

    @jax.jit
    def results(g):
        inverse = MomentGaussian(0.0, g.covariance.inverse())
        return [
            (
                (p.sample(jax.random.key(0)), p.log_prob(1.0), p.covariance_matrix, p.variance),
                (p.unwhiten(1.0), p.log_mgf(1.0), p.kl_divergence(clean), p.marginal([1, 0])),
                (p.condition(0, 1.0), sensor.update(p, 1.0), sensor.joint(p), p.factorize()),
                gj.natural_gradient_step(clean.kl_divergence, p, 0.5),
            )
            for p in (g, inverse)
        ]

    jax.tree.map(np.testing.assert_array_equal, results(dirty), results(clean))
    fitted = (gj.fit(lambda g: g.entropy() ** 2, g, steps=3).losses for g in (dirty, clean))
    np.testing.assert_array_equal(*fitted)


def test_an_upper_factor_is_refused():
    upper = pytest.importorskip("scipy.linalg").cholesky(np.eye(2) + 1)
    with pytest.raises(ValueError, match=r"Cholesky\(U.mT\)"):
        gj.Cholesky(upper)
    assert_allclose(gj.Cholesky(upper.mT).to_dense(), np.eye(2) + 1)
