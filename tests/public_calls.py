"""One use of every public call, on a batch of per-row inputs and on parameters that rows share."""

import jax
import jax.numpy as jnp
import numpy as np

import gaussjax as gj

D, ROWS = 3, 28
MASK = np.array([True, False, True])


def inputs(rng):
    """Per-row arrays, and shared ones."""

    def parameters(*batch):
        lower = np.tril(rng.normal(size=(*batch, D, D))) / 4 + np.eye(D)
        return {
            "x": rng.normal(size=(*batch, D)),
            "diag": rng.uniform(0.5, 2, (*batch, D)),
            "factor": rng.normal(size=(*batch, D, 2)) / 4,
            "lower": lower,
            "matrix": lower @ lower.mT,
        }

    return parameters(ROWS) | {"y": rng.normal(size=(ROWS, 8, D))}, parameters()


class Objects:
    def __init__(self, arrays):
        self.__dict__ |= arrays
        self.dense = gj.MomentGaussian(self.x, self.matrix)
        self.cholesky = gj.MomentGaussian(self.x, gj.Cholesky(self.lower))
        self.diagonal = gj.MomentGaussian(self.x, gj.Diagonal(self.diag))
        self.low_rank = gj.MomentGaussian(self.x, gj.LowRank(self.diag, self.factor))
        self.natural = gj.NaturalGaussian(self.x, self.matrix)
        self.map = gj.LinearGaussian(self.lower, self.diagonal.covariance, self.x)
        self.chain = gj.StateSpaceModel(self.cholesky, self.map, self.map)


def _drawn(draw, *per_row):
    """Each row has a key of its own, so that its draw does not depend on how rows are split."""

    def one(x, *rest):
        return draw(jax.random.key((1e3 * x[0]).astype(int)), *rest)

    return jax.vmap(one)(*per_row)


def _blocks(row, shared):
    return row.matrix, row.lower, shared.lower, row.matrix + shared.matrix + 2 * row.lower


def _built(row, shared):
    vector, build = gj.unconstrain(shared.cholesky)
    return build(vector + row.x[:, :1])


def _natural_step(row, shared):
    return gj.natural_gradient_step(
        lambda q: q.kl_divergence(shared.dense).sum(), row.cholesky, 0.5
    )[0]


