"""Cells for rank updates, Bayes' rule and missing data."""

import jax.numpy as jnp
import numpy as np

import gaussjax as gj
from benchmarks import data, textbook
from benchmarks.data import parameters
from benchmarks.harness import US, Cell
from benchmarks.peers import tfp


def cholesky_update(d, k):
    """Refactorising is given the matrix, and the others its factor."""
    matrix = data.covariance((), d)
    contestants = {
        US: lambda v, lower, _: (gj.linalg.cholesky_update(lower, v),),
        "refactorise": lambda v, _, matrix: (jnp.linalg.cholesky(matrix + v @ v.T),),
    }
    if tfp and k == 1:
        contestants["TFP"] = lambda v, lower, _: (tfp.math.cholesky_update(lower, v[:, 0]),)
    inputs = data.normal(d, k) / 8, np.linalg.cholesky(matrix), matrix
    gradients = (False, True) if d <= 2048 else (False,)
    return Cell(f"cholesky_update d={d} k={k}", inputs, contestants, gradients, compared=(0,))


def update(count, d, k):
    """Each side takes and returns the prior's matrix in its own form: ours a factor."""
    batch = data.batch_of(count)
    mean, covariance = parameters("Dense", count, d)
    formula = textbook.update_tall if k > d else textbook.update

    def ours(y, mean, matrix, noise, lower, _):
        prior = gj.MomentGaussian(mean, gj.Cholesky(lower))
        posterior, evidence = gj.LinearGaussian(matrix, gj.Diagonal(noise)).update(prior, y)
        return posterior.mean, posterior.covariance.lower, evidence

    def theirs(y, mean, matrix, noise, _, covariance):
        return formula(mean, covariance, matrix, noise, y)

    def with_loss(function, power):
        """Adds a summary of the matrix that both forms share: its trace."""

        def call(*inputs):
            mean, matrix, evidence = function(*inputs)
            trace = (matrix**2).sum((-2, -1)) if power == 2 else jnp.trace(matrix, 0, -2, -1)
            return mean, trace, evidence

        return call

    inputs = (
        data.normal(*batch, k),
        mean,
        data.normal(*batch, k, d) / np.float32(d**0.5),
        data.variances(*batch, k),
        np.linalg.cholesky(covariance),
        covariance,
    )
    label = f"update n={count} d={d} k={k}"
    yield Cell(label, inputs, {US: ours, "textbook": theirs}, (False,), summary=lambda r: r[::2])
    contestants = {US: with_loss(ours, 2), "textbook": with_loss(theirs, 1)}
    # With a million rows, the textbook's gradient in the prior mean is 15% off its float64 value.
    compared = (0, 2, 3) if k > d else (0, 1, 2, 3)
    yield Cell(label, inputs, contestants, (True,), compared=compared)


def missing(structure, count, d, r=0):
    """One Gaussian, and a different pattern in every row."""
    dense = textbook.low_rank_dense if r else lambda matrix: matrix
    inputs = data.mask(count, d), data.normal(count, d), *parameters(structure, 1, d, r)

    def gaussian(mean, *arrays):
        return gj.MomentGaussian(mean, getattr(gj, structure)(*arrays))

    def impute(mask, x, *arrays):
        result = gaussian(*arrays).impute(x, mask)
        return result.mean, result.variance

    size = f"{structure} n={count} d={d}"
    yield Cell(
        f"masked log_prob {size}",
        inputs,
        {
            US: lambda mask, x, *arrays: gaussian(*arrays).log_prob(x, mask),
            "textbook": lambda mask, x, m, *s: textbook.masked_log_prob(x, m, dense(*s), mask),
        },
    )
    theirs = {"textbook": lambda mask, x, m, *s: textbook.impute(x, m, dense(*s), mask)}
    yield Cell(f"impute {size}", inputs, {US: impute} | theirs)
