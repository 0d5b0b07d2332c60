"""Float32 chains that other filters get wrong. Right values are from mpmath at 60 digits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gaussjax as gj
from gaussjax import StateSpaceModel

pytestmark = pytest.mark.usefixtures("as_users_run")

Y = np.array([[1], [2], [3]], np.float32)
TREND = {"f": [[1, 1], [0, 1]], "h": [[1, 0]], "mean": [0, 0]}


def chain(mean=0, p=1, f=1, q=1, h=1, r=1):
    return StateSpaceModel(
        gj.MomentGaussian(mean, p), gj.LinearGaussian(f, q), gj.LinearGaussian(h, r)
    )


def close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual, expected, rtol=tolerance)


def root_gradient(model, y, mask=None):
    """The value, and its gradient in multipliers on the roots of the two noises."""

    def value(scales):
        transition, observation = (
            gj.LinearGaussian(part.matrix, part(0).affine(scale).covariance)
            for part, scale in zip((model.transition, model.observation), scales, strict=True)
        )
        return StateSpaceModel(model.initial, transition, observation).log_likelihood(y, mask)

    return jax.jit(jax.value_and_grad(value))(jnp.ones(2))


@pytest.mark.parametrize("parallel", [False, True])
def test_scalar_chains(parallel):
    def run(model, y=Y):
        states, value = model.filter(y, parallel=parallel)
        return value, states.mean[0, 0], states.variance[0, 0]

    close(run(chain())[0], -5.231598)
    close(run(chain(p=1e8)), [-13.506877, 1, 1])
    close(run(chain(r=1e-6))[2], 1e-6)
    close(run(chain(r=0))[0], -4.256816)
    close(run(chain(p=1e-12, q=1e-12, r=1e-12), Y * 1e-6)[1], 5e-7)
    close(run(chain(mean=1e4), Y + 1e4)[0], -5.231598)


def test_trend_under_a_vague_prior():
    states, value, _ = chain(**TREND, p=1e6, q=0.01, r=0.01).smooth(Y)
    close(value, -15.368354)
    close(states.variance[0], [0.0088889, 0.0122222], 1e-2)


def test_trend_with_a_known_slope():
    singular = gj.Diagonal([1, 0])
    model = chain(**TREND | {"mean": [0, 1]}, p=singular, q=singular)
    close(model.smooth(Y).states.mean[0], [0.615385, 1])
    value, gradient = root_gradient(model, Y)
    close(value, -4.346983)
    close(gradient, [-0.786982, -1.360947])


def test_correlated_sensors_with_gaps():
    y = np.array([[np.nan, 1], [np.nan, np.nan], [2, 3]], np.float32)
    value, gradient = root_gradient(chain(h=[[1], [1]], r=[[1, 0.5], [0.5, 1]]), y, ~np.isnan(y))
    close(value, -5.058101)
    close(gradient, [0.142012, -0.486686])


def test_coordinates_of_very_different_scales():
    scales = gj.Diagonal([1e6, 1e-6])
    model = chain(p=scales, q=scales, r=scales)
    close(root_gradient(model, Y * np.float32([1e3, 1e-3]))[1], [0.497041, -2.201183])


def test_matrix_gradients_under_a_vague_prior():
    y = np.float32([[1], [2.2], [2.9], [4.3], [5.1]])

    def value(f, h, log):
        """The covariance form, which is accurate at 60 digits."""
        mean, covariance, total = mp.zeros(2, 1), mp.eye(2) * 10**6, 0
        for each in y[:, 0]:
            variance, error = (h * covariance * h.T)[0] + noise, float(each) - (h * mean)[0]
            gain = covariance * h.T / variance
            total -= (error**2 / variance + log(variance)) / 2
            mean = f * (mean + gain * error)
            covariance = f * (covariance - gain * h * covariance) * f.T + mp.eye(2) * noise
        return total

    def at(*x):
        return value(mp.matrix([x[:2], x[2:4]]), mp.matrix([x[4:]]), mp.log)

    mp, noise = pytest.importorskip("mpmath"), float(np.float32(0.01))
    with mp.workdps(60):
        expected = [
            float(mp.diff(at, (1, 1, 0, 1, 1, 0), order)) for order in np.eye(6, dtype=int).tolist()
        ]
    gradient = jax.grad(StateSpaceModel.log_likelihood)(chain(**TREND, p=1e6, q=0.01, r=0.01), y)
    actual = np.concatenate([gradient.transition.matrix.ravel(), gradient.observation.matrix[0]])
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("missing", [False, True])
def test_a_million_steps(rng, missing):
    signal = pytest.importorskip("scipy.signal")
    mlemodel = pytest.importorskip("statsmodels.tsa.statespace.mlemodel")
    f = np.float32([[0.9, 1], [0, 0.5]])
    y = signal.lfilter([1], [1, -0.9], rng.normal(size=(10**6, 1)), axis=0).astype(np.float32)
    mask = rng.uniform(size=y.shape) < 0.9 if missing else None
    states, value = chain(**TREND | {"f": f}, q=0.5, r=0.25).filter(y, mask)
    peer = mlemodel.MLEModel(
        np.where(mask, y, np.nan).astype(float) if missing else y.astype(float), 2
    )
    peer["transition"], peer["design"], peer["selection"] = f.astype(float), [[1, 0]], np.eye(2)
    peer["state_cov"], peer["obs_cov"] = 0.5 * np.eye(2), [[0.25]]
    peer.ssm.initialize_known(np.zeros(2), np.eye(2))
    close(value, peer.ssm.loglike(), 1e-5)
    assert (states.variance > 0).all()


def test_nile():
    flow = pytest.importorskip("statsmodels.datasets.nile").load_pandas().data[["volume"]]

    def local_level(noises):
        return StateSpaceModel(None, *(gj.LinearGaussian(1, noise) for noise in noises))

    close(local_level([1469.1, 15099]).log_likelihood(flow), -632.5456, 1e-6)
    start = gj.Diagonal([1]), gj.Diagonal([1])
    noises, _ = gj.fit(lambda noises: -local_level(noises).log_likelihood(flow), start, steps=200)
    close([noise.diag[0] for noise in noises], [1469.1, 15099], 1e-2)
