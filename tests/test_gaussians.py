"""Every call on a Gaussian, in both forms and with every structure, against NumPy."""

import itertools

import jax
import numpy as np
import oracles
import pytest
from oracles import FORMS, KINDS, assert_all_close, assert_close, block, kind_of, random_gaussian

import gaussjax as gj

# Most calls read only the mean and the covariance, so the kinds take turns at each form.
ALTERNATING = [(kind, FORMS[(i + i // 4) % 2]) for i, kind in enumerate(KINDS)]


@pytest.mark.parametrize(
    ("kind", "form", "dim", "batch"),
    [(*case, 5, (2,)) for case in ALTERNATING]
    + [("Dense", "natural", 1, ()), ("LowRank", "moment", 1, ())],
)
@pytest.mark.slow
def test_moments_and_densities(rng, kind, form, dim, batch):
    gaussian, mean, covariance = random_gaussian(rng, kind, dim, batch, form)
    x, a = rng.normal(size=(3, 1, dim)), rng.normal(size=(2, dim))

    @jax.jit
    def run(g):
        identity = np.eye(dim).reshape(dim, *[1] * len(batch), dim)
        results = {
            "mean": g.mean,
            "variance": g.variance,
            "stddev": g.stddev,
            "covariance_matrix": g.covariance_matrix,
            "precision_matrix": g.precision_matrix,
            "log_prob": g.log_prob(x),
            "entropy": g.entropy(),
            "mahalanobis": g.mahalanobis(x),
            "log_mgf": g.log_mgf(x),
            "round trip": g.whiten(g.unwhiten(identity)),
            "affine": g.affine(a, [1, 2]),
            "scaled": g.affine(-2, 1),
            "to_moment": g.to_moment(),
            "to_natural": g.to_natural(),
            "log_scale": g.to_natural().log_scale,
            "factorize": g.factorize(),
        }
        return results, g.unwhiten(identity), g.principal_axes(1)

    results, unwhitened, (variances, axes) = run(gaussian)
    variance, offset = np.diagonal(covariance, axis1=-2, axis2=-1), x - mean
    expected = {
        "mean": mean,
        "variance": variance,
        "stddev": np.sqrt(variance),
        "covariance_matrix": covariance,
        "precision_matrix": np.linalg.inv(covariance),
        "log_prob": oracles.log_prob(x, mean, covariance),
        "entropy": oracles.logdet(2 * np.pi * np.e * covariance) / 2,
        "mahalanobis": np.sqrt((offset * oracles.solve(covariance, offset)).sum(-1)),
        "log_mgf": (x * (mean + (covariance @ x[..., None])[..., 0] / 2)).sum(-1),
        "round trip": np.moveaxis(np.broadcast_to(np.eye(dim), covariance.shape), -1, 0),
        "affine": (mean @ a.T + [1, 2], a @ covariance @ a.T),
        "scaled": (1 - 2 * mean, 4 * covariance),
        "log_scale": oracles.log_prob(0 * mean, mean, covariance),
    } | dict.fromkeys(["to_moment", "to_natural", "factorize"], (mean, covariance))
    assert_all_close(results, expected)
    root = np.moveaxis(np.asarray(unwhitened) - mean, 0, -1)
    assert_close(root @ root.mT, covariance)
    values, vectors = np.linalg.eigh(covariance)
    assert_close(variances, values[..., -1:])
    assert_close(np.abs(np.asarray(axes).mT @ vectors[..., -1:]), np.ones((*batch, 1, 1)))

    assert (gaussian.dim, gaussian.batch_shape, gaussian.event_shape) == (dim, batch, (dim,))
    assert kind_of(results["scaled"].covariance) == kind
    assert kind_of(results["affine"].covariance) == ("Cholesky" if dim > 1 else "Gram")
    assert type(results["to_moment"]) is gj.MomentGaussian
    assert type(results["to_natural"]) is gj.NaturalGaussian
    factorized = results["factorize"]
    assert type(factorized) is type(gaussian)
    assert (
        kind_of(factorized.covariance if form == "moment" else factorized.precision) == "Cholesky"
    )


def check_partition(gaussian, mean, covariance, indices, values, marginal, conditional):
    chosen = np.atleast_1d(np.arange(gaussian.dim)[indices])
    expected = {
        "marginal": (mean[..., chosen], block(covariance, chosen, chosen)),
        "condition": oracles.condition(mean, covariance, chosen, values),
    }
    assert_all_close({"marginal": marginal, "condition": conditional}, expected)
    for result in (marginal, conditional):
        assert type(result) is type(gaussian)
        assert kind_of(result.covariance) == kind_of(gaussian.covariance)
    if isinstance(gaussian, gj.NaturalGaussian):
        # The marginal still integrates to 1, and the conditional to the density of the values.
        evidence = oracles.log_prob(values, *expected["marginal"])
        for result, name, log_mass in (
            (marginal, "marginal", 0),
            (conditional, "condition", evidence),
        ):
            centre, spread = expected[name]
            assert_close(result.log_scale, oracles.log_prob(0 * centre, centre, spread) + log_mass)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_marginal_and_condition(rng, kind, form):
    gaussian, *moments = random_gaussian(rng, kind, 5, (2,), form)
    values, traced = rng.normal(size=5), np.array([-1, 1])
    # Leading and trailing blocks take shortcuts, in one form each.
    run = slice(0, 2) if form == "moment" else slice(2, 5)
    ends = [] if (form == "moment") == ("inverse" in kind) else slice(None)

    @jax.jit
    def split(g, traced):
        return [
            (g.marginal(indices), g.condition(indices, values[: len(chosen)]))
            for indices, chosen in ((traced, traced), (run, values[run]), (ends, values[ends]))
        ]

    for indices, results in zip((traced, run, ends), split(gaussian, traced), strict=True):
        check_partition(gaussian, *moments, indices, values[: len(values[indices])], *results)


@pytest.mark.parametrize(
    "indices",
    [
        3,
        -1,
        np.int64(3),
        [3, 0],
        (3, -4),
        np.array([3, 0], np.uint8),
        range(3, -1, -3),
        slice(3, None, -3),
    ],
    ids=repr,
)
def test_ways_to_write_indices(rng, indices):
    gaussian, *moments = random_gaussian(rng, "Dense", 4)
    listed = list(indices) if isinstance(indices, tuple) else indices
    values = rng.normal(size=np.arange(4)[listed].size)
    results = gaussian.marginal(indices), gaussian.condition(indices, values)
    check_partition(gaussian, *moments, listed, values, *results)


def test_traced_indices_may_be_scalars_or_differ_across_a_batch(rng):
    gaussian, mean, covariance = random_gaussian(rng, "Cholesky", 3)
    results = jax.vmap(lambda i: gaussian.condition(i, 0.5))(np.arange(3))
    for i, actual in enumerate(zip(*oracles.moments_of(results), strict=True)):
        assert_all_close({i: actual}, {i: oracles.condition(mean, covariance, [i], 0.5)})


@pytest.mark.parametrize("kind", ["Dense", "Cholesky.inverse", "Diagonal", "LowRank"])
def test_the_gaussian_of_no_coordinates(rng, kind):
    empty = random_gaussian(rng, kind, 1)[0].condition(0, 1.0)
    *zeros, draws = jax.jit(
        lambda g: (g.log_prob([]), g.entropy(), g.kl_divergence(g), g.sample(jax.random.key(0), 3))
    )(empty)
    assert_close(zeros, np.zeros(3))
    assert draws.shape == (3, 0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_kl_to_every_kind(rng, kind):
    p, *p_moments = random_gaussian(rng, kind, 3)
    others = {other: random_gaussian(rng, other, 3, form=FORMS[other == kind]) for other in KINDS}
    results = jax.jit(lambda p, qs: {name: p.kl_divergence(q) for name, q in qs.items()})(
        p, {name: q for name, (q, *_) in others.items()}
    )
    expected = {name: oracles.kl_divergence(*p_moments, *q[1:]) for name, q in others.items()}
    assert_all_close(results, expected)


@pytest.mark.parametrize(
    ("first", "second", "kind_of_sum"),
    [
        ("Dense", "LowRank.inverse", "Dense"),
        ("Cholesky", "Diagonal", "Cholesky"),
        ("Diagonal", "Diagonal.inverse", "Diagonal"),
        ("LowRank", "LowRank", "LowRank"),
        ("Diagonal.inverse", "LowRank", "LowRank"),
        ("Cholesky.inverse", "Dense.inverse", "Cholesky"),
    ],
)
@pytest.mark.slow
def test_sums_and_cross_entropy_broadcast(rng, first, second, kind_of_sum):
    p, p_mean, p_matrix = random_gaussian(rng, first, 3, (2, 1), FORMS["inverse" in first])
    q, q_mean, q_matrix = random_gaussian(rng, second, 3, (3,))
    results = jax.jit(
        lambda p, q: {
            "sum": p.add_independent(q),
            "cross": p.cross_entropy(q),
            "kl": p.kl_divergence(q),
        }
    )(p, q)
    kl = oracles.kl_divergence(p_mean, p_matrix, q_mean, q_matrix)
    entropy = oracles.logdet(2 * np.pi * np.e * p_matrix) / 2
    assert_all_close(
        results, {"sum": (p_mean + q_mean, p_matrix + q_matrix), "cross": kl + entropy, "kl": kl}
    )
    assert kind_of(results["sum"].covariance) == kind_of_sum


@pytest.mark.parametrize(("kind", "form"), ALTERNATING)
def test_draws_have_the_moments_and_are_independent_across_the_batch(rng, kind, form):
    gaussian, mean, covariance = random_gaussian(rng, kind, 3, (2,), form)
    count = 40_000
    draws = np.asarray(gaussian.sample(jax.random.key(0), (count,)))
    assert draws.shape == (count, 2, 3)
    white = oracles.solve(np.linalg.cholesky(covariance), draws - mean).reshape(count, 6)
    assert_close(white.mean(0), np.zeros(6), 5 / np.sqrt(count))
    assert_close(white.T @ white / count, np.eye(6), 5 * np.sqrt(2 / count))


@pytest.mark.parametrize("dim", [1, 50])
def test_mass_and_radius(dim):
    chi = pytest.importorskip("scipy.stats").chi(dim)
    gaussian, masses = gj.MomentGaussian(np.zeros(dim), 2.0), np.array([0, 1e-9, 0.3, 0.95, 1])
    np.testing.assert_allclose(gaussian.radius_of(masses), chi.ppf(masses), rtol=1e-9)
    np.testing.assert_allclose(gaussian.mass_within(chi.ppf(masses)), masses, rtol=1e-9)


@pytest.mark.usefixtures("as_users_run")
@pytest.mark.parametrize("dim", [1, 3, 400])
def test_radius_far_into_either_tail(dim):
    chi = pytest.importorskip("scipy.stats").chi(dim)
    masses = np.float32([1e-30, 1e-8, 0.499, 0.5, 1 - 2**-24, -1, 2]).astype(float)
    radii = gj.MomentGaussian(np.zeros(dim), 1.0).radius_of(masses)
    np.testing.assert_allclose(radii, chi.ppf(masses), rtol=1e-5)


def test_with_no_coordinates_all_mass_is_at_the_centre():
    point = gj.MomentGaussian(np.zeros(0), 1.0)
    assert (point.radius_of(0.9), point.mass_within(0)) == (0, 1)


def test_mass_and_radius_have_the_batch_shape():
    gaussian = gj.MomentGaussian(np.zeros((3, 2)), 1.0)
    assert_close(gaussian.mass_within(1.0), np.full(3, 1 - np.exp(-0.5)))
    assert_close(gaussian.radius_of([[1 - np.exp(-0.5)]] * 2), np.ones((2, 3)))


def test_scalars():
    assert_close(gj.MomentGaussian(1, 4).log_prob(3), -(1 + np.log(8 * np.pi)) / 2)
    gaussians = {
        "natural": gj.NaturalGaussian(1, 4),
        "scalar mean": gj.MomentGaussian(1, np.eye(2)),
        "scalar covariance": gj.MomentGaussian([1, 2], 3),
    }
    expected = {
        "natural": ([0.25], [[0.25]]),
        "scalar mean": ([1, 1], np.eye(2)),
        "scalar covariance": ([1, 2], 3 * np.eye(2)),
    }
    assert_all_close(gaussians, expected)


def test_indexing_is_over_batch_axes(rng):
    mean, (matrix, covariance) = (
        rng.normal(size=(4, 1, 2)),
        oracles.random_structure(rng, "Dense", 2, (3,)),
    )
    gaussian = gj.MomentGaussian(mean, matrix)
    mean, covariance = np.broadcast_to(mean, (4, 3, 2)), np.broadcast_to(covariance, (4, 3, 2, 2))
    positions = np.arange(12).reshape(4, 3)
    for index in (-1, (1, 2), np.s_[..., 0], np.s_[None, 1:], [2, 0], positions % 5 == 0):
        chosen = np.unravel_index(positions[index], (4, 3))
        assert_all_close({"g": gaussian[index]}, {"g": (mean[chosen], covariance[chosen])})
    assert [each.batch_shape for each in gaussian] == [(3,)] * 4


def test_from_samples(rng):
    x, weights = rng.normal(size=(2, 9, 3)), rng.integers(0, 4, (3, 1, 9))
    results = {
        "plain": gj.MomentGaussian.from_samples(x[0]),
        "far": gj.MomentGaussian.from_samples(x[0] + 1e5, ddof=1),
    }
    expected = {
        "plain": (x[0].mean(0), np.cov(x[0].T, ddof=0)),
        "far": (x[0].mean(0) + 1e5, np.cov(x[0].T)),
    }
    assert_all_close(results, expected)
    means, covariances = oracles.moments_of(gj.MomentGaussian.from_samples(x, weights, ddof=1))
    for i, j in itertools.product(range(3), range(2)):
        assert_close(means[i, j], np.average(x[j], 0, weights[i, 0]))
        assert_close(covariances[i, j], np.cov(x[j].T, fweights=weights[i, 0]))


def test_rows_of_no_weight_may_hold_anything():
    fitted = gj.MomentGaussian.from_samples([[1.0], [np.nan], [3.0]], [1, 0, 1])
    assert_all_close({"fitted": fitted}, {"fitted": ([2], [[1]])})


def test_natural_marginal_needs_only_the_integrated_block_to_be_definite():
    marginal = gj.NaturalGaussian([1, 2], [[-1, 1], [1, 2]], 0.5).marginal(0)
    assert_close(marginal.shift, [0])
    assert_close(marginal.precision_matrix, [[-1.5]])
    assert_close(marginal.log_scale, 0.5 + 1 + np.log(np.pi) / 2)
    assert np.isnan(marginal.mean).all()
