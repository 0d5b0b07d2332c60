"""Bayes' rule at the edges of float32, as users run it."""

import jax
import jax.numpy as jnp
import linear_oracles as textbook
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gaussjax as gj
from gaussjax import LinearGaussian, MomentGaussian, NaturalGaussian

pytestmark = pytest.mark.usefixtures("as_users_run")


def line(x):
    return np.column_stack([np.ones(len(x)), x]).astype(np.float32)


def test_a_million_rows_far_from_the_origin(rng):
    design = line(rng.uniform(2020, 2022, 10**6))
    y = np.float32(2 * design[:, 1] + rng.normal(size=10**6))
    posterior, evidence = LinearGaussian(design, 1.0).update(None, y)
    x = design[:, 1] - design[:, 1].mean(dtype=float)
    slope = x @ y / (x @ x)
    misfit = ((y - y.mean(dtype=float) - slope * x) ** 2).sum()
    assert_allclose(slope, 2, rtol=2e-3)
    assert_allclose(posterior.mean[1], slope, rtol=1e-4)
    assert_allclose(posterior.stddev[1], (x @ x) ** -0.5, rtol=1e-4)
    terms = misfit + np.log(len(x) * (x @ x)) + (len(x) - 2) * np.log(2 * np.pi)
    assert_allclose(evidence, -terms / 2, rtol=1e-4)


@pytest.mark.parametrize("rows", [30, 20_001])
def test_coefficients_are_right_or_refused_as_columns_close_in(rng, rows):
    x, z = rng.normal(size=(2, rows))
    model = jax.jit(lambda a: LinearGaussian(a, 1.0).update(None, a[:, 0]).posterior.stddev[1])
    for gap in [*10.0 ** np.arange(-1, -6, -1), 1e-7, 0]:
        design = np.float32(np.column_stack([x, 0.3 * x + 0.3 * gap * z]))
        right = 1 / np.abs(np.linalg.qr(design.astype(float)).R[1, 1]) if gap > 1e-6 else np.nan
        assert_allclose(model(design), right, rtol=1e-5 + 2e-7 / max(gap, 1e-6))


def test_the_normal_equations_of_a_flat_prior_are_right_or_refused():
    update = jax.jit(lambda a, y: LinearGaussian(a, 1.0).update(NaturalGaussian.flat(2), y))
    for start, tolerance in [(0, 1e-5), (20, 1e-4), (200, 1e-2), (2000, None), (20_000, None)]:
        x = np.linspace(start, start + 10, 1000)
        posterior, evidence = update(line(x), np.float32(2 * (x - start)))
        assert_allclose(posterior.mean[1], 2 if tolerance else np.nan, rtol=tolerance or 0)
        # The evidence comes from the rows, so it outlasts the stored precision.
        right = np.log(len(x) ** 2 * x.var()) + (len(x) - 2) * np.log(2 * np.pi)
        assert_allclose(evidence, -right / 2, rtol=1e-5)


def test_a_log_scale_is_right_or_refused_as_the_mean_moves_away():
    @jax.jit
    def evidences(mean):
        prior, likelihood = MomentGaussian(mean, 1.0), LinearGaussian(1.0, 1.0).likelihood(mean + 1)
        product = prior.to_natural() * likelihood
        return prior.product(likelihood).log_evidence, product.log_integral()

    for mean in (0.0, 10.0, 100.0, 700.0):
        assert_allclose(evidences(mean), -1.515512, atol=1e-6 + 4e-7 * mean**2)
    for mean in (3e3, 1e4):
        assert np.isnan(evidences(mean)).all()


PRIORS = {
    "Diagonal": lambda variance, d: gj.Diagonal(variance * jnp.ones(d)),
    "Cholesky": lambda variance, d: gj.Cholesky(variance**0.5 * jnp.eye(d)),
    "Cholesky.inverse": lambda variance, d: gj.Cholesky(variance**-0.5 * jnp.eye(d)).inverse(),
}


