"""Stream data through the last layer of a network, with an exact posterior on its weights.

The data are the incomes and food expenditures of 235 Belgian households (Engel, 1857, by way of
Koenker and Bassett, as shipped with statsmodels).
"""

import jax
import matplotlib.pyplot as plt
import numpy as np
from statsmodels.datasets import engel

import gaussjax as gj
import gaussjax.plot

WIDTH, BATCH, NOISE = 32, 5, 0.02
data = np.log(engel.load_pandas().data[["income", "foodexp"]].to_numpy())
x, y = (data - data.mean(0)).T
grid = np.linspace(-2, 2.5, 200)

# A frozen hidden layer. The body of any trained network can take its place.
weights, biases = 2 * np.random.default_rng(0).normal(size=(2, WIDTH))


def features(x):
    return np.tanh(x[:, None] * weights + biases) / np.sqrt(WIDTH)


def step(belief, batch):
    posterior, log_evidence = gj.LinearGaussian(batch[0], NOISE).update(belief, batch[1])
    return posterior, (posterior, log_evidence)


# The carry of a scan must keep one structure, and `update` keeps `Cholesky`.
prior = gj.MomentGaussian(np.zeros(WIDTH), gj.Cholesky(np.eye(WIDTH)))
batches = features(x).reshape(-1, BATCH, WIDTH), y.reshape(-1, BATCH)
posterior, (history, log_evidences) = jax.lax.scan(step, prior, batches)

# All the rows at once, by the textbook formulas.
spread = features(x) @ features(x).T + NOISE * np.eye(len(x))
solved = np.linalg.solve(spread, y)
exact_evidence = -(y @ solved + np.linalg.slogdet(2 * np.pi * spread)[1]) / 2
gap = np.abs(posterior.mean - features(x).T @ solved).max()
print(f"log evidence: {log_evidences.sum():.3f} streamed, {exact_evidence:.3f} in closed form")
print(f"largest difference in a mean weight: {gap:.1e}")

figure, axes = plt.subplots(1, 3, figsize=(12, 3.6), sharey=True, layout="constrained")
readout = gj.LinearGaussian(features(grid), NOISE)
for ax, steps in zip(axes, (1, 6, len(log_evidences)), strict=True):
    seen = steps * BATCH
    gj.plot.band(readout.marginal(history[steps - 1]), grid, ax=ax)
    ax.scatter(x[:seen], y[:seen], s=8, color="0.3")
    ax.set(title=f"95% predictions after {seen} households", xlabel="log income, centred")
axes[0].set_ylabel("log food expenditure, centred")
figure.savefig("bayesian_last_layer.png", dpi=120)
print("Saved bayesian_last_layer.png")

assert gap < 1e-3 and abs(log_evidences.sum() - exact_evidence) < 1e-2
