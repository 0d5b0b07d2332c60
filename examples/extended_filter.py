"""An extended Kalman filter: a pendulum's angle from noisy readings of its bob's position."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt

import gaussjax as gj
from gaussjax import plot

STEP, STEPS, READING_STDDEV = 0.02, 400, 0.2


def swing(state):
    speed = state[1] - STEP * 9.81 * jnp.sin(state[0])
    return jnp.array([state[0] + STEP * speed, speed])


def read(state):
    return jnp.sin(state[:1])


def linearized(function, at, noise):
    jacobian = jax.jacfwd(function)(at)
    return gj.LinearGaussian(jacobian, noise, function(at) - jacobian @ at)


def track(belief, y):
    belief, _ = linearized(read, belief.mean, READING_STDDEV**2).update(belief, y)
    return linearized(swing, belief.mean, gj.Diagonal([0, 1e-4])).marginal(belief), belief


_, truth = jax.lax.scan(lambda state, _: (swing(state), state), jnp.array([1.3, 0]), length=STEPS)
readings = jax.vmap(read)(truth) + READING_STDDEV * jax.random.normal(jax.random.key(0), (STEPS, 1))
_, beliefs = jax.lax.scan(track, gj.MomentGaussian([1, 0], 0.2).factorize(), readings)

error = jnp.sqrt(jnp.mean((beliefs.mean[:, 0] - truth[:, 0]) ** 2))
naive = jnp.sqrt(jnp.mean((jnp.arcsin(readings[:, 0].clip(-1, 1)) - truth[:, 0]) ** 2))
print(f"angle error: filter {error:.3f} rad, each reading alone {naive:.3f} rad")

times = STEP * jnp.arange(STEPS)
figure, ax = plt.subplots(figsize=(8, 4), layout="constrained")
ax.plot(times, readings, ".", color="gray", markersize=3, label="readings of sin(angle)")
plot.band(beliefs.marginal(0), times, ax=ax, label="filtered angle")
ax.plot(times, truth[:, 0], "k--", linewidth=1, label="true angle")
ax.set(xlabel="time, s")
ax.legend(loc="lower right")
figure.savefig("extended_filter.png")

assert error < naive / 3
