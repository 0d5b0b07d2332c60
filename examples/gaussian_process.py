"""Gaussian-process regression, with hyperparameters learnt by differentiating `condition`.

The data are monthly means of atmospheric CO2 at Mauna Loa, 1990 to 2001 (Keeling and Whorf, as
shipped with statsmodels).
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from statsmodels.datasets import co2

import gaussjax as gj
import gaussjax.plot

ppm = co2.load_pandas().data["co2"]["1990":"2001"].resample("MS").mean().to_numpy()
years, seen = np.arange(len(ppm)) / 12, 108
level = ppm[:seen].mean()


def process(logs, times):
    """A slow trend, a yearly cycle, irregularities over months, and noise."""
    cycle, shape, drift, length, noise = jnp.exp(logs)
    lags = times[:, None] - times
    kernel = (
        100 * jnp.exp(-((lags / 20) ** 2) / 2)
        + cycle**2 * jnp.exp(-2 * (jnp.sin(jnp.pi * lags) / shape) ** 2)
        + drift**2 * jnp.exp(-jnp.abs(lags) / length)
    )
    return gj.MomentGaussian(level, gj.Dense(kernel).add_diagonal(noise**2))


def loss(logs):
    """How badly the first three years predict the next six."""
    later = process(logs, years[:seen]).condition(slice(0, 36), ppm[:36])
    return -later.log_prob(ppm[36:seen])


@jax.jit
def predict(logs):
    return process(logs, years).condition(slice(0, seen), ppm[:seen])


logs, losses = gj.fit(loss, np.zeros(5), optax.adam(0.1), steps=100)
forecast = predict(logs)

cycle, shape, drift, length, noise = np.exp(np.asarray(logs, float))
kernel = (
    100 * kernels.RBF(20)
    + cycle**2 * kernels.ExpSineSquared(shape, 1)
    + drift**2 * kernels.Matern(length, nu=0.5)
    + kernels.WhiteKernel(noise**2)
)
reference = GaussianProcessRegressor(kernel, optimizer=None)
reference.fit(years[:seen, None], ppm[:seen] - level)
mean, stddev = reference.predict(years[seen:, None], return_std=True)
print(f"loss: {losses[0]:.1f} before learning, {losses[-1]:.1f} after")
print(f"December 2001, gaussjax:     {forecast.mean[-1]:.2f} +- {forecast.stddev[-1]:.2f} ppm")
print(f"December 2001, scikit-learn: {level + mean[-1]:.2f} +- {stddev[-1]:.2f} ppm")
print(f"December 2001, measured:     {ppm[-1]:.2f} ppm")

figure, ax = plt.subplots(figsize=(9, 4), layout="constrained")
ax.scatter(1990 + years[:seen], ppm[:seen], s=8, color="0.3", label="seen")
ax.scatter(1990 + years[seen:], ppm[seen:], s=8, color="C3", label="held out")
gj.plot.band(forecast, 1990 + years[seen:], ax=ax, color="C0", label="95% forecast")
ax.set(xlabel="year", ylabel="CO2 (ppm)")
ax.legend()
figure.savefig("gaussian_process.png", dpi=120)
print("Saved gaussian_process.png")

assert losses[-1] < losses[0]
assert np.allclose([forecast.mean - level, forecast.stddev], [mean, stddev], rtol=0, atol=0.02)
