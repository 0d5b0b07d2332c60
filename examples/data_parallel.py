"""Data-parallel training through `condition`, on whatever devices there are.

It predicts each digit's bottom half from its top. To try four devices on a CPU, set
JAX_NUM_CPU_DEVICES=4. Data: UCI handwritten digits (Alpaydin and Kaynak), from scikit-learn.
"""

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from sklearn.datasets import load_digits

import gaussjax as gj

rng = np.random.default_rng(0)
images = load_digits().data
images = images[: len(images) - len(images) % jax.device_count()]
images = (images + rng.uniform(size=images.shape)) / 17

start = gj.MomentGaussian(np.full(64, 0.3), gj.LowRank(0.1, 0.03 * rng.normal(size=(64, 6))))
vector, build = gj.unconstrain(start)
optimizer = optax.adam(0.03)


def loss(vector, images):
    return -build(vector).condition(slice(0, 32), images[:, :32]).log_prob(images[:, 32:]).mean()


@jax.jit
def step(vector, state, images):
    value, gradient = jax.value_and_grad(loss)(vector, images)
    updates, state = optimizer.update(gradient, state)
    return optax.apply_updates(vector, updates), state, value


# Rows are split over devices and parameters are copied to each. That is all that changes.
mesh = jax.make_mesh((jax.device_count(),), ("rows",), (AxisType.Auto,))
rows = jax.device_put(images, NamedSharding(mesh, P("rows")))
vector, state = jax.device_put((vector, optimizer.init(vector)), NamedSharding(mesh, P()))
losses = []
for _ in range(200):
    vector, state, value = step(vector, state, rows)
    losses.append(float(value))

alone = float(jax.jit(loss)(np.asarray(vector), images))
print(
    f"{jax.device_count()} devices: loss {losses[0]:.2f} -> {losses[-1]:.2f}; on one, {alone:.2f}"
)

figure, ax = plt.subplots(figsize=(6, 4), layout="constrained")
ax.plot(losses)
ax.set(xlabel="step", ylabel="-log p(bottom | top)")
figure.savefig("data_parallel.png")

assert losses[-1] < losses[0] and abs(losses[-1] - alone) < 0.1
