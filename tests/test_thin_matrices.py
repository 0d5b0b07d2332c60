"""Matrices with directions far thinner than their entries, in float32 as users run them.

Each answer here is well determined by its input, and is lost by a formula that squares a root.
"""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose
from oracles import dense_of

import gaussjax as gj
from gaussjax import LinearGaussian, MomentGaussian, NaturalGaussian

pytestmark = pytest.mark.usefixtures("as_users_run")
COUNT = 200


def normal(rng, *shape):
    return rng.normal(size=(COUNT, *shape)).astype(np.float32)


def assert_like_covariance(got, right, tolerance):
    """Each entry is within `tolerance` of the root of its two variances."""
    stddev = np.sqrt(np.einsum("...ii->...i", right))
    assert (abs(got - right) / (stddev[..., None] * stddev[..., None, :])).max() < tolerance


@pytest.mark.parametrize("kind", ["Cholesky", "LowRank"])
@pytest.mark.parametrize("given", [[0, 2], [3, 4]])
@pytest.mark.slow
def test_conditioning_after_a_sharp_sensor(rng, kind, given):
    diag, factor = np.ones(5, np.float32), 1e3 * normal(rng, 5, 1)
    precision = gj.LowRank(diag, factor)
    if kind == "Cholesky":
        precision = gj.Cholesky(np.linalg.cholesky(dense_of(precision)))
    x, mask = normal(rng, 5), np.isin(np.arange(5), given)
    right = oracles.condition(0 * x, np.linalg.inv(dense_of(precision)), given, x[:, given])[0]
    gaussian, scale = MomentGaussian(0, precision.inverse()), 1 + abs(right).max(-1, keepdims=True)
    for mean in (
        gaussian.condition(given, x[:, given]).mean,
        gaussian.impute(x, mask).mean[:, ~mask],
    ):
        assert (abs(mean - right) / scale).max() < 2e-4


def test_conditioning_on_more_sharp_rows_than_the_rank(rng):
    diag = np.float32(np.where(np.arange(12) < 6, 1e-7, 1))
    factor, x = normal(rng, 12, 4), normal(rng, 11)
    mean = MomentGaussian(0, gj.LowRank(diag, factor)).condition(slice(0, 11), x).mean
    weights = 1 / np.sqrt(np.float64(diag[:11]))
    design = np.concatenate(
        [weights[:, None] * factor[:, :11], np.tile(np.eye(4), (COUNT, 1, 1))], 1
    )
    latent = np.linalg.pinv(design)[..., :11] @ (weights * x)[..., None]
    assert_allclose(mean, (factor[:, 11:] @ latent)[..., 0], rtol=2e-5, atol=2e-5)


def test_a_noise_that_is_nearly_all_shared(rng):
    matrix, noise = normal(rng, 2, 3), gj.LowRank(1e-11, normal(rng, 2, 1))
    prior = MomentGaussian(0, gj.Cholesky(np.eye(3)).inverse())
    posterior = LinearGaussian(matrix, noise).update(prior, [0, 0]).posterior
    matrix = np.float64(matrix)
    right = np.eye(3) - matrix.mT @ np.linalg.solve(matrix @ matrix.mT + dense_of(noise), matrix)
    assert_allclose(dense_of(posterior.covariance), right, atol=2e-5)


@pytest.mark.parametrize("rows", [5, 12])
@pytest.mark.slow
def test_many_rows_after_a_few_sharp_ones(rng, rows):
    first, second = normal(rng, 4, 5), normal(rng, rows, 5)
    prior = LinearGaussian(first, 1e-6).update(MomentGaussian(np.zeros(5), 1e4), 0).posterior
    posterior = LinearGaussian(second, 0.01).update(prior, 0).posterior
    precision = dense_of(prior.precision) + np.float64(second).mT @ second / 0.01
    assert_like_covariance(dense_of(posterior.covariance), np.linalg.inv(precision), 2e-3)


@pytest.mark.parametrize("rows", [2, 6])
@pytest.mark.slow
def test_evidence_under_a_vague_dense_precision(rng, rows):
    matrix = normal(rng, 6, 4)[:, :rows] * np.float32(10.0 ** -np.arange(rows))[:, None]
    y, prior = normal(rng, rows), NaturalGaussian(0, 1e-8 * np.eye(4))
    evidence = LinearGaussian(matrix, 1).update(prior, y).log_evidence
    covariance = 1e8 * np.float64(matrix) @ matrix.mT + np.eye(rows)
    assert_allclose(evidence, oracles.log_prob(y, 0, covariance), rtol=1e-5)


