"""`from_samples` of data and weights that float32 cannot hold."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gaussjax as gj

pytestmark = pytest.mark.usefixtures("as_users_run")
NOISE = np.random.default_rng(0).normal(size=(100, 2))
COUNTS = np.int64(10 * NOISE)


def assert_moments(gaussian, mean, covariance):
    assert gaussian.dtype == np.float32
    np.testing.assert_allclose(gaussian.mean, mean, rtol=2e-7, atol=1e-6)
    np.testing.assert_allclose(gaussian.covariance_matrix, covariance, atol=2e-5 * covariance.max())


@pytest.mark.parametrize(
    ("offset", "spread", "convert"),
    [
        (1e9, NOISE, np.asarray),
        (1e9, NOISE / 100, np.ndarray.tolist),
        (1e9, NOISE, lambda x: pytest.importorskip("pandas").DataFrame(x)),
        (0, NOISE, np.asarray),
        (2 * 10**9, COUNTS, np.int32),
        (2 * 10**9, COUNTS, jnp.int32),
        (17 * 10**17, COUNTS, np.asarray),
    ],
)
def test_data_are_centred_before_they_are_narrowed(offset, spread, convert):
    fitted = gj.MomentGaussian.from_samples(convert(offset + spread), ddof=1)
    assert_moments(fitted, offset + spread.mean(0), np.cov(spread.T))


def test_traced_weights_may_pick_any_cluster():
    x = np.vstack([NOISE + 1e9, NOISE - 3, np.full((1, 2), np.nan)])
    weights = np.float32(np.repeat(np.eye(2, 3), [100, 100, 1], 1))
    fitted = jax.jit(lambda weights: gj.MomentGaussian.from_samples(x, weights))(weights)
    covariance = np.cov(NOISE.T, ddof=0)
    assert_moments(fitted[0], 1e9 + NOISE.mean(0), covariance)
    assert_moments(fitted[1], NOISE.mean(0) - 3, covariance)


@pytest.mark.parametrize(
    ("scale", "ddof", "convert"),
    [
        (1e-60, 0, np.asarray),
        (1e60, 1, np.asarray),
        (1 + 1e-9, 1, np.asarray),
        (1e39, 1, jnp.float32),
    ],
)
def test_weights_of_any_size(scale, ddof, convert):
    shares = np.arange(100) / 4950
    fitted = gj.MomentGaussian.from_samples(1e9 + NOISE, convert(scale * shares), ddof=ddof)
    covariance = np.cov(NOISE.T, ddof=0, aweights=shares) * scale / (scale - ddof)
    assert_moments(fitted, 1e9 + shares @ NOISE, covariance)


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1, -1e-60], "non-negative"), ([1, np.inf], "finite"), ([0, 0], "must exceed")],
)
def test_bad_weights_are_still_refused(weights, message):
    with pytest.raises(ValueError, match=message):
        gj.MomentGaussian.from_samples(np.eye(2), weights)