# Each takes the per-row objects and the shared ones. Results have the rows first, or no rows.
GAUSSIANS = {
    "Structure.to_dense": lambda a, b: a.dense.precision.to_dense(),
    "Structure.diagonal": lambda a, b: a.low_rank.precision.diagonal(),
    "Structure.logdet": lambda a, b: a.cholesky.covariance.logdet(),
    "Structure.matvec": lambda a, b: b.low_rank.covariance.matvec(a.x),
    "Structure.solve": lambda a, b: b.dense.covariance.solve(a.x),
    "Structure.add_diagonal": lambda a, b: b.low_rank.covariance.add_diagonal(a.diag).diag,
    "Structure.rank_update": lambda a, b: b.cholesky.covariance.rank_update(a.factor),
    "Structure.compress": lambda a, b: a.low_rank.covariance.compress(1).diagonal(),
    "Structure.c * m": lambda a, b: a.diag[:, 0] * b.cholesky.covariance,
    "Structure.m + n": lambda a, b: a.low_rank.covariance + b.low_rank.covariance,
    "Structure.m @ x": lambda a, b: b.low_rank.covariance @ a.factor,
    "Gaussian.variance": lambda a, b: a.natural.variance,
    "Gaussian.stddev": lambda a, b: a.low_rank.stddev,
    "Gaussian.covariance_matrix": lambda a, b: a.cholesky.covariance_matrix,
    "Gaussian.precision_matrix": lambda a, b: a.cholesky.precision_matrix,
    "Gaussian.is_valid": lambda a, b: a.diagonal.is_valid() * a.x[:, 0],
    "Gaussian.log_prob": lambda a, b: (b.dense.log_prob(a.x), a.low_rank.log_prob(b.x, MASK)),
    "Gaussian.sample": lambda a, b: _drawn(lambda key, g: g.sample(key), a.x, a.dense),
    "Gaussian.whiten": lambda a, b: b.low_rank.whiten(a.x),
    "Gaussian.unwhiten": lambda a, b: a.cholesky.unwhiten(b.x),
    "Gaussian.entropy": lambda a, b: a.natural.entropy(),
    "Gaussian.mahalanobis": lambda a, b: a.cholesky.mahalanobis(b.x),
    "Gaussian.log_mgf": lambda a, b: a.dense.log_mgf(b.x),
    "Gaussian.marginal": lambda a, b: a.natural.marginal([2, 0]),
    "Gaussian.condition": lambda a, b: a.dense.condition([1], b.x[:1]),
    "Gaussian.impute": lambda a, b: b.cholesky.impute(a.x, a.x > 0).variance,
    "Gaussian.affine": lambda a, b: a.diagonal.affine(b.lower),
    "Gaussian.add_independent": lambda a, b: a.dense.add_independent(b.diagonal),
    "Gaussian.product": lambda a, b: a.cholesky.product(b.natural),
    "Gaussian.kl_divergence": lambda a, b: (
        a.dense.kl_divergence(b.cholesky),
        a.low_rank.kl_divergence(b.diagonal),
    ),
    "Gaussian.cross_entropy": lambda a, b: b.diagonal.cross_entropy(a.cholesky),
    "Gaussian.wasserstein2_squared": lambda a, b: a.cholesky.wasserstein2_squared(b.cholesky),
    "Gaussian.principal_axes": lambda a, b: a.dense.principal_axes(2),
    "Gaussian.mass_within": lambda a, b: b.dense.mass_within(a.diag),
    "Gaussian.radius_of": lambda a, b: b.dense.radius_of(a.diag / 3),
    "Gaussian.to_moment": lambda a, b: a.natural.to_moment(),
    "Gaussian.to_natural": lambda a, b: a.cholesky.to_natural(),
    "Gaussian.factorize": lambda a, b: a.low_rank.factorize(),
    "MomentGaussian.from_samples": lambda a, b: gj.MomentGaussian.from_samples(a.y),
    "NaturalGaussian.log_potential": lambda a, b: (
        a.natural * b.natural**2 / a.natural
    ).log_potential(a.x),
    "NaturalGaussian.log_integral": lambda a, b: a.natural.log_integral(),
    "NaturalGaussian.normalize": lambda a, b: a.natural.normalize().log_scale,
    "NaturalGaussian.embed": lambda a, b: a.natural.embed([3, 0, 1], 4).precision,
    "linalg.cholesky_update": lambda a, b: gj.linalg.cholesky_update(a.lower, b.factor / 4, True),
    "linalg.sherman_morrison": lambda a, b: gj.linalg.sherman_morrison(b.matrix, a.x, a.x),
    "linalg.woodbury": lambda a, b: gj.linalg.woodbury(a.matrix, a.factor, b.factor),
    "linalg.slogdet_update": lambda a, b: gj.linalg.slogdet_update(a.matrix, a.factor, b.factor),
    "linalg.schur_complement": lambda a, b: gj.linalg.schur_complement(*_blocks(a, b)),
    "linalg.block_inverse": lambda a, b: gj.linalg.block_inverse(*_blocks(a, b)),
    "linalg.triangularize": lambda a, b: gj.linalg.triangularize(a.y.mT),
    "unconstrain": _built,
    "natural_gradient_step": _natural_step,
}
SYSTEMS = {
    "LinearGaussian.from_joint": lambda a, b: gj.LinearGaussian.from_joint(a.cholesky, 0),
    "LinearGaussian.marginal": lambda a, b: b.map.marginal(a.cholesky),
    "LinearGaussian.joint": lambda a, b: a.map.joint(b.cholesky),
    "LinearGaussian.update": lambda a, b: (
        b.map.update(a.cholesky, a.x, MASK),
        gj.LinearGaussian(a.y, 1).update(None, a.y[..., 0] ** 2),
    ),
    "LinearGaussian.reverse": lambda a, b: a.map.reverse(b.diagonal),
    "LinearGaussian.likelihood": lambda a, b: a.map.likelihood(b.x),
    "LinearGaussian.then": lambda a, b: a.map.then(b.map)(b.x),
    "StateSpaceModel.log_likelihood": lambda a, b: a.chain.log_likelihood(a.y),
    "StateSpaceModel.filter": lambda a, b: b.chain.filter(a.y).states.mean,
    "StateSpaceModel.smooth": lambda a, b: b.chain.smooth(a.y).states.mean,
    "StateSpaceModel.sample": lambda a, b: _drawn(lambda key: b.chain.sample(key, 3), a.x),
    "StateSpaceModel.forecast": lambda a, b: b.chain.forecast(a.cholesky, 2)[1].mean,
    "StateSpaceModel.sample_posterior": lambda a, b: _drawn(b.chain.sample_posterior, a.x, a.y),
}
CALLS = GAUSSIANS | SYSTEMS


def losses(calls, rows, shared):
    """For each call, the sum of squares of each row's results."""
    a, b = Objects(rows), Objects(shared)

    def loss(result):
        count = len(rows["x"])
        leaves = [leaf for leaf in jax.tree.leaves(result) if leaf.shape[:1] == (count,)]
        assert leaves
        return sum(jnp.sum(leaf**2, tuple(range(1, leaf.ndim))) for leaf in leaves)

    return {name: loss(call(a, b)) for name, call in calls.items()}
