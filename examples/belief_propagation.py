"""Belief propagation on a tree, written with the algebra of `NaturalGaussian`.

A made-up survey: seven stations, the measured height difference along each edge, and direct
measurements at three stations. Most factors and early messages have no finite integral.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import gaussjax as gj

NODES, SWEEPS, EDGE_NOISE, DIRECT_NOISE = 7, 6, 0.1, 0.2
edges = np.array([[0, 1], [0, 2], [1, 3], [1, 4], [2, 5], [2, 6]])
rises = np.array([1.0, -0.5, 2.0, 0.3, -1.2, 0.8])
heights = np.array([np.nan, np.nan, np.nan, 13.4, 10.6, np.nan, 9.5])
measured = ~np.isnan(heights)

# Each edge carries a message both ways, and all the messages form one batch.
source, target = np.concatenate([edges, edges[:, ::-1]]).T
opposite = np.roll(np.arange(len(source)), len(edges))


@jax.jit
def propagate(rises, heights):
    difference = gj.LinearGaussian([[-1.0, 1.0]], EDGE_NOISE)
    pairs = difference.likelihood(jnp.concatenate([rises, -rises])[:, None])
    local = gj.LinearGaussian(1.0, DIRECT_NOISE).likelihood(heights[:, None], measured[:, None])

    def beliefs(messages):
        # A product of natural Gaussians is the sum of their parameters.
        return local * jax.tree.map(lambda leaf: jax.ops.segment_sum(leaf, target, NODES), messages)

    def sweep(messages, _):
        cavities = beliefs(messages)[source] / messages[opposite]
        messages = (pairs * cavities.embed(0, 2)).marginal(1)
        return messages, beliefs(messages)

    silence = gj.NaturalGaussian.flat(1).expand(len(source))
    _, history = jax.lax.scan(sweep, silence, length=SWEEPS)
    return history.mean[..., 0], history.stddev[..., 0]


means, stddevs = np.asarray(propagate(rises, heights))

# The exact marginals, from the precision of all the stations together.
incidence = np.eye(NODES)[edges[:, 1]] - np.eye(NODES)[edges[:, 0]]
covariance = np.linalg.inv(incidence.T @ incidence / EDGE_NOISE + np.diag(measured / DIRECT_NOISE))
mean = covariance @ (incidence.T @ rises / EDGE_NOISE + np.nan_to_num(heights) / DIRECT_NOISE)
stddev = np.sqrt(np.diag(covariance))
print("station       propagated              exact")
for i in range(NODES):
    print(f"{i:7}{means[-1, i]:9.4f} +- {stddevs[-1, i]:.4f}{mean[i]:9.4f} +- {stddev[i]:.4f}")

figure, ax = plt.subplots(figsize=(8, 4.5), layout="constrained")
for i, offset in zip((1, 2, SWEEPS - 1), (-0.3, -0.1, 0.1), strict=True):
    ax.errorbar(
        np.arange(NODES) + offset, means[i], 2 * stddevs[i], fmt=".", label=f"sweep {i + 1}"
    )
ax.errorbar(np.arange(NODES) + 0.3, mean, 2 * stddev, fmt="x", color="black", label="exact")
ax.set(xlabel="station", ylabel="height, with two standard deviations")
ax.legend()
figure.savefig("belief_propagation.png", dpi=120)
print("Saved belief_propagation.png")

assert np.allclose([means[-1], stddevs[-1]], [mean, stddev], rtol=1e-4)
