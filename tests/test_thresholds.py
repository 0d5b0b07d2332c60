"""Inputs on each side of the thresholds that other tests meet from one side only."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gaussjax as gj

pytestmark = pytest.mark.usefixtures("as_users_run")
EPS = float(np.finfo(np.float32).eps)


def centred(covariance):
    return gj.MomentGaussian(0.0, covariance, validate=False)


def test_asymmetry_is_averaged_below_its_threshold_and_nan_above():
    gaps = 2.0 ** np.array([-20, -11, -9, -1])
    matrices = np.eye(2) + 0.5 * np.eye(2)[::-1] + gaps[:, None, None] * np.eye(2, k=1)
    right = np.where(gaps < 2**-10, np.log(1 - (0.5 + gaps / 2) ** 2), np.nan)
    assert_allclose(gj.Dense(matrices).logdet(), right, rtol=1e-5)


def test_a_root_drops_or_mends_only_rounding():
    """The correlation of two coordinates passes through 1."""
    excess = EPS * np.array([-1e4, -16, -2, 0, 2, 32, 1e3, 1e6])
    matrices = np.float32(1 + excess[:, None, None] * np.eye(2)[::-1])
    rebuilt = jax.jit(lambda matrix: centred(matrix).factorize().covariance_matrix)(matrices)
    assert_allclose(rebuilt[:-2], matrices[:-2], atol=128 * EPS)
    assert np.isnan(rebuilt[-2:]).all()


def test_a_conditional_variance_is_moved_only_by_rounding():
    correlations = np.float32([0.5, 0.9, 1 - 1e-4, 1, 1 + 4 * EPS, 1.001])
    matrices = np.eye(2) + correlations[:, None, None] * np.eye(2)[::-1]
    variances = np.asarray(centred(matrices).condition(0, 0.0).variance)[:, 0]
    assert_allclose(variances[:-1], 1 - correlations[:-1].astype(float) ** 2, atol=10 * EPS)
    assert (variances[:-1] >= 0).all() and np.isnan(variances[-1])


def test_the_series_of_a_small_divergence_meets_the_logarithm():
    changes = np.geomspace(1e-6, 0.9, 300)
    ratios = np.float32(1 + np.concatenate([changes, -changes]))
    right = (ratios - 1.0 - np.log1p(ratios.astype(float) - 1)) / 2
    actual = centred(gj.Diagonal(ratios[:, None])).kl_divergence(centred(1.0))
    assert_allclose(actual, right, rtol=1e-5)


def test_exact_rows_are_right_or_refused_as_they_close_in():
    gaps = np.float32(2.0 ** np.array([-2, -10, -17, -21, -23, -np.inf]))
    matrices = np.float32([[1, 1], [1, 1]]) + gaps[:, None, None] * np.float32([[0, 0], [0, 1]])
    model = gj.LinearGaussian(matrices, 0.0, validate=False)
    evidence = model.update(centred(gj.Cholesky(np.eye(2))), 0.0).log_evidence
    errors = np.abs(evidence[:3] + np.log(2 * np.pi * gaps[:3]))
    assert (errors < 4 * EPS / gaps[:3]).all() and np.isnan(evidence[3:]).all()
