"""The level of the Nile by maximum likelihood, from a diffuse start.

Data: annual flow at Aswan, 1871-1970 (Cobb, 1978), as shipped by statsmodels.
"""

import matplotlib.pyplot as plt
import numpy as np
from statsmodels.datasets import nile

import gaussjax as gj
from gaussjax import plot

data = nile.load_pandas().data
flow = data[["volume"]]


def local_level(noises):
    level, measurement = (gj.LinearGaussian(1, noise) for noise in noises)
    return gj.StateSpaceModel(None, level, measurement)


start = gj.Diagonal([1]), gj.Diagonal([1])
noises, losses = gj.fit(lambda noises: -local_level(noises).log_likelihood(flow), start, steps=200)
found, published = [float(noise.diag[0]) for noise in noises], [1469.1, 15099]
print(f"level variance        {found[0]:9.1f}   published {published[0]}")
print(f"observation variance  {found[1]:9.1f}   published {published[1]}")
print(f"log-likelihood        {-losses[-1]:9.3f}")

level = local_level(noises).smooth(flow).states
figure, ax = plt.subplots(figsize=(8, 4), layout="constrained")
ax.plot(data["year"], flow, ".", color="gray", label="measured")
plot.band(level, data["year"], ax=ax, label="smoothed level")
ax.set(xlabel="year", ylabel="flow, $10^8$ m$^3$", title="The Nile at Aswan")
ax.legend()
figure.savefig("nile.png")

assert np.allclose(found, published, rtol=0.01)
