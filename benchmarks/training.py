"""Cells for a variational training step, and for `fit`'s own overhead."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gaussjax as gj
from benchmarks import data, peers
from benchmarks.harness import US, Cell, Prepared


def _usual_head(structure, outputs, d, r):
    """The mean and matrix that people build by hand from a layer's outputs."""
    mean, stddev, rest = outputs[:, :d], jax.nn.softplus(outputs[:, d : 2 * d]), outputs[:, 2 * d :]
    if structure == "Diagonal":
        return mean, stddev**2
    if structure == "LowRank":
        return mean, stddev**2, rest.reshape(-1, d, r)
    places = np.zeros((d, d), int)
    places[np.tril_indices(d, -1)] = np.arange(rest.shape[-1])
    return mean, jnp.tril(rest[:, places], -1) + stddev[..., None] * jnp.eye(d)


def step(structure, count, d, r=0):
    """A linear head, one draw, a squared error, and the KL to a standard normal."""
    like = {
        "Diagonal": gj.Diagonal(np.ones(d)),
        "Cholesky": gj.Cholesky(np.eye(d)),
        "LowRank": gj.LowRank(np.ones(d), np.ones((d, r))),
    }[structure]
    _, build = gj.unconstrain(gj.MomentGaussian(0, like))

    def key_from(x):
        return jax.random.key(x[0, 0].astype(int))

    def ours(weights, x):
        q = build(x @ weights)
        return (q.sample(key_from(x)) ** 2).sum(-1) + q.kl_divergence(
            gj.MomentGaussian(jnp.zeros(d), 1)
        )

    def theirs(library):
        def loss(weights, x):
            q = library.makers[structure](*_usual_head(structure, x @ weights, d, r))
            z = library.sample(q, key_from(x), ())
            if r:
                # No peer has this KL, so it is written out, at its best: from the entropy.
                cross_entropy = (q.variance + q.mean**2 + jnp.log(2 * jnp.pi)).sum(-1) / 2
                return (z**2).sum(-1) + cross_entropy - q.entropy()
            unit = jnp.ones(d) if structure == "Diagonal" else jnp.eye(d)
            return (z**2).sum(-1) + library.kl(q, library.makers[structure](jnp.zeros(d), unit))

        return loss

    contestants = {US: ours} | {
        name: theirs(library)
        for name, library in peers.LIBRARIES.items()
        if name in ("NumPyro", "Distrax") and structure in library.makers
    }
    inputs = data.normal(16, build.size) / 40, data.normal(count, 16)
    label = f"head {structure} n={count} d={d}" + f" r={r}" * (r > 0)
    # Heads and draws differ by library, so only the loss's order of magnitude can agree.
    return Cell(label, inputs, contestants, (True,), compared=(), tolerance=0.5)


def steps():
    for size in [
        ("Diagonal", 1024, 32),
        ("Cholesky", 1024, 4),
        ("Cholesky", 1024, 8),
        ("Cholesky", 256, 32),
        ("LowRank", 256, 64, 4),
    ]:
        yield step(*size)


def loops():
    for d, length in [(4, 2000), (4, 100_000), (64, 2000), (64, 10_000)]:
        yield _loop(d, length)


def _loop(d, length):
    target = gj.MomentGaussian(data.normal(d), gj.Cholesky(data.lower((), d)))
    start, optimizer = gj.MomentGaussian(np.zeros(d), gj.Cholesky(np.eye(d))), optax.adam(1e-2)
    vector, build = gj.unconstrain(start)

    def loss(gaussian):
        return gaussian.kl_divergence(target)

    def descend(carry, _):
        value, gradient = jax.value_and_grad(lambda vector: loss(build(vector)))(carry[0])
        updates, state = optimizer.update(gradient, carry[1])
        return (optax.apply_updates(carry[0], updates), state), value

    def plain(vector):
        return jax.lax.scan(descend, (vector, optimizer.init(vector)), length=length)[1]

    def ours():
        return gj.fit(loss, start, optimizer, steps=length, progress=False)[1].block_until_ready()

    contestants = {US: Prepared(lambda inputs, gradient: ours), "scan": plain}
    return Cell(f"fit d={d} steps={length}", (np.asarray(vector),), contestants, (False,))
