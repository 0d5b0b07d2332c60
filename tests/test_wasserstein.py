"""The squared 2-Wasserstein distance against SciPy, mpmath and closed forms."""

import jax
import numpy as np
import pytest
from oracles import KINDS, assert_close, random_gaussian

import gaussjax as gj


def reference(p_mean, p, q_mean, q):
    cross = pytest.importorskip("scipy.linalg").sqrtm(p @ q).real
    return np.sum((p_mean - q_mean) ** 2) + np.trace(p + q - 2 * cross)


def nuclear(a, b):
    """The distance between centred Gaussians with roots of any shape."""
    return np.sum(a**2) + np.sum(b**2) - 2 * np.linalg.norm(a.T @ b, "nuc")


@jax.jit
@jax.value_and_grad
def between_dense(p, q):
    return gj.MomentGaussian(0.0, p).wasserstein2_squared(gj.MomentGaussian(0.0, q))


def test_every_structure_agrees_with_scipy(rng):
    pairs = [*zip(KINDS[:4], KINDS[:3:-1], strict=True), ("Diagonal", "Diagonal.inverse")]
    cases = [
        (random_gaussian(rng, p, 3, (2,)), random_gaussian(rng, q, 3, form="natural"))
        for p, q in pairs
    ]
    distances = jax.jit(lambda pairs: [p.wasserstein2_squared(q) for p, q in pairs])
    for found, (p, q) in zip(distances([(p[0], q[0]) for p, q in cases]), cases, strict=True):
        assert_close(found, [reference(p[1][i], p[2][i], *q[1:]) for i in range(2)])


def test_the_gradient_is_the_identity_less_the_transport_map(rng):
    sqrtm = pytest.importorskip("scipy.linalg").sqrtm
    p, q = (random_gaussian(rng, "Dense", 3)[2] for _ in range(2))
    root = sqrtm(p)
    transport = np.linalg.solve(root, np.linalg.solve(root, sqrtm(root @ q @ root)).T)
    assert_close(between_dense(p, q)[1], np.eye(3) - transport)


@pytest.mark.parametrize("rank", [3, 1, 0])
def test_equal_covariances_give_zero_and_a_zero_gradient(rng, rank):
    root = rng.normal(size=(3, rank))
    for covariance in (root @ root.T, np.diag(np.arange(3) < rank) * 1.0):
        value, grad = between_dense(covariance, covariance)
        assert 0 <= value < 1e-20
        assert_close(grad, np.zeros((3, 3)))


def test_singular_covariances_have_right_gradients_along_their_rank(rng):
    a, b, direction = (rng.normal(size=(3, rank)) for rank in (1, 2, 1))
    value, grad = between_dense(a @ a.T, b @ b.T)
    slope = (nuclear(a + 1e-6 * direction, b) - nuclear(a - 1e-6 * direction, b)) / 2e-6
    assert_close(value, nuclear(a, b))
    assert_close(np.sum(grad * (a @ direction.T + direction @ a.T)), slope, 1e-7)


def test_a_small_distance_keeps_its_digits_in_float32(rng):
    mpmath = pytest.importorskip("mpmath")
    p = np.float32(random_gaussian(rng, "Dense", 3)[2])
    q = p + np.float32(0.01 * random_gaussian(rng, "Dense", 3)[2])
    with mpmath.workdps(40):
        a, b = mpmath.matrix(p.tolist()), mpmath.matrix(q.tolist())
        gap = a + b - 2 * mpmath.sqrtm(a * b)
        expected = float(mpmath.re(sum(gap[i, i] for i in range(3))))
    np.testing.assert_allclose(between_dense(p, q)[0], expected, rtol=1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 1e-4)])
def test_fid_with_fewer_samples_than_dimensions(rng, dtype, tolerance):
    x, y = (np.maximum(rng.normal(size=(n, 64)), 0).astype(dtype) for n in (10, 20))

    def fid(x):
        p, q = (gj.MomentGaussian.from_samples(each, ddof=1) for each in (x, y))
        return p.wasserstein2_squared(q)

    value, grad = jax.jit(jax.value_and_grad(fid))(x)
    x, y = np.float64(x), np.float64(y)
    a, b = ((each - each.mean(0)).T / np.sqrt(len(each) - 1) for each in (x, y))
    offset = x.mean(0) - y.mean(0)
    left, _, right = np.linalg.svd(b.T @ a, full_matrices=False)
    # Centring leaves one direction with no variance.
    expected = 2 * offset / 10 + 2 * (a - b @ left[:, :9] @ right[:9]).T / 3
    assert_close(value, offset @ offset + nuclear(a, b), tolerance)
    assert_close(grad, expected, tolerance)
