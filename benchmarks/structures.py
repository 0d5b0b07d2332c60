"""Cells for `Kronecker`, `BlockDiagonal`, `Isotropic`, a bare factor and a low-rank posterior."""

import jax
import jax.numpy as jnp
import numpy as np

import gaussjax as gj
from benchmarks import data, peers
from benchmarks.harness import US, Cell, Torch, optional, torch
from benchmarks.textbook import structured

linear_operator = optional("linear_operator")


def _gaussian(mean, matrix):
    return gj.MomentGaussian(mean, matrix, validate=False)


def _key(x):
    # It depends on the input, so that no draw is made at compile time.
    return jax.random.key(x.ravel()[0].astype(int))


def _operator(kind, a, b, *shift):
    operators = linear_operator.operators
    if kind == "Cholesky":
        a, b = (operators.CholLinearOperator(operators.TriangularLinearOperator(x)) for x in (a, b))
    product = operators.KroneckerProductLinearOperator(
        *map(linear_operator.to_linear_operator, (a, b))
    )
    return (
        product + operators.ConstantDiagLinearOperator(shift[0][None], product.size(-1))
        if shift
        else product
    )


def kronecker(call, kind, m, n, points=1, shifted=False):
    """`kind` is that of the factors. A shifted product has `Dense` ones, as a kernel is."""

    def parameters():
        factors = (data.parameters(kind, 1, size)[1] for size in (m, n))
        return data.normal(m * n), *factors, *[np.asarray(data.variances())] * shifted

    def ours(mean, a, b, *shift):
        return _gaussian(mean, gj.Kronecker(getattr(gj, kind)(a), getattr(gj, kind)(b), *shift))

    def lower(x):
        return x if kind == "Cholesky" else jnp.linalg.cholesky(x)

    def textbook(mean, a, b, *shift):
        if shift:
            return structured.ShiftedMatrixNormal(mean.reshape(m, n), a, b, *shift)
        return structured.MatrixNormal(mean.reshape(m, n), lower(a), lower(b))

    def numpyro(mean, a, b):
        return peers.numpyro.MatrixNormal(
            mean.reshape(m, n), lower(a), lower(b), validate_args=False
        )

    def by_operator(x, mean, *arrays):
        residual = (x - mean).reshape(-1, m * n).T
        # Larger factors would get a stochastic estimate, and smaller products a dense factor.
        with linear_operator.settings.max_cholesky_size(max(m, n)):
            found = _operator(kind, *arrays).inv_quad_logdet(residual, True, False)
        return -(sum(found) + m * n * np.log(2 * np.pi)).reshape(x.shape[:-1]) / 2

    def operator_draws(mean, *arrays):
        with linear_operator.settings.max_cholesky_size(max(m, n)):
            return (mean + _operator(kind, *arrays).zero_mean_mvn_samples(points),)

    batch, has_numpyro = data.batch_of(points), peers.numpyro and not shifted
    label = f"{call} Kronecker of {kind}{', shifted' * shifted} m={m} n={n} points={points}"
    makers = (
        {"NumPyro": numpyro} if has_numpyro else {} if linear_operator else {"textbook": textbook}
    )
    if call == "KL":
        half = 3 + shifted
        contestants = {
            name: lambda *x, make=make: make(*x[:half]).kl_divergence(make(*x[half:]))
            for name, make in {US: ours, "textbook": textbook}.items()
        }
        return Cell(label, (*parameters(), *parameters()), contestants)
    if call == "log_prob":
        contestants = {US: lambda x, *p: ours(*p).log_prob(x)} | {
            name: lambda x, *p, make=make: make(*p).log_prob(x.reshape(*batch, m, n))
            for name, make in makers.items()
        }
        contestants |= {"linear_operator": Torch(by_operator)} if linear_operator and torch else {}
        return Cell(label, (data.normal(*batch, m * n), *parameters()), contestants)
    contestants = {
        name: lambda *p, make=make: (make(*p).sample(_key(p[0]), batch),)
        for name, make in ({US: ours} | makers).items()
    }
    contestants |= {"linear_operator": Torch(operator_draws)} if linear_operator and torch else {}
    # Draws differ by library, and a few of them say little about their law.
    return Cell(label, parameters(), contestants, tolerance=None)


def kroneckers():
    for m, n, points in [(8, 5, 2000), (40, 30, 50), (300, 300, 1), (1000, 10, 1)]:
        for kind, shifted in [("Cholesky", False), ("Dense", True)]:
            for call in ("log_prob", "KL", "sample"):
                yield kronecker(call, kind, m, n, 1 if call == "KL" else points, shifted)


def _isotropic(count, d):
    def ours(x, mean, variance):
        return _gaussian(mean, gj.Isotropic(variance, d)).log_prob(x)

    inputs = (
        *data.normal(2, *data.batch_of(count), d),
        np.asarray(data.variances(*data.batch_of(count))),
    )
    return "log_prob Isotropic", inputs, ours, structured.isotropic_log_prob


def _blocks(count, d):
    def ours(x, *blocks):
        return _gaussian(0.0, gj.BlockDiagonal(*blocks)).log_prob(x)

    batch = data.batch_of(count)
    blocks = (data.covariance(batch, size) for size in (d // 2, d - d // 2))
    return (
        "log_prob BlockDiagonal",
        (data.normal(*batch, d), *blocks),
        ours,
        structured.blocks_log_prob,
    )


def _bare_factors(count, d):
    def ours(u, v):
        p, q = (_gaussian(0.0, gj.LowRank(None, each)) for each in (u, v))
        return p.wasserstein2_squared(q)

    inputs = tuple(data.normal(2, *data.batch_of(count), d, -(-d // 16)))
    return "wasserstein2_squared of bare factors", inputs, ours, structured.distance_of_factors


def _posterior(count, d):
    def ours(y, matrix, mean, diag, factor):
        model = gj.LinearGaussian(matrix, 1.0, validate=False)
        posterior, evidence = model.update(_gaussian(mean, gj.LowRank(diag, factor)), y)
        return posterior.mean, posterior.variance, evidence

    batch, r = data.batch_of(count), -(-d // 16) if d < 500 else 16
    sensors = data.normal(*batch, r), data.normal(*batch, r, d) / np.float32(d**0.5)
    inputs = *sensors, *data.parameters("LowRank", count, d, r)
    return "update LowRank, then variance", inputs, ours, structured.low_rank_update


OTHERS = (_isotropic, _blocks, _bare_factors, _posterior)


def other(make, count, d):
    label, inputs, ours, textbook = make(count, d)
    return Cell(f"{label} n={count} d={d}", inputs, {US: ours, "textbook": textbook})


def others():
    for make in OTHERS:
        yield other(make, 1000, 16)
        yield other(make, 1, 100_000 if make in (_isotropic, _posterior) else 1000)
