"""`update` with no prior: least squares, its covariance, and what it refuses to guess."""

import jax
import linear_oracles as textbook
import numpy as np
import pytest
from linear_oracles import assert_all_close, assert_same_function, kind_of, summary
from oracles import random_structure

import gaussjax as gj

# Certified by NIST's Statistical Reference Datasets: each coefficient and its standard deviation.
LONGLEY = np.array(
    [
        [-3482258.63459582, 890420.383607373],
        [15.0618722713733, 84.9149257747669],
        [-0.358191792925910e-01, 0.334910077722432e-01],
        [-2.02022980381683, 0.488399681651699],
        [-1.03322686717359, 0.214274163161675],
        [-0.511041056535807e-01, 0.226073200069370],
        [1829.15146461355, 455.478499142212],
    ]
)


@jax.jit
def regress(design, y, variance=1.0):
    posterior, evidence = gj.LinearGaussian(design, variance).update(None, y)
    return posterior.mean, posterior.stddev, evidence


def test_longley_to_ten_digits():
    data = pytest.importorskip("statsmodels.datasets.longley").load_pandas()
    design, y = np.column_stack([np.ones(16), data.exog]), data.endog.to_numpy()
    residual = y - design @ np.asarray(regress(design, y)[0])
    actual = regress(design, y, float(residual @ residual) / 9)[:2]
    np.testing.assert_allclose(np.transpose(actual), LONGLEY, rtol=1e-10)


@pytest.mark.parametrize(
    ("x", "degree", "spread"),
    [(np.arange(21.0), 5, 0), (np.arange(21.0), 5, 1e7), (np.linspace(-8.8, -3.1, 82), 10, 1e-3)],
)
def test_polynomial_designs_are_as_accurate_as_householder(rng, x, degree, spread):
    mpmath = pytest.importorskip("mpmath")
    design = np.vander(x, degree + 1, increasing=True)
    ys = design.sum(-1) + spread * rng.normal(size=len(x))
    with mpmath.workdps(80):
        exact = mpmath.lu_solve(mpmath.matrix(design), mpmath.matrix(ys))
    exact = np.array(exact.tolist(), float)[:, 0]

    def error(solve):
        # The order of the rows changes only the rounding, so the median is a steady measure.
        orders = [np.random.default_rng(seed).permutation(len(x)) for seed in range(15)]
        return np.median([np.abs(solve(design[i], ys[i]) / exact - 1).max() for i in orders])

    def householder(design, y):
        q, r = np.linalg.qr(design)
        return np.linalg.solve(r, q.T @ y)

    assert error(lambda design, y: regress(design, y)[0]) < 10 * error(householder)


@pytest.mark.parametrize(("kind", "k", "d"), [("Dense", 3, 3), ("LowRank", 40, 20)])
def test_generalised_least_squares_for_a_batch_of_y(rng, kind, k, d):
    noise, dense = random_structure(rng, kind, k)
    matrix, ys = rng.normal(size=(k, d)), rng.normal(size=(2, k))
    model = gj.LinearGaussian(matrix, noise, validate=False)
    update, actual = jax.jit(lambda: (u := model.update(None, ys), summary(u)))()
    for i, y in enumerate(ys):
        assert_all_close([part[i] for part in actual], textbook.flat_update(matrix, dense, y))
    assert kind_of(update.posterior.covariance) == "Cholesky.inverse"
    assert update.posterior.covariance.batch_shape == ()


def test_gradients_with_missing_and_exact_rows(rng):
    mask = np.arange(8) != 2

    def function(matrix, variances, y):
        return summary(gj.LinearGaussian(matrix, gj.Diagonal(variances)).update(None, y, mask))

    def oracle(matrix, variances, y):
        return textbook.flat_update(matrix[mask], np.diag(variances[mask]), y[mask])

    variances, y = rng.uniform(1, 2, 8), np.where(mask, rng.normal(size=8), np.nan)
    matrix, is_noisy = rng.normal(size=(8, 3)), np.arange(8) % 4 != 1
    selecting = np.where(is_noisy[:, None], matrix, np.eye(3)[np.arange(8) % 3])
    cases = (matrix, variances), (matrix, is_noisy * variances), (selecting, is_noisy * variances)
    assert_same_function(rng, function, oracle, *((*case, y) for case in cases))


