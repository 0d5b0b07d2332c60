"""Cells for conditioning, densities, divergences and draws."""

import jax
import jax.numpy as jnp
import numpy as np

import gaussjax as gj
from benchmarks import data, peers, textbook
from benchmarks.data import parameters
from benchmarks.harness import US, Cell, Prepared, torch, torch_device, torch_ready


def condition(count, d, scattered=False):
    given = data.subset(d, d // 2) if scattered else slice(0, d // 2)
    rest = np.setdiff1d(np.arange(d), given) if scattered else slice(d // 2, d)

    def ours(values, mean, covariance):
        result = gj.MomentGaussian(mean, covariance).condition(given, values)
        return result.mean, result.covariance_matrix

    return Cell(
        f"condition Dense{' scattered' * scattered} n={count} d={d}",
        (data.normal(*data.batch_of(count), d // 2), *parameters("Dense", count, d)),
        {US: ours, "textbook": lambda x, m, s: textbook.condition(m, s, given, rest, x)},
    )


def _size(count, d, r):
    return f"n={count} d={d}" + f" r={r}" * (r > 0)


def log_prob(structure, count, d, r=0):
    inputs = data.normal(*data.batch_of(count), d), *parameters(structure, count, d, r)
    contestants = peers.each_library(structure, peers.log_prob)
    return Cell(f"log_prob {structure} {_size(count, d, r)}", inputs, contestants)


def kl(structure, count, d, r=0):
    # These two have no divergence that keeps a low rank.
    without = ("NumPyro", "TFP") if r else ()
    inputs = *parameters(structure, count, d, r), *parameters(structure, count, d, r)
    contestants = peers.each_library(structure, peers.kl, without)
    return Cell(f"KL {structure} {_size(count, d, r)}", inputs, contestants)


def densities(sizes, structures=("Dense", "Cholesky")):
    for size in sizes:
        for structure in structures:
            yield kl(structure, *size)
            yield log_prob(structure, *size)


def three_calls(sizes):
    for size in sizes:
        yield condition(*size)
        yield from densities([size])


def sample(structure, count, d, points):
    def draw(library, make, *parameters):
        # The key depends on the input, so that no draw is made at compile time.
        seed = parameters[0].ravel()[0]
        key = jax.random.key(seed.astype(int)) if isinstance(seed, jax.Array) else None
        return (library.sample(make(*parameters), key, data.batch_of(points)),)

    return Cell(
        f"sample {structure} n={count} d={d} points={points}",
        parameters(structure, count, d),
        peers.each_library(structure, draw),
        compared=(),
        summary=lambda result: (result[0] ** 2).mean(),
    )


def many_points(sizes):
    for points, d in sizes:
        inputs = data.normal(points, d), *parameters("Cholesky", 1, d)
        contestants = peers.each_library("Cholesky", peers.log_prob)
        yield Cell(f"log_prob Cholesky d={d} points={points}", inputs, contestants)
        yield sample("Cholesky", 1, d, points)


def diagonal(sizes):
    for size in sizes:
        yield from densities([size], ["Diagonal"])
        yield sample("Diagonal", *size, points=1)


def low_rank_condition_then_kl(d, r, k=16, alone=False):
    def ours(values, mean, diag, factor, q_mean, q_diag, q_factor):
        posterior = gj.MomentGaussian(mean, gj.LowRank(diag, factor)).condition(slice(0, k), values)
        return posterior.kl_divergence(gj.MomentGaussian(q_mean, gj.LowRank(q_diag, q_factor)))

    def dense(values, mean, diag, factor, q_mean, *q):
        joint = textbook.low_rank_dense(diag, factor)
        posterior = textbook.condition(mean, joint, slice(0, k), slice(k, d), values)
        return textbook.kl(*posterior, q_mean, textbook.low_rank_dense(*q))

    inputs = data.normal(k), *parameters("LowRank", 1, d, r), *parameters("LowRank", 1, d - k, r)
    contestants = {US: ours} if alone else {US: ours, "textbook": dense}
    return Cell(f"condition, KL LowRank d={d} r={r}", inputs, contestants)


def outside_jit(d=4):
    """Calls on objects that already exist, and one that builds its object too."""
    inputs = data.normal(d), *parameters("Cholesky", 1, d), *parameters("Cholesky", 1, d)
    key = jax.random.key(0)
    calls = {
        "log_prob": lambda library, make, x, p, q, raw: p.log_prob(x),
        "KL": lambda library, make, x, p, q, raw: library.kl(p, q),
        "sample": lambda library, make, x, p, q, raw: library.sample(p, key, ()),
        "build, log_prob": lambda library, make, x, p, q, raw: make(*raw).log_prob(x),
    }

    def contestant(name, call):
        def prepare(inputs, gradient):
            is_torch, library = name == "torch", peers.LIBRARIES[name]
            x, *raw = (
                torch.tensor(x, device=torch_device()) if is_torch else jnp.asarray(x)
                for x in inputs
            )
            make, ready = (
                library.makers["Cholesky"],
                torch_ready if is_torch else lambda x: x.block_until_ready(),
            )
            p, q = make(*raw[:2]), make(*raw[2:])
            return lambda: ready(call(library, make, x, p, q, raw[:2]))

        return Prepared(prepare)

    for label, call in calls.items():
        names = [name for name in (US, "NumPyro", "torch") if name in peers.LIBRARIES]
        summary = (lambda x: np.float32(len(x))) if label == "sample" else (lambda x: x)
        contestants = {name: contestant(name, call) for name in names}
        yield Cell(f"{label} d={d}", inputs, contestants, (False,), summary=summary)
