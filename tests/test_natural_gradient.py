"""`natural_gradient_step` against its formula in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import assert_close, random_gaussian

import gaussjax as gj

CASES = [
    ("Dense", "moment"),
    ("Cholesky", "moment"),
    ("Diagonal", "natural"),
    ("Dense.inverse", "natural"),
    ("Cholesky.inverse", "moment"),
    ("Diagonal.inverse", "natural"),
]


@pytest.mark.parametrize(("kind", "form"), CASES)
def test_conjugate_steps_blend_natural_parameters_and_any_size_is_valid(rng, kind, form):
    start, mean, covariance = random_gaussian(rng, kind, 3, form=form)
    name = "Diagonal" if "Diagonal" in kind else "Cholesky"
    _, target_mean, target = random_gaussian(rng, name, 3)
    target = 3 * target
    first, second = np.linalg.inv(covariance), np.linalg.inv(target)

    def loss(q):
        offset = q.mean - target_mean
        return (offset @ second @ offset + jnp.sum(second * q.covariance_matrix)) / 2 - q.entropy()

    @jax.jit
    def step(size):
        q, value = gj.natural_gradient_step(loss, start, size)
        assert jax.tree.structure(q) == jax.tree.structure(start)
        return q.mean, q.precision_matrix, value

    for size in (0.0, 0.3, 1.0):
        new_mean, precision, value = step(size)
        assert_close(precision, (1 - size) * first + size * second)
        assert_close(precision @ new_mean, (1 - size) * first @ mean + size * second @ target_mean)
    offset = mean - target_mean
    energy = offset @ second @ offset + np.sum(second * covariance)
    assert_close(value, (energy - np.linalg.slogdet(2 * np.pi * np.e * covariance)[1]) / 2)
    for size in (10.0, 1e6, 1e30):
        new_mean, precision, _ = step(size)
        assert np.isfinite(new_mean).all()
        assert np.linalg.eigvals(covariance @ precision).real.min() > 0.5 - 1e-9


def test_one_step_solves_a_badly_scaled_batch_in_float32(rng):
    scales = np.array([1e-3, 1.0, 30.0])
    _, mean, covariance = random_gaussian(rng, "Cholesky", 3, (2,))
    lower = np.float32(scales[:, None] * np.linalg.cholesky(covariance))
    target = gj.MomentGaussian(np.float32(scales * mean), gj.Cholesky(lower), validate=False)
    shared = gj.Cholesky(np.eye(3, dtype=np.float32))
    start = gj.MomentGaussian(np.zeros((2, 3), np.float32), shared, validate=False)
    q, _ = gj.natural_gradient_step(lambda q: q.kl_divergence(target).sum(), start, 1)
    assert q.dtype == np.float32
    assert_close(q.mean / scales, mean, 1e-3)
    assert_close(q.covariance_matrix / np.outer(scales, scales), covariance, 1e-3)


@pytest.mark.parametrize(
    ("covariance", "size", "message"),
    [
        (lambda: gj.LowRank(1.0, np.ones((2, 1))), 1, r"factorize\(\)"),
        (lambda: gj.Diagonal([1, 0]), 1, "positive definite"),
        (lambda: gj.Diagonal([1, 1]), -1, "non-negative"),
        (lambda: gj.Diagonal([1, 1]), np.nan, "finite"),
        (lambda: gj.Diagonal([1, 1]), [1, 1], "must be a scalar"),
        (lambda: gj.Diagonal([1, 1]), 1, "one real number"),
    ],
)
def test_bad_arguments_are_refused(covariance, size, message):
    with pytest.raises(ValueError, match=message):
        gj.natural_gradient_step(
            lambda q: q.mean, gj.MomentGaussian(0.0, covariance(), validate=False), size
        )


@pytest.mark.usefixtures("as_users_run")
@pytest.mark.parametrize("structure", [gj.Cholesky, lambda eye: gj.Diagonal(np.diag(eye))])
def test_a_step_is_shortened_on_one_side_of_its_floor(structure):
    start = gj.MomentGaussian(0.0, structure(np.eye(2)), validate=False)

    @jax.jit
    def new_precision(size, unguarded):
        def loss(q):
            return (unguarded - 1) / (2 * size) * q.variance[0]

        return gj.natural_gradient_step(loss, start, size)[0].precision_matrix[0, 0]

    for size, unguarded in [(0.1, 0.51), (0.5, 0.5), (0.9, 0.1), (1, 1e-3), (2, 0.51)]:
        np.testing.assert_allclose(new_precision(float(size), unguarded), unguarded, rtol=1e-3)
    for size, unguarded in [(0.1, 0.49), (0.1, 1e-4), (0.9, 0.08), (1, 0.0), (1, -1.0), (2, 0.4)]:
        assert 0.4999 < new_precision(float(size), unguarded) < 0.76


@pytest.mark.usefixtures("as_users_run")
def test_noisy_steps_reach_the_posterior_from_every_seed(rng):
    x = rng.normal(size=(2000, 5))
    chance = 1 / (1 + np.exp(-x @ rng.normal(size=5)))
    signed = x * np.where(rng.uniform(size=2000) < chance, 1, -1)[:, None]
    prior = gj.MomentGaussian(0.0, gj.Cholesky(np.eye(5)), validate=False)

    def step(q, key):
        rows, draws = jax.random.split(key)

        def loss(q):
            margins = jax.random.choice(rows, signed, (64,)) @ q.sample(draws, 4).T
            return 2000 * jax.nn.softplus(-margins).mean() + q.kl_divergence(prior)

        return gj.natural_gradient_step(loss, q, 0.1)

    keys = jax.random.split(jax.random.key(0), (20, 300))
    means = jax.jit(jax.vmap(lambda keys: jax.lax.scan(step, prior, keys)[0].mean))(keys)
    mode = np.zeros(5)
    for _ in range(20):
        miss = 1 / (1 + np.exp(signed @ mode))
        curvature = np.eye(5) + signed.T * miss * (1 - miss) @ signed
        mode += np.linalg.solve(curvature, miss @ signed - mode)
    assert np.abs(means - mode).max() < 0.6


@pytest.mark.usefixtures("as_users_run")
def test_a_dense_result_is_raised_only_by_rounding():
    lower = np.float32([[[1, 0], [1, pivot]] for pivot in (1, 1e-2, 1e-3, 1e-5)])
    dense = gj.Dense(1.0).with_cholesky(lower, definite=True)
    found, exact = np.float64(dense.matrix), np.float64(lower) @ lower.mT
    np.testing.assert_allclose(found[:2], exact[:2], rtol=1e-7)
    np.testing.assert_allclose(found, exact, rtol=4e-6)
    assert (np.linalg.eigvalsh(found) > 0).all()
