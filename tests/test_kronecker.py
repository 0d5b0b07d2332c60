"""`Kronecker` against the dense matrix: at repeated eigenvalues, in float32, and in its memory."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from derivatives import assert_derivatives
from oracles import assert_all_close, assert_close, random_structure

import gaussjax as gj


def symmetric(rng, size):
    a = rng.normal(size=(size, size))
    return a + a.T


def gaussian(a, b, shift, mean=0.0):
    return gj.MomentGaussian(mean, gj.Kronecker(a, b, shift), validate=False)


X = np.cos(np.arange(6.0))
CALLS = {
    "log_prob": lambda p, q: p.log_prob(X),
    "entropy": lambda p, q: p.entropy(),
    "kl": lambda p, q: (p.kl_divergence(q), q.kl_divergence(p)),
    "kl to a diagonal": lambda p, q: p.kl_divergence(gj.MomentGaussian(X, 2.0)),
    "precision": lambda p, q: (p.precision.diagonal(), p.covariance.solve(X)),
    "whiten": lambda p, q: (p.whiten(X), p.unwhiten(X)),
    "sample": lambda p, q: p.sample(jax.random.key(0)),
    "condition": lambda p, q: p.condition(slice(4), X[:4]),
}


@pytest.mark.parametrize("shift", [None, 0.5])
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.slow
def test_derivatives_at_repeated_eigenvalues(rng, name, shift):
    def function(a, b, s):
        q = gaussian(2 * np.eye(3) + a / 4, np.diag([1.0, 3.0]), None if shift is None else 0.2)
        return CALLS[name](gaussian(a, b, None if shift is None else s), q)

    point, direction = (np.eye(3), np.eye(2), 0.5), (symmetric(rng, 3), symmetric(rng, 2), 0.7)
    assert_derivatives(function, point, direction, reverse_twice=name == "precision")


def test_a_third_derivative_of_the_determinant_is_refused():
    def logdet(t):
        return gj.Kronecker(t * np.eye(2), np.eye(2), 1.0).logdet()

    second = jax.grad(jax.grad(logdet))
    assert_close(jax.jit(second)(1.0), -1.0)
    assert np.isnan(jax.jit(jax.grad(second))(1.0))


@pytest.mark.parametrize("shifts", [(None, None), (0.3, None), (None, 0.2), (0.3, 0.2)])
@pytest.mark.parametrize("inverted", [False, True])
@pytest.mark.slow
def test_divergences_between_any_shifts(rng, shifts, inverted):
    def matrix(kinds, shift, batch):
        factors = (random_structure(rng, *each)[0] for each in zip(kinds, (3, 2), (batch, ())))  # noqa: B905
        product = gj.Kronecker(*factors, shift)
        return product.inverse() if inverted else product

    p = matrix(("Dense", "LowRank"), shifts[0], (2,))
    q = matrix(("Cholesky.inverse", "Diagonal"), shifts[1], ())
    kl = oracles.kl_divergence(X, oracles.dense_of(p), 0, oracles.dense_of(q))
    entropy = oracles.logdet(2 * np.pi * np.e * oracles.dense_of(p)) / 2
    results = jax.jit(lambda p, q: {"kl": p.kl_divergence(q), "cross": p.cross_entropy(q)})(
        gj.MomentGaussian(X, p), gj.MomentGaussian(0, q)
    )
    assert_all_close(results, {"kl": kl, "cross": kl + entropy})


@pytest.mark.usefixtures("as_users_run")
@pytest.mark.parametrize("shift", [None, 0.25])
def test_kl_of_neighbours_keeps_its_relative_accuracy(rng, shift):
    a, b = (np.float32(random_structure(rng, "Dense", size)[1]) for size in (6, 4))
    kl = jax.jit(lambda *x: gaussian(*x[:2], shift).kl_divergence(gaussian(*x[2:], shift)))
    for step in (0.3, 3e-2, 3e-3, 3e-4):
        # The same matrices may hold any multiple in one factor and its reciprocal in the other.
        c, e = (np.float32(x + step * symmetric(rng, len(x)) / 20) for x in (a, b))
        c, e = c * np.float32(1e4), e / np.float32(1e4)
        p, q = (oracles.dense_of(gj.Kronecker(*pair, shift)) for pair in ((a, b), (c, e)))
        right = oracles.kl_divergence(np.zeros(24), p, np.zeros(24), q)
        np.testing.assert_allclose(kl(a, b, c, e), right, rtol=1e-5 + 1e-5 / step)


@pytest.mark.usefixtures("as_users_run")
def test_a_kernel_that_is_singular_to_rounding_and_one_that_is_indefinite(rng):
    times = np.linspace(0, 1, 40)
    kernel = np.float32(np.exp(-((times[:, None] - times) ** 2) / 0.2))
    tasks, y = np.float32([[1, 0.5], [0.5, 2]]), np.float32(rng.normal(size=80) / 10)
    density = jax.jit(lambda kernel: gaussian(kernel, tasks, 0.01).log_prob(y))
    dense = oracles.dense_of(gj.Kronecker(kernel, tasks, 0.01))
    np.testing.assert_allclose(density(kernel), oracles.log_prob(y, 0, dense), rtol=1e-4)
    assert np.isnan(density(kernel - np.float32(1e-3) * np.eye(40, dtype=np.float32)))
    assert np.isnan(density(np.triu(kernel)))


@pytest.mark.usefixtures("as_users_run")
def test_the_slope_of_whitening_holds_over_many_decades():
    variances, shift = np.float32(10.0 ** np.arange(-5, 6)), np.float32(1e-6)

    def whitened(scale):
        return gaussian(gj.Diagonal(scale * variances), 1.0, shift).whiten(jnp.ones(11))

    slope = jax.jvp(whitened, (1.0,), (1.0,))[1]
    np.testing.assert_allclose(slope, -variances / 2 * (variances + shift) ** -1.5, rtol=1e-5)


@pytest.mark.parametrize("shift", [None, 0.3])
@pytest.mark.parametrize("indices", [slice(4), slice(2, 6), slice(1, 4)])
@pytest.mark.slow
def test_slices_of_whole_rows_keep_the_structure(rng, shift, indices):
    a, b = random_structure(rng, "Dense", 4, (2,))[0], random_structure(rng, "LowRank", 2)[0]
    joint, chosen = gaussian(a, b, shift, np.arange(8.0)), np.arange(8)[indices]
    mean, covariance = oracles.moments_of(joint)
    values = rng.normal(size=(3, 1, len(chosen)))
    part, rest = joint.marginal(indices), joint.condition(indices, values)
    right_mean, right = oracles.condition(mean, covariance, chosen, values)
    assert_close(rest.mean, right_mean)
    assert_all_close(
        {"part": part.covariance, "rest": rest.covariance},
        {"part": oracles.block(covariance, chosen, chosen), "rest": right},
    )
    is_whole = len(chosen) % 2 == 0
    assert isinstance(part.covariance, gj.Kronecker) == is_whole
    assert isinstance(rest.covariance, gj.Kronecker) == (is_whole and shift is None)


def memory(function, *arguments):
    used = jax.jit(function).lower(*arguments).compile().memory_analysis()
    return used.temp_size_in_bytes + used.argument_size_in_bytes + used.output_size_in_bytes


@pytest.mark.usefixtures("as_users_run")
@pytest.mark.parametrize("shift", [None, np.float32(0.1)])
@pytest.mark.slow
def test_a_large_divergence_and_its_gradient_take_little_memory(shift):
    p = gaussian(*[np.eye(300, dtype=np.float32)] * 2, shift, np.zeros(300**2, np.float32))
    assert memory(jax.value_and_grad(lambda p, q: p.kl_divergence(q), (0, 1)), p, p) < 100e6


@pytest.mark.usefixtures("as_users_run")
@pytest.mark.slow
def test_other_calls_on_a_large_product_take_little_memory():
    def loss(p, x):
        standard = gj.MomentGaussian(0, gj.Isotropic(1, p.dim))
        scalars = p.log_prob(x) + p.entropy() + p.kl_divergence(standard)
        return scalars + (p.sample(jax.random.key(0)) + p.variance + p.precision.diagonal()).sum()

    p = gaussian(*[np.eye(300, dtype=np.float32)] * 2, 0.1, x := np.zeros(300**2, np.float32))
    assert memory(jax.grad(loss), p, x) < 100e6
    assert memory(lambda p: p.condition(slice(297 * 300), x[900:]), p) < 100e6
