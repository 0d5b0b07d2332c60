"""A Gaussian process with 40 outputs, whose covariance over years and outputs is a `Kronecker`.

The data are births per woman in 40 countries, 1960 to 2011 (World Bank, as shipped with
statsmodels). A third of the years are held out.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from statsmodels.datasets import fertility

import gaussjax as gj
import gaussjax.plot

table = fertility.load_pandas().data.set_index("Country Name").loc[:, "1960":"2011"].dropna()
table = table.iloc[:: len(table) // 40][:40].T
# The years that are seen come first, so that they are a slice of whole rows.
years = np.array(sorted(range(1960, 2012), key=lambda year: year % 3 == 0))
rates, seen = table.loc[years.astype(str)].to_numpy(), int((years % 3 != 0).sum())
level, outputs = rates[:seen].mean(0), rates.shape[1]


def process(params, times):
    """Each country is a mix of three shared trends and one of its own, seen with noise."""
    lags = jnp.abs(times[:, None] - times) / jnp.exp(params["log length"])
    kernel = (1 + lags) * jnp.exp(-lags)
    covariance = gj.Kronecker(kernel, params["countries"], jnp.exp(params["log noise"]))
    return gj.MomentGaussian(np.tile(level, len(times)), covariance)


def loss(params):
    return -process(params, years[:seen]).log_prob(rates[:seen].ravel()) / rates[:seen].size


@jax.jit
def predict(params):
    return process(params, years).condition(slice(seen * outputs), rates[:seen].ravel())


start = {
    "log length": 1.0,
    "log noise": -4.0,
    "countries": gj.LowRank(0.3, 0.3 * jax.random.normal(jax.random.key(0), (outputs, 3))),
}
params, losses = gj.fit(loss, start, optax.adam(0.03), steps=150)
forecast = predict(params)

# The textbook answer, from the whole 2080 x 2080 covariance in float64.
joint, cut = process(params, years).covariance, seen * outputs
whole = np.kron(np.asarray(joint.a, float), np.asarray(joint.b, float))
whole += float(joint.shift) * np.eye(joint.dim)
gain = np.linalg.solve(whole[:cut, :cut], whole[:cut, cut:]).T
mean = np.tile(level, len(years) - seen) + gain @ (rates[:seen] - level).ravel()
error = np.sqrt(np.mean((forecast.mean - rates[seen:].ravel()) ** 2))
print(f"loss for each value: {losses[0]:.2f} before learning, {losses[-1]:.2f} after")
print(f"root mean square error in the held-out years: {error:.4f} births per woman")
print(f"largest difference from the dense answer: {np.abs(forecast.mean - mean).max():.1e}")

figure, ax = plt.subplots(figsize=(9, 5), layout="constrained")
for j in range(0, outputs, 8):
    own = forecast.marginal(slice(j, None, outputs))
    gj.plot.band(own, years[seen:], ax=ax, color=f"C{j // 8}", label=table.columns[j])
    ax.scatter(years[seen:], rates[seen:, j], s=10, color=f"C{j // 8}")
ax.set(xlabel="year", ylabel="births per woman", title="95% predictions, and held-out values")
ax.legend()
figure.savefig("multi_output_process.png", dpi=120)
print("Saved multi_output_process.png")

assert losses[-1] < losses[0] and error < 0.05
assert np.allclose(forecast.mean, mean, rtol=0, atol=2e-3)
