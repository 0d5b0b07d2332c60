"""Kernels that only large inputs reach: strips and panels of a factor, and chunks of tall data."""

import jax
import numpy as np
import oracles
import pytest
from derivatives import assert_derivatives
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracles import assert_close

import gaussjax as gj
from gaussjax.linalg.product import matmul
from gaussjax.linalg.scatter_matrix import scatter_matrix


def problem(rng, d, k, batch=()):
    """A factor with columns of either sign, a matrix and observations."""
    lower = oracles.random_lower(rng, d, batch)
    return lower * rng.choice([-1, 1], d), rng.normal(size=(*batch, k, d)), rng.normal(size=k)


def updated(lower, matrix, y):
    posterior, _ = gj.LinearGaussian(matrix, 1).update(gj.MomentGaussian(0, gj.Cholesky(lower)), y)
    raised = gj.linalg.cholesky_update(lower, matrix.mT)
    return posterior.mean, posterior.covariance.lower, raised


# Whole panels, a last panel of one column, overlapping tiles, and panels wider than usual.
PANELS = [(92, 9, ()), (89, 10, ()), (530, 17, ()), (150, 70, ())]
# Whole strips, overlapping ones, more rows of y than a strip has, and a batch.
STRIPS = [(16, 1, ()), (13, 3, ()), (37, 8, ()), (50, 2, (3,))]


@pytest.mark.parametrize(("d", "k", "batch"), PANELS + STRIPS)
@pytest.mark.slow
def test_panels_and_strips(rng, d, k, batch):
    lower, matrix, y = problem(rng, d, k, batch)
    mean, posterior, raised = jax.jit(updated)(lower, matrix, y)
    covariance = np.linalg.inv(np.linalg.inv(lower @ lower.mT) + matrix.mT @ matrix)
    assert_close(mean, covariance @ matrix.mT @ y)
    assert_close(posterior, np.linalg.cholesky(covariance))
    assert_close(raised, np.linalg.cholesky(lower @ lower.mT + matrix.mT @ matrix))


@pytest.mark.usefixtures("as_users_run")
@pytest.mark.parametrize(
    ("corner", "vector", "right"),
    [
        ([[0, 0], [0, 1]], [1, 1], [[1, 0], [1, 1]]),
        ([[0, 0], [3, 0]], [0, 4], [[0, 0], [3, 4]]),
        ([[1e-4, 0], [1, 1]], [1e4, 1], [[1e4, 0], [1, 2**0.5]]),
        (1e-20 * np.eye(2), [1e-20, 1e-20], np.sqrt([[2, 0], [0.5, 1.5]]) * 1e-20),
    ],
)
def test_hard_updates_across_two_strips(corner, vector, right):
    lower, column = np.eye(20), np.zeros((20, 1))
    lower[7:9, 7:9], column[7:9, 0] = corner, vector
    np.testing.assert_allclose(gj.linalg.cholesky_update(lower, column)[7:9, 7:9], right, 1e-5)


@pytest.mark.usefixtures("as_users_run")
@pytest.mark.parametrize(("noise", "variance"), [(1, 1), (0, 0)])
def test_vague_prior_and_sharp_sensor_in_strips(noise, variance):
    prior = gj.MomentGaussian(0, gj.Cholesky(1e6 * np.eye(20)))
    posterior, _ = gj.LinearGaussian(np.eye(20)[[9, 2]], noise).update(prior, [3, 4])
    np.testing.assert_allclose(posterior.mean[np.array([9, 2])], [3, 4], 1e-5)
    np.testing.assert_allclose(posterior.variance[8:10], [1e12, variance], 1e-5)


def test_large_inverse_and_its_derivatives(rng):
    matrix = oracles.random_structure(rng, "Dense", 201)[1]
    inverse, change = jax.jvp(lambda a: gj.Dense(a).inverse().to_dense(), [matrix], [matrix])
    assert_close(gj.Dense(matrix).inverse().to_dense(), np.linalg.inv(matrix))
    assert_close(change, -inverse)


@pytest.mark.parametrize("mode", ["automatic", "explicit", "shard_map"])
@pytest.mark.slow
def test_panels_of_a_sharded_batch(rng, mode):
    lower, matrices, y = problem(rng, 70, 2, (4,))
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((4,), ("rows",), (kind,), devices=jax.devices("cpu"))

    def losses(matrices):
        return sum((x**3).reshape(len(x), -1).sum(1) for x in updated(lower[0], matrices, y))

    def with_gradient(losses):
        return jax.jit(lambda x: (losses(x), jax.grad(lambda x: losses(x).sum())(x)))

    expected = with_gradient(losses)(matrices)
    if mode == "shard_map":
        losses = jax.shard_map(losses, mesh=mesh, in_specs=P("rows"), out_specs=P("rows"))
    matrices = jax.device_put(matrices, NamedSharding(mesh, P("rows")))
    with jax.set_mesh(mesh):
        program = with_gradient(losses).lower(matrices).compile()
        jax.tree.map(assert_close, program(matrices), expected)
    assert "all-gather" not in program.as_text()


@pytest.mark.parametrize("shape", [(300_001, 3), (2, 12_345, 50)])
def test_scatter_matrix_in_chunks(rng, shape):
    rows, weights = rng.normal(size=shape), rng.uniform(size=shape[-2])
    assert_close(scatter_matrix(rows, weights), rows.mT @ (weights[:, None] * rows))


def test_scatter_matrix_derivatives(rng):
    point, direction = ((rng.normal(size=(2, 9, 3)), rng.normal(size=9)) for _ in range(2))
    assert_derivatives(scatter_matrix, point, direction)


def test_gradient_over_many_short_rows(rng):
    x, covariance = rng.normal(size=(10_003, 3)), oracles.random_structure(rng, "Dense", 3, ())[1]
    lower, precision = np.linalg.cholesky(covariance), np.linalg.inv(covariance)
    gradient = jax.grad(lambda a: gj.MomentGaussian(0, gj.Cholesky(a)).log_prob(x).sum())(lower)
    assert_close(gradient, np.tril((precision @ x.T @ x @ precision - len(x) * precision) @ lower))


def test_from_samples_far_from_the_origin(rng):
    x = (1e4 + rng.normal(size=(10**6, 3))).astype(np.float32)
    fitted = gj.MomentGaussian.from_samples(x)
    assert_close(fitted.mean, x.astype(float).mean(0), 1e-7)
    assert_close(fitted.covariance_matrix, np.cov(x.T.astype(float), ddof=0), 1e-5)


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (3, 1), (1, 3), (16, 1), (3, 3), (4, 4)])
def test_a_million_like_terms_add_up(rng, as_users_run, rows, columns):
    """Added one by one in float32, these would be 1% off."""
    a, b = (rng.normal(1.1, 1e-3, (2**20, size)).astype(np.float32) for size in (rows, columns))
    right = a.T.astype(float) @ b
    assert_close(jax.jit(lambda a, b: matmul(a.T, b))(a, b), right, 1e-5)
    assert_close(jax.jit(lambda a, b: matmul(a, b.T))(a.T.copy(), b.T.copy()), right, 1e-5)
