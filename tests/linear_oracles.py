"""Textbook Bayes' rule in NumPy float64, and checks of results and gradients against it."""

import jax
import numpy as np
import oracles
from oracles import assert_close


def update(mean, covariance, matrix, noise, y, mask=None):
    """The posterior's mean and covariance, and the log evidence."""
    if mask is not None:
        matrix, noise, y = matrix[mask], noise[mask][:, mask], y[mask]
    spread = matrix @ covariance @ matrix.mT + noise
    gain = np.linalg.solve(spread, matrix @ covariance).mT
    expected = (matrix @ mean[..., None])[..., 0]
    return (
        mean + (gain @ (y - expected)[..., None])[..., 0],
        covariance - gain @ matrix @ covariance,
        oracles.log_prob(y, expected, spread),
    )


def flat_update(matrix, noise, y):
    """`update` with no prior, from the bordered system, which allows singular noise."""
    k, d = matrix.shape
    system = np.block([[noise, matrix], [matrix.T, np.zeros((d, d))]])
    inverse = np.linalg.inv(system)
    terms = y @ inverse[:k, :k] @ y + oracles.logdet(system) + (k - d) * np.log(2 * np.pi)
    return inverse[k:, :k] @ y, -inverse[k:, k:], -terms / 2


def moments(gaussian):
    return gaussian.mean, gaussian.covariance_matrix


def summary(result):
    """An `Update`, as `update` gives it."""
    return *moments(result.posterior), result.log_evidence


def kind_of(structure):
    inner = getattr(structure, "inner", None)
    return type(structure).__name__ if inner is None else f"{type(inner).__name__}.inverse"


def assert_all_close(actual, expected, tolerance=1e-9):
    for one, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_close(one, other, tolerance)


def assert_same_function(rng, function, oracle, *cases):
    """Values agree, and the gradient in each argument agrees with the oracle's differences.

    Each case is a tuple of arguments. Zeros and NaN in them are not moved, so that ranks are kept.
    """
    weights = [rng.normal(size=np.shape(part)) for part in oracle(*cases[0])]

    def score(parts):
        return sum((part * weight).sum() for part, weight in zip(parts, weights, strict=True))

    def scored(arguments):
        parts = function(*arguments)
        return score(parts), parts

    differentiate = jax.jit(jax.grad(scored, has_aux=True))
    for arguments in cases:
        gradients, actual = differentiate(arguments)
        assert_all_close(actual, oracle(*arguments))
        for i, (argument, gradient) in enumerate(zip(arguments, gradients, strict=True)):
            direction = rng.normal(size=argument.shape) * np.nan_to_num(argument)
            above, below = (
                score(oracle(*arguments[:i], argument + step * direction, *arguments[i + 1 :]))
                for step in (1e-6, -1e-6)
            )
            assert_close((gradient * direction).sum(), (above - below) / 2e-6, 1e-6)


def shapes_in(jaxpr):
    """The shape of every array that a jaxpr makes, in nested jaxprs too."""
    for equation in jaxpr.eqns:
        yield from (getattr(variable.aval, "shape", ()) for variable in equation.outvars)
        for value in jax.tree.leaves(list(equation.params.values())):
            if hasattr(inner := getattr(value, "jaxpr", value), "eqns"):
                yield from shapes_in(inner)


def assert_nothing_square(size, function, *arguments):
    shapes = set(shapes_in(jax.make_jaxpr(function)(*arguments).jaxpr))
    assert any(size in shape for shape in shapes)
    assert not [shape for shape in shapes if sum(length >= size for length in shape) > 1]