def test_zero_noise_solves_a_square_system_and_refuses_a_taller_one(rng):
    matrix, x = rng.normal(size=(4, 3)), rng.normal(size=3)
    model = gj.LinearGaussian(matrix, 0.0, validate=False)
    masks = np.array([[True, False, True, True], [True] * 4])
    mean, covariance, evidence = jax.jit(lambda: summary(model.update(None, matrix @ x, masks)))()
    jacobian = -np.linalg.slogdet(matrix[masks[0]])[1]
    assert_all_close((mean[0], covariance[0], evidence[0]), (x, np.zeros((3, 3)), jacobian))
    assert np.isnan(mean[1]).all()


def test_unidentified_coefficients_are_nan(rng):
    designs = rng.normal(size=(6, 300, 4))
    designs[1] *= [1e-8, 1, 1e8, 1]
    designs[2, :, 1] = 0
    designs[3, :, 3] = designs[3, :, 0]
    designs[4, :, 2] = 0.1 * designs[4, :, 0] - 7 * designs[4, :, 1]
    # An intercept beside a dummy for every level.
    designs[5] = np.column_stack([np.ones(300), np.eye(3)[rng.integers(3, size=300)]])
    y = rng.normal(size=300).astype(np.float32)
    parts = regress(designs.astype(np.float32), y)
    for part in parts:
        assert part.dtype == np.float32
        assert np.isfinite(part[:2]).all() and np.isnan(part[2:]).all()
    expected = np.linalg.lstsq(designs[1] / [1e-8, 1, 1e8, 1], y)[0] / [1e-8, 1, 1e8, 1]
    np.testing.assert_allclose(parts[0][1], expected, rtol=1e-4)


def test_fewer_rows_than_unknowns_are_nan(rng):
    for part in regress(rng.normal(size=(20, 2, 3)), np.ones(2)):
        assert np.isnan(part).all()


@pytest.mark.parametrize("collinearity", [0, 1e7])
@pytest.mark.slow
def test_large_design_with_and_without_the_normal_equations(rng, collinearity):
    """Columns that are nearly equal would lose every digit to the normal equations."""
    matrix = rng.normal(size=(12_000, 3)) + collinearity * rng.normal(size=(12_000, 1))
    y, stddev = matrix @ [1, -2, 1] + rng.normal(size=12_000), rng.uniform(0.5, 2, 12_000)

    def summary(scale):
        model = gj.LinearGaussian(matrix, gj.Diagonal(scale * stddev**2))
        posterior, evidence = model.update(gj.MomentGaussian(np.zeros(3), 4), y)
        return evidence, (posterior.mean, posterior.variance)

    basis, upper = np.linalg.qr(np.vstack([matrix / stddev[:, None], np.eye(3) / 2]))
    targets = np.append(y / stddev, np.zeros(3))
    residuals = targets - basis @ (basis.T @ targets)
    logdet = np.log(2 * np.pi * stddev**2).sum() + np.log(4 * np.diag(upper) ** 2).sum()

    (evidence, (mean, variance)), slope = jax.jit(jax.value_and_grad(summary, has_aux=True))(1.0)
    np.testing.assert_allclose(evidence, -(residuals @ residuals + logdet) / 2, rtol=1e-7)
    np.testing.assert_allclose(mean, np.linalg.solve(upper, basis.T @ targets), rtol=1e-7)
    np.testing.assert_allclose(variance, (np.linalg.inv(upper) ** 2).sum(1), rtol=1e-7)
    # Scaling the noise: each row gives its squared residual and its leverage, less one.
    expected_slope = (residuals**2 + (basis**2).sum(1) - 1)[:-3].sum() / 2
    np.testing.assert_allclose(slope, expected_slope, rtol=1e-4)
