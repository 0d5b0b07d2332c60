"""The conformance suite for a structure."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from gaussjax.gaussians.forms import MomentGaussian, NaturalGaussian
from gaussjax.linalg.arrays import eps, gram
from gaussjax.structures.dense import Dense
from gaussjax.structures.diagonal import Diagonal
from gaussjax.structures.low_rank import LowRank
from gaussjax.structures.structure import Structure
from gaussjax.systems.linear import LinearGaussian
from gaussjax.training.unconstrain import unconstrain

# Each takes the matrix, a vector, a mask and two short columns.
_ANY_RANK = {
    "diagonal": lambda m, x, mask, v: m.diagonal(),
    "matvec": lambda m, x, mask, v: m.matvec(x),
    "m @ x": lambda m, x, mask, v: m @ v,
    "c * m": lambda m, x, mask, v: 2.0 * m,
    "m + n": lambda m, x, mask, v: (m + m, m + LowRank(x**2, v)),
    "add_diagonal": lambda m, x, mask, v: (m.add_diagonal(0.5), m.add_diagonal(x**2)),
    "rank_update": lambda m, x, mask, v: m.rank_update(v),
    "root": lambda m, x, mask, v: gram(m.root()),
    "root_matmat": lambda m, x, mask, v: m.root_matmat(m.root_matmat(v, transpose=True)),
    "stddev": lambda m, x, mask, v: MomentGaussian(x, m).stddev,
    "log_mgf": lambda m, x, mask, v: MomentGaussian(x, m).log_mgf(x),
    "affine": lambda m, x, mask, v: MomentGaussian(x, m).affine(v.mT).affine(-2.0),
    "marginal": lambda m, x, mask, v: MomentGaussian(x, m).marginal(slice(m.dim // 2)),
    "principal_axes": lambda m, x, mask, v: lax.stop_gradient(
        MomentGaussian(x, m).principal_axes(min(m.dim, 1))[0]
    ),
    "update": lambda m, x, mask, v: LinearGaussian(v.mT, 1.0).update(MomentGaussian(x, m), 1.0),
    "product": lambda m, x, mask, v: MomentGaussian(x, m).product(MomentGaussian(0.0, _own(m))),
    "cross_entropy": lambda m, x, mask, v: MomentGaussian(x, m).cross_entropy(
        MomentGaussian(0.0, m + _own(m))
    ),
}
_DEFINITE = {
    "logdet": lambda m, x, mask, v: m.logdet(),
    "solve": lambda m, x, mask, v: m.solve(x),
    "inverse": lambda m, x, mask, v: (m.inverse(), m.inverse().diagonal(), m.inverse().inverse()),
    "downdate": lambda m, x, mask, v: m.rank_update(v).rank_update(v / 2, downdate=True),
    "whiten": lambda m, x, mask, v: (g := MomentGaussian(0.0, m)).unwhiten(g.whiten(x)),
    "log_prob": lambda m, x, mask, v: [MomentGaussian(0.0, m).log_prob(x, k) for k in (None, mask)],
    "kl_divergence": lambda m, x, mask, v: [
        MomentGaussian(x, m).kl_divergence(MomentGaussian(0.0, q)) for q in (3.0 * m, _own(m))
    ],
    "wasserstein2_squared": lambda m, x, mask, v: MomentGaussian(x, m).wasserstein2_squared(
        MomentGaussian(0.0, 3.0 * m)
    ),
    "condition": lambda m, x, mask, v: MomentGaussian(x, m).condition(slice(m.dim // 2), 1.0),
    "impute": lambda m, x, mask, v: MomentGaussian(0.0, m).impute(x, mask),
    "natural marginal": lambda m, x, mask, v: NaturalGaussian(x, m).marginal(slice(m.dim // 2)),
    "natural condition": lambda m, x, mask, v: (
        NaturalGaussian(x, m).to_moment().condition(slice(m.dim // 2), 1.0)
    ),
    "natural impute": lambda m, x, mask, v: NaturalGaussian(x, m).impute(x, mask),
    "natural update": lambda m, x, mask, v: LinearGaussian(v.mT, 1.0).update(
        NaturalGaussian(x, m), 1.0
    ),
    "f * g": lambda m, x, mask, v: NaturalGaussian(x, m) * NaturalGaussian(x, _own(m)),
}


def check_structure(matrix: Structure, *, derivatives: bool = True) -> None:
    """Raises `AssertionError`, naming each call in which `matrix` differs from its dense form.

    Pass a small, well-conditioned instance. A singular one skips the calls that need an inverse.
    Every call is compiled, with one directional derivative unless `derivatives` is false.
    """
    if not isinstance(matrix, Structure):
        raise ValueError(f"`matrix` must be a `Structure`, got {type(matrix).__name__}.")
    _check_leaves(matrix)
    rng, d = np.random.default_rng(0), matrix.dim
    x, v = (rng.normal(size=shape).astype(matrix.dtype) for shape in ((d,), (d, 2)))
    # Scaling each leaf by one number keeps it symmetric or triangular.
    tangent = jax.tree.map(lambda leaf: leaf * leaf.dtype.type(rng.uniform(0.5, 1.5)), matrix)
    is_definite = Dense(matrix.to_dense()).is_definite().all()
    faults = []
    for name, call in (_ANY_RANK | _DEFINITE if is_definite else _ANY_RANK).items():

        def run(matrix: Structure, call: Callable = call) -> list[Any]:
            arguments = jnp.asarray(x), jnp.arange(d) % 2 == 0, jnp.asarray(v)
            return [_meaning(call(m, *arguments)) for m in (matrix, Dense(matrix.to_dense()))]

        found = jax.jit(lambda m, t: jax.jvp(run, (m,), (t,)) if derivatives else [run(m)])
        for order, pair in zip(("value", "derivative"), found(matrix, tangent), strict=False):
            faults += [] if _agree(*pair) else [f"{name} ({order})"]
    if type(matrix).unconstrained is not Structure.unconstrained and is_definite:
        vector, build = unconstrain(matrix)
        faults += [] if _agree(_meaning(build(vector)), _meaning(matrix)) else ["unconstrain"]
    if faults:
        kind = type(matrix).__name__
        raise AssertionError(f"`{kind}` differs from its `to_dense()` in: {', '.join(faults)}.")


def _check_leaves(matrix: Structure) -> None:
    def require(holds: Any, message: str) -> None:
        if not holds:
            raise AssertionError(f"`{type(matrix).__name__}` {message}.")

    declared = jax.tree.leaves(matrix.map_leaves(lambda leaf, ndim: None))
    require(not declared, "must list each array in `event_ndims`, and make other fields static")
    dense, d = matrix.to_dense(), matrix.dim
    require(dense.shape == (*matrix.batch_shape, d, d), "must be (*batch_shape, dim, dim) dense")
    require(_agree(dense, dense.mT), "must be symmetric")
    pair = jax.tree.map(lambda a: jnp.stack([a, 2 * a]), matrix.expand(matrix.batch_shape))
    looped = jnp.stack([each.to_dense() for each in pair])
    require(_agree(pair.to_dense(), looped), "must broadcast `to_dense` over leading batch axes")


def _own(matrix: Structure) -> Diagonal:
    """A definite diagonal in the matrix's units."""
    return Diagonal(2 * matrix.diagonal() + (matrix.diagonal() == 0))


def _meaning(result: Any) -> list[Array]:
    nodes = jax.tree.leaves(result, lambda node: isinstance(node, Structure))
    return [node.to_dense() if isinstance(node, Structure) else node for node in nodes]


def _agree(got: Any, right: Any) -> bool:
    """To half the digits of the largest entry, or of 1."""
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(right), strict=True)
    return all(
        np.broadcast_shapes(a.shape, b.shape) in (a.shape, b.shape)
        and (np.abs(a - b) <= eps(b) ** 0.5 * np.abs(b).max(initial=1)).all()
        for a, b in pairs
    )