# A route through each of: one QR, strips of rotations, panels, the precision, and least squares.
@pytest.mark.parametrize(
    ("kind", "d", "k"),
    [
        ("Cholesky", 3, 2),
        ("Cholesky", 20, 2),
        ("Cholesky", 70, 9),
        ("Diagonal", 3, 2),
        ("Cholesky", 2, 6),
        ("Cholesky.inverse", 3, 2),
    ],
)
def test_a_vague_prior_leaves_no_rounding_in_what_sensors_pin_down(rng, kind, d, k):
    """The sensors see the first coordinates, and the prior's mean is far from what they read."""
    seen = min(k, d - 1) if k < d else d

    @jax.jit
    def posterior(matrix, variance, y):
        prior = MomentGaussian(variance**0.5 / 1e3, PRIORS[kind](variance, d))
        posterior, _ = LinearGaussian(matrix, 1e-6).update(prior, y)
        return posterior.mean[:seen], posterior.variance[:seen]

    for variance in np.float32(10.0 ** np.arange(-6, 13)):
        block = np.float32(np.linalg.qr(rng.normal(size=(k, seen))).Q * rng.uniform(1, 2, seen))
        y, h = block @ np.ones(seen, np.float32), block.astype(float)
        covariance = np.linalg.inv(h.T @ h / 1e-6 + np.eye(seen) / variance)
        mean = covariance @ (h.T @ y / 1e-6 + variance**-0.5 / 1e3)
        actual = posterior(np.pad(block, [(0, 0), (0, d - seen)]), variance, y)
        assert_allclose(actual, [mean, np.diag(covariance)], rtol=1e-4)


@pytest.mark.parametrize("kind", ["Diagonal", "Cholesky.inverse"])
def test_an_exact_row_on_a_precision_leaves_less_than_rounding(kind):
    @jax.jit
    def variance(matrix):
        prior = MomentGaussian(0.0, PRIORS[kind](1e8, 2))
        return LinearGaussian(matrix, 0.0).update(prior, 1.0).posterior.variance

    assert_allclose(variance(np.float32([[1, 0]])), [0, 1e8], rtol=1e-5, atol=1e-12)
    assert_allclose(variance(np.float32([[3, 4]])), [0.64e8, 0.36e8], rtol=1e-5)


def test_a_large_design_under_a_prior_whose_mean_is_far(rng):
    matrix = np.float32(rng.normal(size=(2**14, 2)))
    y = matrix @ np.float32([1, -1])
    update = jax.jit(
        lambda m: LinearGaussian(matrix, 1.0).update(MomentGaussian(m * jnp.ones(2), 1e16), y)
    )
    for mean in (0.0, 100.0, 2e3, 1e5):
        assert_allclose(update(mean).posterior.mean, [1, -1], rtol=1e-4)


def test_diagonal_product_takes_its_mean_from_the_sharper_side():
    vague, sharp = MomentGaussian(1e4, 1e12), MomentGaussian(0.1, 1e-6)
    for p, q in ((vague, sharp), (sharp, vague)):
        assert_allclose(p.product(q).posterior.mean, 0.1, rtol=1e-6)


@pytest.mark.parametrize(
    "build", [gj.Diagonal, lambda v: gj.LowRank(v, jnp.ones((1, 1))), lambda v: v[:, None]]
)
def test_a_traced_negative_variance_is_not_hidden_by_a_sum(build):
    @jax.jit
    def results(variance):
        p, q = MomentGaussian(0.0, build(variance)), MomentGaussian(0.0, 1.0)
        return (
            p.product(q).log_evidence,
            q.product(p).log_evidence,
            p.product(q.to_natural()).log_evidence,
            p.add_independent(q).entropy(),
        )

    assert np.isnan(results(np.float32([-0.5]))).all()


def test_variances_near_the_largest_float():
    assert_allclose(MomentGaussian(0.0, 2e38 * np.eye(2)).entropy(), 91.029, rtol=1e-5)


def test_an_update_of_an_update_with_a_sharp_first_sensor():
    first, second = np.array([[1.0, 1, 0]]), np.array([[0.0, 1, 1], [1, 0, 2], [1, 2, 3]])
    y = np.array([2, -1, 0.5])

    def evidence(h, variance):
        prior = MomentGaussian(0.0, variance * jnp.eye(3))
        posterior, _ = LinearGaussian(jnp.array([[1, 1, h]]), 0.01).update(prior, 1.0)
        return LinearGaussian(second, 0.01).update(posterior, y).log_evidence

    def right(h, variance):
        """All rows at once, in information form, less the first alone."""
        rows, data = np.vstack([first + np.array([0, 0, h]), second]), np.append(1, y)
        precision = rows.T @ rows / 0.01 + np.eye(3) / variance
        mean = np.linalg.solve(precision, rows.T @ data / 0.01)
        misfit = ((data - rows @ mean) ** 2).sum() / 0.01 + mean @ mean / variance
        alone = textbook.update(np.zeros(3), variance * np.eye(3), rows[:1], [[0.01]], data[:1])
        return -(misfit + np.linalg.slogdet(precision)[1]) / 2 - alone[2]

    slope = jax.jit(jax.grad(evidence))
    assert_allclose(slope(0.0, 1e4), -7.0118, rtol=1e-4)
    for variance in 10.0 ** np.arange(-1, 9):
        difference = (right(1e-6, variance) - right(-1e-6, variance)) / 2e-6
        assert_allclose(slope(0.0, variance), difference, rtol=2e-4)
