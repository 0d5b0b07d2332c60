"""Natural Gaussians as functions, and `product` in both forms."""

import jax
import jax.numpy as jnp
import linear_oracles as textbook
import numpy as np
import oracles
import pytest
from linear_oracles import assert_all_close, assert_same_function, kind_of, summary
from oracles import assert_close, random_gaussian, random_structure

import gaussjax as gj

D = 3


def random_function(rng, kind, batch=()):
    """An unnormalised function, and its g, h and K."""
    if kind == "indefinite":
        dense = random_structure(rng, "Dense", D, batch)[1] - 1.5 * np.diag([0, 0, 3.0])
        precision = gj.Dense(dense)
    else:
        precision, dense = random_structure(rng, kind, D, batch)
    g, h = rng.normal(size=batch), rng.normal(size=(*batch, D))
    return gj.NaturalGaussian(h, precision, g, validate=False), (g, h, dense)


def log_potential(g, h, k, x):
    return g + (x * (h - (k @ x[..., None])[..., 0] / 2)).sum(-1)


def log_integral(g, h, k):
    return g + ((h * oracles.solve(k, h)).sum(-1) - oracles.logdet(k / (2 * np.pi))) / 2


def normalized(g, h, k):
    return oracles.solve(k, h), np.linalg.inv(k), log_integral(g, h, k)


def from_moments(mean, covariance):
    g = oracles.log_prob(0 * mean, mean, covariance)
    return g, oracles.solve(covariance, mean), np.linalg.inv(covariance)


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        ("indefinite", "Cholesky", "Dense"),
        ("Diagonal", "Diagonal.inverse", "Diagonal"),
        ("LowRank", "Cholesky.inverse", "Dense"),
    ],
)
def test_algebra_is_that_of_the_functions(rng, first, second, result):
    (a, p), (b, q) = random_function(rng, first, (2,)), random_function(rng, second)
    x, powers = rng.normal(size=(4, 1, 5)), np.array([-0.5, 2.0])

    @jax.jit
    def run(a, b, indices):
        results, wide = (a * b, a / b, a**powers), a.embed(indices, 5)
        values = [each.log_potential(jnp.take(x, indices, -1)) for each in (a, *results)]
        return [each.precision for each in (*results, wide)], [*values, wide.log_potential(x)]

    indices = np.array([4, 0, 2])
    precisions, actual = run(a, b, indices)
    f, g = (log_potential(*each, x[..., indices]) for each in (p, q))
    assert_all_close(actual, [f, f + g, f - g, powers * f, f])
    assert {kind_of(each) for each in precisions} == {result}


@pytest.mark.parametrize("kind", ["Cholesky", "Diagonal.inverse"])
def test_integrals_carry_the_scale(rng, kind):
    function, parameters = random_function(rng, kind, (2,))
    x = rng.normal(size=D)

    @jax.jit
    def run(f):
        whole = f.log_integral(), f.marginal([2, 0]).log_integral()
        sliced = f.condition(1, x[1]).log_integral(), f.marginal(1).log_potential(x[1])
        return whole, sliced, f.normalize().log_potential(x), f.condition(0, x[0])

    whole, sliced, density, rest = run(function)
    expected, value = log_integral(*parameters), log_potential(*parameters, x)
    mean, covariance, _ = normalized(*parameters)
    section = expected + oracles.log_prob(x[1:2], mean[:, 1:2], covariance[:, 1:2, 1:2])
    assert_all_close((whole, sliced, density), ([expected] * 2, [section] * 2, value - expected))
    assert_close(rest.log_potential(x[1:]), value)


def test_marginal_of_an_indefinite_function_matches_quadrature(rng):
    function, parameters = random_function(rng, "indefinite")
    grid = np.linspace(-20, 20, 4001)
    points = np.stack(np.broadcast_arrays(grid, 0.3, -0.7), -1)
    expected = np.log(np.trapezoid(np.exp(log_potential(*parameters, points)), grid))
    run = jax.jit(lambda f: (f.marginal([1, 2]).log_potential([0.3, -0.7]), f.log_integral()))
    partial, whole = run(function)
    assert_close(partial, expected)
    assert np.isnan(whole)


def test_flat_is_the_unit_of_the_product(rng):
    function, parameters = random_function(rng, "Dense")
    flat, x = gj.NaturalGaussian.flat(D), rng.normal(size=D)
    assert_close((flat * function).log_potential(x), log_potential(*parameters, x))
    assert flat.log_potential(x) == 0 and np.isnan(flat.log_integral())
    assert (flat * jax.tree.map(np.float32, function)).dtype == np.float32


@pytest.mark.parametrize(
    ("forms", "kinds", "result"),
    [
        (("moment", "moment"), ("Dense", "LowRank"), "Cholesky"),
        (("moment", "moment"), ("Diagonal", "Diagonal.inverse"), "Diagonal"),
        (("moment", "natural"), ("Diagonal", "Diagonal"), "Diagonal"),
        (("natural", "moment"), ("Cholesky", "Cholesky"), "Cholesky"),
        (("natural", "natural"), ("Dense", "Diagonal"), "Dense.inverse"),
    ],
)
def test_product(rng, forms, kinds, result):
    a, *p = random_gaussian(rng, kinds[0], D, (2,), forms[0])
    b, *q = random_gaussian(rng, kinds[1], D, (), forms[1])
    update, actual = jax.jit(lambda a, b: (u := a.product(b), summary(u)))(a, b)
    assert_all_close(actual, textbook.update(*p, np.eye(D), q[1], q[0]))
    assert type(update.posterior) is type(a)
    assert kind_of(update.posterior.covariance) == result