def test_evidence_of_a_flat_prior_with_one_sharp_sensor(rng):
    matrix, y = normal(rng, 5, 2), normal(rng, 5)
    model = LinearGaussian(matrix, gj.Diagonal(variances := np.float32([1, 1e-8, 1, 1, 1])))
    posterior, evidence = model.update(NaturalGaussian.flat(2), y)
    design, targets = (np.float64(x) / np.sqrt(variances)[:, None] for x in (matrix, y[..., None]))
    pivots = np.einsum("...ii->...i", np.linalg.qr(np.concatenate([design, targets], -1)).R) ** 2
    terms = np.log(pivots[:, :2]).sum(-1) + pivots[:, 2] + np.log(1e-8) + 3 * np.log(2 * np.pi)
    assert_allclose(evidence, -terms / 2, rtol=2e-5)
    assert np.isfinite(posterior.log_scale).all()


@pytest.mark.slow
def test_a_sum_is_proper_only_beyond_the_rounding_of_its_dense_term(rng):
    @jax.jit
    def evidences(matrix):
        state, found = NaturalGaussian.flat(4), []
        for rows in jnp.split(matrix, [2, 3], -2):
            state, evidence = LinearGaussian(rows, 1.0).update(state, 0.0)
            found.append(evidence)
        return found

    matrix = np.float32(np.linalg.qr(normal(rng, 4, 4)).Q * rng.uniform(0.1, 10, (COUNT, 4, 1)))
    first, second, last = evidences(matrix)
    assert np.isnan(first).all() and np.isnan(second).all()
    assert_allclose(last, -oracles.logdet(np.float64(matrix)), atol=2e-3)


def test_a_posterior_keeps_no_rounding_of_a_prior_in_other_units(rng):
    lower = np.tril(normal(rng, 3, 3) / 4 + np.eye(3)) * np.float32([[4e-3], [1e3], [0.2]])
    lower, matrix = np.float32(lower), np.float32([[45, -135, -13]]) + normal(rng, 1, 3)
    prior = gj.MomentGaussian(0.0, gj.Cholesky(lower))
    posterior = gj.LinearGaussian(matrix, 0.07).update(prior, 0.0).posterior
    whitener, matrix = np.linalg.inv(np.float64(lower)), np.float64(matrix)
    right = np.linalg.inv(whitener.mT @ whitener + matrix.mT @ matrix / np.float32(0.07))
    assert_like_covariance(posterior.covariance_matrix, right, 1e-5)


@pytest.mark.parametrize("size", [1e2, 1e3, 1e5])
def test_conditioning_on_nearly_all_after_sharp_sensors(rng, size):
    factor, x = np.float32(size) * normal(rng, 12, 4), normal(rng, 6)
    gaussian = gj.MomentGaussian(0.0, gj.LowRank(1.0, factor).inverse())
    given, rest = np.split(np.float64(factor), 2, -2)
    right = -rest @ np.linalg.solve(np.eye(4) + rest.mT @ rest, given.mT @ x[..., None])
    errors = abs(gaussian.condition(slice(6), x).mean - right[..., 0])
    assert (errors.max(-1) < 1e-4 * abs(right).max((-2, -1))).all()
    # Points that share a matrix go another way through the solves.
    shared = gj.MomentGaussian(0.0, gj.LowRank(1.0, factor[:, None]).inverse())
    errors = abs(shared.condition(slice(6), np.stack([x] * 4, 1)).mean[:, 3] - right[..., 0])
    assert (errors.max(-1) < 1e-4 * abs(right).max((-2, -1))).all()


def test_a_vague_direction_times_a_dense_function(rng):
    lower = np.float32(np.tril(normal(rng, 3, 3), -1) / 2 + np.diag([1, 1e-3, 1]))
    precision = (root := normal(rng, 3, 6)) @ root.mT
    prior = MomentGaussian(0, gj.Cholesky(lower).inverse())
    posterior = prior.product(NaturalGaussian(0, precision)).posterior
    right = np.linalg.inv(dense_of(prior.precision) + precision)
    assert_like_covariance(dense_of(posterior.covariance), right, 1e-3)


def test_a_natural_mean_stays_in_its_thin_subspace_inside_one_program(rng):
    lower = np.float32(np.sign(normal(rng, 3, 3)) * rng.uniform(1, 2, (COUNT, 3, 1)) * [1e3, 0, 0])
    lower, mean = lower + np.float32(np.diag([0, 1e-2, 1e-2])), 1e3 * normal(rng, 3)

    @jax.jit
    def density(mean, lower):
        return MomentGaussian(mean, gj.Cholesky(lower)).to_natural().log_prob(jnp.zeros(3))

    whitened = np.linalg.solve(np.float64(lower), mean[..., None])[..., 0]
    got = [density(*case) for case in zip(mean, lower, strict=True)]
    assert_allclose(got, -(whitened**2).sum(-1) / 2, rtol=1e-2)
