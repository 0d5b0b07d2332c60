"""Float32 error against mpmath as the condition number grows, for gaussjax and each peer.

Run `python -m benchmarks.accuracy`. Each figure is a median relative error over random problems.
The truth is computed at 60 digits from the same rounded inputs.
"""

import argparse
import json

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np

import gaussjax as gj
from benchmarks import chains, peers, textbook
from benchmarks.harness import US, Torch, torch

D, CONDITIONS, PROBLEMS = 6, (1e1, 1e3, 1e5, 1e6), 15
mp.mp.dps = 60


def _covariance(rng, condition, d=D):
    axes = np.linalg.qr(rng.normal(size=(d, d))).Q
    matrix = axes * np.geomspace(1, 1 / condition, d) @ axes.T
    return (matrix + matrix.T) / 2


def _draw(rng, covariance):
    return np.linalg.cholesky(covariance) @ rng.normal(size=len(covariance))


def _log_prob(x, covariance):
    return -((x.T * covariance**-1 * x)[0] + mp.log(mp.det(2 * mp.pi * covariance))) / 2


def _trace(matrix):
    return mp.fsum(matrix[i, i] for i in range(matrix.rows))


# A task gives a maker of inputs, the exact scalar, and the contestants. Gaussians are scored by a
# scalar that feels their small variances too.


def density():
    def inputs(rng, condition):
        covariance = _covariance(rng, condition)
        return _draw(rng, covariance), np.zeros(D), covariance

    def exact(x, mean, covariance):
        return _log_prob(x - mean, covariance)

    return inputs, exact, peers.each_library("Dense", peers.log_prob)


def low_rank_density():
    def inputs(rng, condition):
        diag, factor = np.where(np.arange(D) < 2, 1 / condition, 1), rng.normal(size=(D, 2))
        return rng.normal(size=D), np.zeros(D), diag, factor

    def exact(x, mean, diag, factor):
        return _log_prob(x - mean, mp.diag(list(diag)) + factor * factor.T)

    return inputs, exact, peers.each_library("LowRank", peers.log_prob)


def divergence():
    def inputs(rng, condition):
        lower = np.linalg.cholesky(_covariance(rng, condition))
        nearby = lower @ (np.eye(D) + np.tril(rng.normal(size=(D, D))) / 100)
        return np.zeros(D), lower, lower @ rng.normal(size=D) / 100, nearby

    def exact(a, p, b, q):
        ratio, offset = q**-1 * p, q**-1 * (a - b)
        return (_trace(ratio * ratio.T) + (offset.T * offset)[0] - D) / 2 - mp.log(mp.det(ratio))

    return inputs, exact, peers.each_library("Cholesky", peers.kl)