def test_product_with_an_indefinite_function_and_its_gradient(rng):
    def function(mean, root, g, h, k):
        prior = gj.MomentGaussian(mean, gj.Cholesky(root))
        return summary(prior.product(gj.NaturalGaussian(h, k + k.T, g)))

    def oracle(mean, root, g, h, k):
        prior = from_moments(mean, root @ root.T)
        return normalized(prior[0] + g, prior[1] + h, prior[2] + k + k.T)

    root = (np.tril(rng.normal(size=(D, D)), -1) + 2 * np.eye(D)) / 8
    g, h, k = random_function(rng, "indefinite")[1]
    assert_same_function(rng, function, oracle, (rng.normal(size=D), root, np.array(g), h, k / 2))


@pytest.mark.parametrize("precision", [gj.Dense(-2 * np.eye(2)), gj.Diagonal([-2.0, 1.0])])
def test_product_with_no_integral_is_nan(precision):
    prior = gj.MomentGaussian(np.zeros(2), 1.0, validate=False)
    posterior, evidence = prior.product(gj.NaturalGaussian(0.0, precision, validate=False))
    assert np.isnan(evidence) and np.isnan(posterior.mean).any()


def test_product_with_a_singular_likelihood_and_its_gradient(rng):
    def function(mean, variances, matrix, y):
        likelihood = gj.LinearGaussian(matrix, 0.5).likelihood(y)
        return summary(gj.MomentGaussian(mean, gj.Diagonal(variances)).product(likelihood))

    def oracle(mean, variances, matrix, y):
        return textbook.update(mean, np.diag(variances), matrix, 0.5 * np.eye(4), y)

    matrix = rng.normal(size=(4, D)) * [0, 1, 1]
    arguments = rng.normal(size=D), rng.uniform(1, 2, D), matrix, rng.normal(size=4)
    assert_same_function(rng, function, oracle, arguments)


def test_product_far_from_zero_in_float32(rng, as_users_run):
    means = np.float32(1e4 + rng.normal(size=(2, D)))
    p, q = np.float32(random_structure(rng, "Dense", D, (2,))[1])

    @jax.jit
    def run(means, p, q):
        pairs = (p, q), (gj.Diagonal(jnp.diag(p)), gj.Diagonal(jnp.diag(q)))
        first, second = ([gj.MomentGaussian(means[i], pair[i]) for pair in pairs] for i in (0, 1))
        return [summary(a.product(b)) for a, b in zip(first, second, strict=True)]

    a, b = means.astype(float)
    for actual, keep in zip(run(means, p, q), (np.ones((D, D)), np.eye(D)), strict=True):
        mean, *rest = textbook.update(a, keep * p, np.eye(D), keep * q, b)
        assert_close(actual[0], mean, 1e-7)
        assert_all_close(actual[1:], rest, 1e-5)


def test_flat_prior_streams_until_it_is_identified(rng):
    matrix, y = rng.normal(size=(6, D)), rng.normal(size=6)

    def function(matrix, y):
        def step(belief, row):
            return tuple(gj.LinearGaussian(row[0][None], 0.5).update(belief, row[1]))

        flat = jax.tree.map(lambda leaf: leaf.astype(y.dtype), gj.NaturalGaussian.flat(D))
        posterior, evidences = jax.lax.scan(step, flat, (matrix, y))
        unidentified = 1.0 * jnp.isnan(evidences)
        return *textbook.moments(posterior), evidences[D - 1 :].sum(), unidentified

    def oracle(matrix, y):
        return *textbook.flat_update(matrix, 0.5 * np.eye(6), y), 1.0 * (np.arange(6) < D - 1)

    assert_same_function(rng, function, oracle, (matrix, y))


def test_partly_flat_prior_has_evidence_only_if_identified(rng):
    prior = gj.NaturalGaussian(0.0, gj.Diagonal([0.0, 0.0, 1.0]), validate=False)
    matrix, y = rng.normal(size=(20, 2, D)), rng.normal(size=2)
    matrix[1:, :, 1] = 0.3 * matrix[1:, :, 0]
    evidence = gj.LinearGaussian(matrix, 1.0, validate=False).update(prior, y).log_evidence
    precision = matrix[0].T @ matrix[0] + np.diag([0, 0, 1])
    g = oracles.log_prob(y, np.zeros(2), np.eye(2))
    assert_close(evidence[0], log_integral(g, matrix[0].T @ y, precision))
    assert np.isnan(evidence[1:]).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda f: f * f.to_moment(), TypeError, "to_natural"),
        (lambda f: f / 2.0, TypeError, "Only two"),
        (lambda f: f * gj.NaturalGaussian.flat(2), ValueError, "embed"),
        (lambda f: f.embed([0, 1], 5), ValueError, "must name 3"),
        (lambda f: f.embed([0, 1, 1], 5), ValueError, "distinct"),
        (lambda f: f.product(np.ones(D)), ValueError, "must be a Gaussian"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(gj.NaturalGaussian.flat(D))
