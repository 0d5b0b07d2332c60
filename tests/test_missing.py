"""Masks that are traced and differ by row, against deleting the missing entries."""

import jax
import jax.numpy as jnp
import linear_oracles as textbook
import numpy as np
import oracles
import pytest
from linear_oracles import assert_all_close, assert_same_function, kind_of, moments, summary
from oracles import random_gaussian, random_structure

import gaussjax as gj

MASKS = np.array([[1, 1, 1, 1], [0, 1, 1, 0], [1, 0, 0, 0], [1, 1, 0, 1], [0, 0, 0, 0]], bool)


def by_row(function, *arrays):
    results = (function(*row) for row in zip(*arrays, strict=True))
    return [np.stack(parts) for parts in zip(*results, strict=True)]


def impute(mean, covariance, x, mask):
    """The full-size mean and covariance, and the densities of the seen and of the hidden."""
    seen, hidden = np.flatnonzero(mask), np.flatnonzero(~mask)
    rest = oracles.condition(mean, covariance, seen, x[seen])
    filled, spread = x.copy(), np.zeros_like(covariance)
    filled[hidden], spread[np.ix_(hidden, hidden)] = rest
    density = oracles.log_prob(x[seen], mean[seen], oracles.block(covariance, seen, seen))
    return filled, spread, density, oracles.log_prob(x[hidden], *rest)


# The other kinds are below, with their gradients.
@pytest.mark.parametrize(
    "kind", ["Diagonal", "Dense.inverse", "Cholesky.inverse", "LowRank.inverse"]
)
@pytest.mark.slow
def test_log_prob_and_impute(rng, kind):
    form = "natural" if kind in ("Dense.inverse", "Diagonal") else "moment"
    gaussian, mean, covariance = random_gaussian(rng, kind, 4, form=form)
    x = rng.normal(size=MASKS.shape)

    @jax.jit
    def run(gaussian, mask):
        holed = jnp.where(mask, x, jnp.nan)
        filled = gaussian.impute(holed, mask)
        return filled, (*moments(filled), gaussian.log_prob(holed, mask), filled.log_prob(x, ~mask))

    filled, actual = run(gaussian, MASKS)
    assert_all_close(actual, by_row(lambda x, mask: impute(mean, covariance, x, mask), x, MASKS))
    assert kind_of(filled.covariance) == kind or "inverse" in kind


# Each builds a structure and its matrix from a positive vector and a triangular array.
BUILDERS = {
    "Dense": (lambda v, r: r @ r.T, lambda v, r: r @ r.T),
    "Cholesky": (lambda v, r: gj.Cholesky(r), lambda v, r: r @ r.T),
    "LowRank": (
        lambda v, r: gj.LowRank(v, r[:, :2]),
        lambda v, r: np.diag(v) + r[:, :2] @ r[:, :2].T,
    ),
}


@pytest.mark.parametrize("kind", BUILDERS)
def test_nan_under_the_mask_reaches_no_gradient(rng, kind):
    structure, dense = BUILDERS[kind]

    def function(mean, variances, root, x):
        gaussian = gj.MomentGaussian(mean, structure(variances, root))
        filled = gaussian.impute(x, MASKS)
        assert kind_of(filled.covariance) == kind
        return *moments(filled), gaussian.log_prob(x, MASKS)

    def oracle(mean, variances, root, x):
        return by_row(lambda x, mask: impute(mean, dense(variances, root), x, mask)[:3], x, MASKS)

    root = np.tril(rng.normal(size=(4, 4)), -1) + 2 * np.eye(4)
    x = np.where(MASKS, rng.normal(size=MASKS.shape), np.nan)
    assert_same_function(rng, function, oracle, (rng.normal(size=4), rng.uniform(1, 2, 4), root, x))


@pytest.mark.parametrize(
    ("form", "prior_kind", "noise_kind", "d"),
    [
        ("moment", "Dense", "Dense", 3),
        ("moment", "Diagonal", "Diagonal", 5),
        ("moment", "Cholesky", "LowRank", 1),
        ("natural", "Dense.inverse", "Dense.inverse", 3),
    ],
)
@pytest.mark.slow
def test_update_with_a_mask_for_each_row(rng, form, prior_kind, noise_kind, d):
    prior, mean, covariance = random_gaussian(rng, prior_kind, d, form=form)
    noise, dense = random_structure(rng, noise_kind, 4)
    matrix, y = rng.normal(size=(4, d)), np.where(MASKS, rng.normal(size=MASKS.shape), np.nan)
    x = rng.normal(size=d)

    @jax.jit
    def run(prior, noise, mask):
        model = gj.LinearGaussian(matrix, noise, 2.0)
        return *summary(model.update(prior, y, mask)), model.likelihood(y, mask).log_potential(x)

    def oracle(y, mask):
        likelihood = oracles.log_prob(y[mask] - 2, matrix[mask] @ x, dense[mask][:, mask])
        return *textbook.update(mean, covariance, matrix, dense, y - 2, mask), likelihood

    assert_all_close(run(prior, noise, MASKS), by_row(oracle, y, MASKS))


@pytest.mark.parametrize("form", ["moment", "natural"])
def test_missing_rows_of_the_model_may_be_nan_too(rng, form):
    mask = MASKS[3]

    def function(mean, matrix, variances, offset, y):
        model = gj.LinearGaussian(matrix, gj.Diagonal(variances), offset)
        prior = (gj.MomentGaussian if form == "moment" else gj.NaturalGaussian)(mean, np.eye(3))
        return summary(model.update(prior, y, mask))

    def oracle(mean, matrix, variances, offset, y):
        return textbook.update(mean, np.eye(3), matrix, np.diag(variances), y - offset, mask)

    rows = rng.normal(size=(4, 3)), *rng.uniform(1, 2, (3, 4))
    for each in rows:
        each[~mask] = np.nan
    assert_same_function(rng, function, oracle, (rng.normal(size=3), *rows))


@pytest.mark.parametrize("rank", [None, 2])
def test_masks_keep_the_cost_of_a_structure(rank):
    def loss(diag, factor, x):
        gaussian = gj.MomentGaussian(0.0, gj.LowRank(diag, factor) if rank else gj.Diagonal(diag))
        filled = gaussian.impute(x, x > 0)
        return (gaussian.log_prob(x, x > 0) + (filled.mean + filled.variance).sum(-1)).sum()

    arguments = np.ones(501), np.ones((501, 2)), np.ones((3, 501))
    textbook.assert_nothing_square(501, jax.grad(loss, (0, 1, 2)), *arguments)