def conditioning():
    given, rest = slice(0, D // 2), slice(D // 2, D)

    def exact(x, mean, covariance):
        return _log_prob(x - mean, covariance) - _log_prob(
            (x - mean)[given, 0], covariance[given, given]
        )

    def ours(x, mean, covariance):
        return gj.MomentGaussian(mean, covariance).condition(given, x[given]).log_prob(x[rest])

    def theirs(x, mean, covariance):
        mean, covariance = textbook.condition(mean, covariance, given, rest, x[given])
        return textbook.log_prob(x[rest] - mean, covariance)

    return density()[0], exact, {US: ours, "textbook": theirs}


def update():
    def inputs(rng, condition):
        lower, matrix = np.linalg.cholesky(_covariance(rng, 10)), rng.normal(size=(2, D))
        x, noise = lower @ rng.normal(size=D), np.full(2, 1 / condition)
        return x, matrix @ x + np.sqrt(noise) * rng.normal(size=2), lower, matrix, noise

    def exact(x, y, lower, matrix, noise):
        prior, noise = lower * lower.T, mp.diag(list(noise))
        evidence = _log_prob(y, matrix * prior * matrix.T + noise)
        return _log_prob(x, prior) + _log_prob(y - matrix * x, noise) - evidence

    def ours(x, y, lower, matrix, noise):
        prior = gj.MomentGaussian(0, gj.Cholesky(lower))
        return gj.LinearGaussian(matrix, gj.Diagonal(noise)).update(prior, y).posterior.log_prob(x)

    def theirs(x, y, lower, matrix, noise):
        mean, covariance, _ = textbook.update(jnp.zeros(D), lower @ lower.T, matrix, noise, y)
        return textbook.log_prob(x - mean, covariance)

    return inputs, exact, {US: ours, "textbook": theirs}


def chain():
    """The initial variance is 1, and the noises are smaller by the condition number."""

    def inputs(rng, condition):
        f, h = 0.9 * np.linalg.qr(rng.normal(size=(3, 3))).Q, rng.normal(size=(1, 3))
        stddev, state, y = condition**-0.5, rng.normal(size=3), []
        for _ in range(12):
            y.append(h @ state + stddev * rng.normal())
            state = f @ state + stddev * rng.normal(size=3)
        return (
            np.array(y),
            f,
            h,
            stddev * np.linalg.cholesky(_covariance(rng, 2, 3)),
            stddev * np.eye(1),
        )

    def exact(y, f, h, q, r):
        mean, covariance, total = mp.zeros(3, 1), mp.eye(3), 0
        for each in y:
            error, variance = each - h * mean, h * covariance * h.T + r * r.T
            gain = covariance * h.T * variance**-1
            total += _log_prob(error, variance)
            mean = f * (mean + gain * error)
            covariance = f * (covariance - gain * h * covariance) * f.T + q * q.T
        return total

    functions = {
        US: (True, chains.ours),
        "dynamax": (chains.dynamax, chains.with_dynamax),
        "TFP": (chains.tfp, chains.with_tfp),
        "cuthbert": (chains.cuthbert, chains.with_cuthbert),
    }
    installed = {name: function for name, (found, function) in functions.items() if found}
    return inputs, exact, {n: lambda *x, f=f: f(*x, smooth=False) for n, f in installed.items()}


TASKS = {
    "`log_prob`, `Dense`": density,
    "`log_prob`, `LowRank`": low_rank_density,
    "KL of near neighbours": divergence,
    "`condition`": conditioning,
    "`update`": update,
    "chain `log_likelihood`": chain,
}


def _direction(rng, x):
    """A change that keeps zeros, symmetry and scale."""
    weights = rng.normal(size=x.shape)
    return x * (weights + weights.T if x.ndim == 2 and len(x) == len(x.T) else weights)


def _truth(exact, inputs, directions):
    def along(step):
        pairs = zip(inputs, directions, strict=True)
        return exact(*(mp.matrix(x.tolist()) + step * mp.matrix(dx.tolist()) for x, dx in pairs))

    step = mp.mpf(10) ** -25
    return np.array([along(0), (along(step) - along(-step)) / (2 * step)], float)


def _evaluator(contestant):
    if not isinstance(contestant, Torch):
        compiled = jax.jit(jax.value_and_grad(lambda inputs: contestant(*inputs)))
        return lambda *inputs: compiled(inputs)

    def evaluate(*inputs):
        tensors = [torch.tensor(x, requires_grad=True) for x in inputs]
        try:
            value = contestant.function(*tensors)
        except torch.linalg.LinAlgError:
            return np.nan, [np.nan * x for x in inputs]
        return value.item(), [each.numpy() for each in torch.autograd.grad(value, tensors)]

    return evaluate


def measure(task):
    """For each contestant, errors by condition number, of the value and of a derivative."""
    make, exact, contestants = task()
    evaluators = {name: _evaluator(contestant) for name, contestant in contestants.items()}
    rng, errors = np.random.default_rng(0), {name: [] for name in contestants}
    for condition in np.repeat(CONDITIONS, PROBLEMS):
        inputs = [x.astype(np.float32) for x in make(rng, condition)]
        directions = [_direction(rng, x) for x in inputs]
        truth = _truth(exact, inputs, directions)
        for name, evaluate in evaluators.items():
            value, gradients = evaluate(*inputs)
            slope = sum(
                (np.asarray(g) * dx).sum() for g, dx in zip(gradients, directions, strict=True)
            )
            errors[name].append(np.abs(np.array([value, slope], float) / truth - 1))
    shape = len(CONDITIONS), PROBLEMS, 2
    return {
        name: np.median(np.nan_to_num(each, nan=np.inf).reshape(shape), 1).T.tolist()
        for name, each in errors.items()
    }


def table(results):
    """Ours, then the best peer's. Bold marks a peer more than twice as accurate."""
    lines = [
        "| Call |" + "".join(f" {c:.0e} |" for c in CONDITIONS),
        "|---|" + "--:|" * len(CONDITIONS),
    ]
    for title, errors in results.items():
        best = np.min([each for name, each in errors.items() if name != US], 0, initial=np.inf)
        for suffix, ours, theirs in zip(("", ", gradient"), errors[US], best, strict=True):
            pairs = (
                f"{a:.0e} / {b:.0e}" if a <= 2 * b else f"**{a:.0e} / {b:.0e}**"
                for a, b in zip(ours, theirs, strict=True)
            )
            lines.append(f"| {title}{suffix} | {' | '.join(pairs)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", help="a file for the raw figures")
    path, results = (
        parser.parse_args().json,
        {title: measure(task) for title, task in TASKS.items()},
    )
    print(table(results))
    if path:
        with open(path, "w") as file:
            json.dump(results, file)
