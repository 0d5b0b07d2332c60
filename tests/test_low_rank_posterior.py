"""Low rank stays low rank, and gives the dense answer."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from derivatives import assert_derivatives
from oracles import assert_all_close, assert_close, dense_of, kind_of, random_gaussian
from test_low_rank_cost import DIM, gaussian_of, largest_array

import gaussjax as gj


def textbook_update(mean, covariance, matrix, variances, y):
    spread = matrix @ covariance @ matrix.T + np.diag(variances)
    gain = np.linalg.solve(spread, matrix @ covariance).T
    posterior = mean + gain @ (y - matrix @ mean), covariance - gain @ matrix @ covariance
    return posterior, oracles.log_prob(y, matrix @ mean, spread)


@pytest.mark.parametrize("form", oracles.FORMS)
@pytest.mark.slow
def test_updates_keep_the_posterior_until_its_rank_reaches_the_dimension(rng, form):
    gaussian, *moments = random_gaussian(rng, "LowRank", 8, form=form)
    for is_kept in (True, True, False):
        matrix, y = rng.normal(size=(2, 8)), rng.normal(size=2)
        gaussian, evidence = gj.LinearGaussian(matrix, 0.5).update(gaussian, y)
        moments, right = textbook_update(*moments, matrix, [0.5, 0.5], y)
        assert_all_close({"g": gaussian, "evidence": evidence}, {"g": moments, "evidence": right})
        assert (kind_of(gaussian.covariance) == "LowRankPosterior") == is_kept


def test_singular_priors_and_exact_rows(rng):
    prior = random_gaussian(rng, "LowRank", 9)[0]
    priors = {
        "imputed": prior.impute(np.ones(9), np.arange(9) < 3),
        "no diagonal": gj.MomentGaussian(0, gj.LowRank(None, rng.normal(size=(9, 3)))),
    }
    matrix, variances, y = rng.normal(size=(2, 9)), np.array([0.0, 0.5]), rng.normal(size=2)
    for name, prior in priors.items():
        posterior, evidence = gj.LinearGaussian(matrix, gj.Diagonal(variances)).update(prior, y)
        right = textbook_update(*oracles.moments_of(prior), matrix, variances, y)
        # NumPy could not invert the precision that holds an exact row.
        found = posterior.mean, posterior.covariance_matrix
        assert_all_close(
            {name: found, "evidence": evidence}, {name: right[0], "evidence": right[1]}
        )
        assert kind_of(posterior.covariance) == ("Gram" if "no" in name else "LowRankPosterior")
        assert ((posterior.variance == 0) == (prior.variance == 0)).all()


@pytest.mark.usefixtures("as_users_run")
@pytest.mark.slow
def test_a_sharp_sensor_under_a_vague_prior(rng):
    factor, sensor = np.float32(1e4 * rng.normal(size=(20, 3))), np.eye(2, 20, dtype=np.float32)

    @jax.jit
    def run(diag):
        prior = gj.MomentGaussian(0.0, gj.LowRank(diag, factor))
        first, second = (gj.LinearGaussian(sensor, r).update(prior, 1.0)[0] for r in (1e-4, 2e-4))
        return first.variance[:2], first.kl_divergence(second)

    for diag in (1e-2, 1.0, 1e8):
        variances, kl = run(np.full(20, diag, np.float32))
        np.testing.assert_allclose(variances, 1e-4, rtol=1e-4)
        # Each stored factor is rounded in its own way, which alone parts the two by this much.
        rounding = (2.0**-24 * factor).ravel() @ (2.0**-24 * factor).ravel() / diag
        np.testing.assert_allclose(kl, np.log(2) - 0.5, rtol=1e-4, atol=rounding)


@pytest.mark.usefixtures("as_users_run")
@pytest.mark.slow
def test_kl_of_neighbouring_posteriors_keeps_its_relative_accuracy(rng):
    factor, matrix = (np.float32(rng.normal(size=shape)) for shape in ((30, 2), (3, 30)))
    prior = gj.MomentGaussian(0.0, gj.LowRank(1.0, factor))

    def posterior(step):
        return gj.LinearGaussian(matrix + step * np.float32(np.cos(matrix)), 1.0).update(prior, 0.0)

    for step in np.float32([0.3, 3e-2, 3e-3, 3e-4]):
        p, q = posterior(np.float32(0)).posterior, posterior(step).posterior
        right = oracles.kl_divergence(*oracles.moments_of(p), *oracles.moments_of(q))
        np.testing.assert_allclose(p.kl_divergence(q), right, rtol=1e-4 + 1e-6 / step)


@pytest.mark.parametrize("kind", ["LowRank", "LowRank.inverse", "LowRankPosterior"])
@pytest.mark.slow
def test_products_with_a_diagonal(rng, kind):
    p, *moments = random_gaussian(rng, kind, 7)
    mean, variances = rng.normal(size=7), rng.uniform(0.1, 9, 7)
    q, exact = (
        gj.MomentGaussian(mean, gj.Diagonal(v)) for v in (variances, variances * (mean > 0))
    )
    for first, second in ((p, q), (q, p), (p, q.to_natural()), (p, exact)):
        noise = (exact if second is exact else q).variance
        posterior, evidence = first.product(second)
        right = textbook_update(*moments, np.eye(7), noise, mean)
        assert_all_close(
            {"g": posterior, "evidence": evidence}, {"g": right[0], "evidence": right[1]}
        )
        assert kind_of(posterior.covariance) == kind


def test_products_of_precisions_and_imputing_from_one(rng):
    (f, *_), (g, *_) = (random_gaussian(rng, "LowRank.inverse", 7, form="natural") for _ in "fg")
    product, mask = f * g, np.arange(7) % 3 == 0
    assert kind_of(product.precision) == "LowRank"
    assert_close(dense_of(product.precision), dense_of(f.precision) + dense_of(g.precision))
    filled = f.impute(np.ones(7), mask)
    mean, covariance = oracles.condition(*oracles.moments_of(f), np.flatnonzero(mask), 1.0)
    assert_all_close({"rest": filled.marginal(np.flatnonzero(~mask))}, {"rest": (mean, covariance)})
    assert kind_of(filled.covariance) == "LowRankPosterior"
    assert (filled.variance[mask] == 0).all() and (
        filled.sample(jax.random.key(0))[mask] == 1
    ).all()


def test_compress_keeps_the_strongest_directions_and_the_diagonal(rng):
    diag, factor = 10 ** rng.uniform(-2, 2, 7), rng.normal(size=(7, 4))
    matrix = gj.LowRank(diag, factor)
    kept = factor @ np.linalg.svd(factor / np.sqrt(diag)[:, None])[2][:2].T
    right = kept @ kept.T + np.diag(np.diag(dense_of(matrix) - kept @ kept.T))
    results = {"two": matrix.compress(2), "inverse": matrix.inverse().compress(2)}
    results |= {"none": matrix.compress(0), "all": matrix.compress(9)}
    expected = {"two": right, "inverse": np.linalg.inv(right), "all": dense_of(matrix)}
    assert_all_close(results, expected | {"none": np.diag(matrix.diagonal())})
    assert results["two"].factor.shape == (7, 2)
    # With no diagonal term, the directions are those of the correlation matrix.
    dense = dense_of(matrix)
    values, vectors = np.linalg.eigh(dense / np.sqrt(np.outer(*[np.diag(dense)] * 2)))
    column = np.sqrt(values[-1] * np.diag(dense)) * vectors[:, -1]
    assert_close(np.abs(gj.Dense(dense).compress(1).factor[:, 0]), np.abs(column))


def test_compress_has_derivatives_unless_it_cuts_a_tie(rng):
    def compressed(factor, rank=2):
        return gj.LowRank(1.0, factor).compress(rank).to_dense()

    factor, direction = np.eye(6, 4) * [3, 3, 1, 1], rng.normal(size=(6, 4))
    assert_derivatives(compressed, (factor,), (direction,))
    assert np.isnan(jax.jvp(lambda x: compressed(x, 1), (factor,), (direction,))[1]).any()


@pytest.mark.usefixtures("as_users_run")
@pytest.mark.slow
def test_compressing_to_a_rank_that_holds_all_that_was_observed_changes_nothing(rng):
    sensors = gj.LinearGaussian(rng.normal(size=(3, 40)), gj.Diagonal([1e-4, 1.0, 10.0]))
    whole = short = gj.MomentGaussian(0.0, gj.LowRank(1.0, rng.normal(size=(40, 5))))
    for y in sensors(rng.normal(size=40)).sample(jax.random.key(0), 3):
        whole, short = (sensors.update(each, y).posterior for each in (whole, short))
        short = gj.MomentGaussian(short.mean, short.covariance.compress(3))
    assert short.covariance.precision.factor.shape == (40, 3)
    assert_all_close({"g": short}, {"g": oracles.moments_of(whole)}, 1e-5)
    seen = [each.affine(sensors.matrix).variance for each in (short, whole)]
    np.testing.assert_allclose(*seen, rtol=1e-3)


@pytest.mark.usefixtures("as_users_run")
@pytest.mark.slow
def test_fifty_updates_in_a_hundred_thousand_dimensions():
    d, keys = 100_000, jax.random.split(jax.random.key(0), 51)
    prior = gj.MomentGaussian(0.0, gj.LowRank(1.0, jax.random.normal(keys[50], (d, 8))))

    def step(g, key):
        sensors = gj.LinearGaussian(jax.random.normal(key, (20, d)), 1.0)
        g, evidence = sensors.update(g, 1.0)
        return gj.MomentGaussian(g.mean, g.covariance.compress(20)), evidence

    def run(prior):
        g, evidences = jax.lax.scan(step, step(prior, keys[0])[0], keys[1:50])
        return g.variance, evidences

    compiled = jax.jit(run).lower(prior).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 500e6
    variances, evidences = compiled(prior)
    assert np.isfinite(evidences).all() and ((variances > 0) & (variances < prior.variance)).all()


def test_axes_and_distances_of_factors_with_no_diagonal(rng):
    u, v = rng.normal(size=(2, 9, 3)), rng.normal(size=(9, 2))
    p, q = (gj.MomentGaussian(0, gj.LowRank(None, each)) for each in (u, v))
    assert isinstance(p.covariance, gj.LowRank) and p.covariance.diag is None
    nuclear = np.linalg.svd(u.mT @ v, compute_uv=False).sum(-1)
    assert_close(p.wasserstein2_squared(q), (u**2).sum((1, 2)) + (v**2).sum() - 2 * nuclear)
    # The last two lie beyond the rank.
    variances, axes = map(np.asarray, p.principal_axes(5))
    assert_close(variances, np.linalg.eigvalsh(u @ u.mT)[:, :-6:-1])
    assert_close(axes * variances[:, None] @ axes.mT, u @ u.mT)
    assert_close(axes.mT @ axes, np.stack([np.eye(5)] * 2))
    assert np.isnan(p.log_prob(np.zeros(9))).all()


@pytest.mark.slow
def test_their_derivatives(rng):
    def function(u, v):
        p, q = (gj.MomentGaussian(0, gj.LowRank(None, each)) for each in (u, v))
        variances, axes = p.principal_axes(2)
        return p.wasserstein2_squared(q), variances, axes**2

    point, direction = ([rng.normal(size=(7, r)) for r in (3, 2)] for _ in range(2))
    assert_derivatives(function, point, direction)


@pytest.mark.parametrize("form", oracles.FORMS)
@pytest.mark.slow
def test_no_call_on_a_posterior_makes_a_square_array(form):
    def calls(prior, x):
        sensors, diagonal = gj.LinearGaussian(x[None], 1.0), gj.MomentGaussian(x, 2.0)
        g = sensors.update(prior, 1.0).posterior
        results = [sensors.update(g, 1.0), g.covariance.compress(0), g.stddev, g.log_prob(x, x > 0)]
        results += [g.sample(jax.random.key(0)), g.whiten(x), g.precision.diagonal(), g.entropy()]
        results += [g.marginal(slice(5, None)), g.condition(0, 1.0), g.impute(x, x > 0)]
        results += [g.product(diagonal), prior.product(diagonal), g.add_independent(prior)]
        return [*results, g.kl_divergence(prior), prior.kl_divergence(g), g.kl_divergence(g)]

    prior = gaussian_of("LowRank", form=form)
    assert largest_array(calls, prior, np.ones(DIM, np.float32)) < 100 * DIM


@pytest.mark.slow
def test_nor_does_one_on_a_precision_a_bare_factor_or_blocks():
    def calls(f, x):
        tall = gj.MomentGaussian(0.0, jnp.eye(2)).affine(jnp.stack([x, x**2], -1))
        results = [f * f, f.impute(x, x > 0), f.product(gj.MomentGaussian(x, 2.0)), tall.variance]
        results += [tall.principal_axes(1), tall.wasserstein2_squared(tall.affine(2.0))]
        results += [tall.sample(jax.random.key(0)), tall.kl_divergence(f), tall.log_prob(x)]
        blocks = gj.BlockDiagonal(jnp.eye(3), gj.Isotropic(x[0], DIM - 3))
        g = gj.MomentGaussian(x, blocks)
        results += [g.log_prob(x, x > 0), g.sample(jax.random.key(0)), g.condition(1, 0.0)]
        return [*results, g.kl_divergence(g), g.kl_divergence(f), f.kl_divergence(g), g.stddev]

    f = gaussian_of("LowRank.inverse", form="natural")
    assert largest_array(calls, f, np.ones(DIM, np.float32)) < 100 * DIM
