"""Eigenvectors of semidefinite matrices, and the rotation that best aligns two roots.

The library's solvers err by a rounding of the largest eigenvalue. Where that would show, the
slower ones of `graded` take over.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad
from jaxtyping import Array, Bool, Float

from gaussjax.linalg.arrays import (
    Square,
    beside,
    broadcast_matrices,
    diagonal,
    diagonal_matrix,
    eps,
    gram,
    inner,
    outer,
    padded,
    squared_norm,
    symmetric_part,
)
from gaussjax.linalg.graded import graded_svd, svd_of_product
from gaussjax.linalg.kinks import no_derivative, with_ties
from gaussjax.linalg.orthogonal import decompose, orthogonalize
from gaussjax.linalg.primitive import Kernel, Target
from gaussjax.linalg.product import Matrix, matmul
from gaussjax.linalg.semidefinite import semidefinite_root

# The library's solvers serve while they lose no more than these factors of accuracy.
_EIGEN_SPREAD = 2.0**8
_ALIGNMENT_SPREAD = 2.0**10
# Eigenvalues are tied if they agree to this many roundings of their own size, plus the second
# number of roundings of whatever limits their accuracy.
_TIE, _TIE_IN_NOISE = 64, 4


class Spectrum(NamedTuple):
    """Some eigenvalues, and their eigenvectors as columns."""

    values: Float[Array, "... k"]
    vectors: Float[Array, "... d k"]


def spectrum(base: Matrix, factor: Matrix | None, k: int, smallest: bool) -> Spectrum:
    """The k largest or smallest eigenpairs of a semidefinite matrix, in that order.

    The matrix is `base` if there is no `factor` F. Otherwise it is diag(`base`) + F F^T, where
    `base` has one column or none.
    """
    operands = [base] if factor is None else [base, factor]
    blocks, vectors, tied, _ = _eigen(*operands, k=k, smallest=smallest, cut=None)
    is_coupled = _clusters(tied) & ~np.eye(base.shape[-2], dtype=bool)
    turning = no_derivative(is_coupled[..., :k], blocks[..., :k]).sum(-2, keepdims=True)
    values = with_ties(diagonal(blocks)[..., :k], tied[..., 0, :k] != 0, coupled=True)
    return Spectrum(values, vectors[..., :k] + turning)


def leading_basis(factor: Matrix, k: int) -> Square:
    """The eigenvectors of F F^T, for a function of the space that the first k of them span."""
    factor = padded(factor, after=max(factor.shape[-2] - factor.shape[-1], 0))
    blocks, vectors, tied, _ = _eigen(factor[..., :0], factor, k=k, smallest=False, cut=k)
    values = diagonal(lax.stop_gradient(blocks))
    # A tie across the cut leaves no derivative, unless it is among values that are only rounding.
    is_cut = (tied[..., 0, k - 1] != 0) & (values[..., k] > eps(values) * values[..., 0]) & (k > 0)
    return vectors + no_derivative(is_cut, blocks[..., k - 1, k])[..., None, None]


def spectrum_of_gram(factor: Matrix, k: int) -> Spectrum:
    """The k largest eigenpairs of F F^T for a tall F, from those of F^T F. O(d r^2)."""
    factor = padded(factor, after=max(k - factor.shape[-1], 0))
    values, vectors = spectrum(factor.mT[..., :0], factor.mT, k, smallest=False)
    axes, terms = matmul(factor, vectors), matmul(abs(factor), abs(vectors))
    # Beyond the rank of F that product is only rounding, and any other direction will do.
    is_null = squared_norm(axes.mT) <= (16 * eps(axes)) ** 2 * squared_norm(terms.mT)
    rows, columns = (jnp.arange(1, size + 1, dtype=axes.dtype) for size in axes.shape[-2:])
    axes = jnp.where(is_null[..., None, :], jnp.cos(outer(jnp.sqrt(rows), columns)), axes)
    return Spectrum(values, decompose(axes.mT, regular=k)[1].mT)


def _clusters(tied: Matrix) -> Bool[Array, "... d d"]:
    """Whether each pair of eigenvalues is linked by ties between neighbours."""
    labels = jnp.cumsum(1 - tied, -1) - (1 - tied)
    return labels == labels.mT


def _unless_sound(
    is_sound: Array, results: list[Array], careful: Callable[[], Sequence[Array]]
) -> list[Array]:
    """`results`, with those of `careful()` in the batch elements that need them."""

    def replaced(*results: Array) -> list[Array]:
        pairs = zip(results, careful(), strict=True)
        return [jnp.where(is_sound[..., None, None], *pair) for pair in pairs]

    return lax.cond(is_sound.all(), lambda *results: list(results), replaced, *results)


def _find_eigenpairs(
    target: Target, *operands: Matrix, k: int, smallest: bool, cut: int | None
) -> list[Array]:
    """Eigenvalues on a diagonal; eigenvectors U; whether each is tied with the next; and F^T U.

    The first k are accurate. With a `cut`, all those on one side of it count as tied.
    """
    base, factor = broadcast_matrices(operands[0], operands[-1])
    is_dense, has_diagonal = len(operands) == 1, base.shape[-1] > 0
    matrix = base if is_dense else gram(factor) + diagonal_matrix(base.sum(-1))

    def ordered(descending: Matrix) -> Matrix:
        return descending[..., ::-1] if smallest else descending

    values, vectors = jnp.linalg.eigh(matrix)
    values, largest = values[..., None, :], values[..., None, -1:]
    values, vectors = (each if smallest else each[..., ::-1] for each in (values, vectors))
    is_sound = ~(largest > _EIGEN_SPREAD * values[..., :k]).any((-2, -1))
    if is_dense and not smallest:

        def is_within_rounding() -> Array:
            # Rounding the entries of A moves an eigenvalue by up to eps |u|^T |A| |u|.
            sizes = jnp.abs(vectors[..., :k])
            slack = (sizes * matmul(jnp.abs(matrix), sizes)).sum(-2, keepdims=True)
            return ~(largest > _EIGEN_SPREAD * slack).any((-2, -1))

        is_sound = lax.cond(is_sound.all(), lambda: is_sound, is_within_rounding)

    def from_root() -> list[Array]:
        if is_dense:
            root = semidefinite_root(matrix)
        else:
            root = (
                beside(diagonal_matrix(jnp.sqrt(base[..., 0])), factor) if has_diagonal else factor
            )
        left, lengths, right = graded_svd(target, root)
        scores = right * lengths[..., None, :]
        moved = diagonal(matrix)[..., None] * left if is_dense else matmul(abs(root), abs(scores))
        results = [lengths[..., None, :] ** 2, left, abs(left * moved).sum(-2, keepdims=True)]
        if not is_dense:
            results.append(scores[..., root.shape[-1] - factor.shape[-1] :, :])
        return list(map(ordered, results))

    # Only rounding can take an eigenvalue of a semidefinite matrix under zero.
    results = [jnp.maximum(values, 0), vectors, largest + jnp.zeros_like(values)]
    results += [] if is_dense else [matmul(factor.mT, vectors)]
    values, vectors, noise, *scores = _unless_sound(is_sound, results, from_root)
    margins = eps(values) * (_TIE * values + _TIE_IN_NOISE * noise) / 2
    tied = jnp.abs(jnp.diff(values)) <= margins[..., 1:] + margins[..., :-1]
    # Nothing reads the eigenvectors past k one by one, so they need not turn among themselves.
    positions = jnp.arange(tied.shape[-1])[(None,) * (tied.ndim - 1)]
    tied |= positions >= k if cut is None else positions != cut - 1
    tied = jnp.concatenate([tied.astype(values.dtype), jnp.zeros_like(largest)], -1)
    return [diagonal_matrix(values[..., 0, :]), vectors, tied, scores[0] if scores else largest]


def _eigenpairs_like(*operands: Matrix, **options: Any) -> list[Array]:
    last = operands[-1]
    entry = last.sum((-2, -1), keepdims=True)
    square = jnp.broadcast_to(entry, (*last.shape[:-1], last.shape[-2]))
    scores = jnp.broadcast_to(entry, last.mT.shape) if len(operands) > 1 else entry
    return [square, square, square[..., :1, :], scores]


_eigen = Kernel("eigen", _find_eigenpairs, _eigenpairs_like)


@_eigen.defjvp
def _eigen_jvp(*arguments: Any, **options: Any) -> tuple:
    """With A U = U B and dU = U W, it is dB = U^T dA U + B W - W B.

    Tied eigenvectors do not turn into one another, so B takes up their coupling, and is block
    diagonal nearby. Second derivatives of the other eigenpairs depend on that.
    """
    operands, (dbase, *dfactor) = arguments[: len(arguments) // 2], arguments[len(arguments) // 2 :]
    blocks, vectors, tied, scores = results = _eigen(*operands, **options)
    moved = dscores = None
    if not dfactor:
        moved = matmul(dbase, vectors)
    elif dbase is not None and dbase.size:
        moved = dbase * vectors
    if dfactor and dfactor[0] is not None:
        # F^T U comes from the SVD: as a product it would cancel for a small eigenvalue.
        stretched = 2 * matmul(dfactor[0], scores)
        moved = stretched if moved is None else moved + stretched
        dscores = matmul(dfactor[0].mT, vectors)
    if moved is None:
        return results, [None] * 4
    change, is_tied = symmetric_part(matmul(vectors.mT, moved)), _clusters(tied)
    values = diagonal(lax.stop_gradient(blocks))
    gaps = jnp.where(is_tied, jnp.inf, values[..., :, None] - values[..., None, :])
    (turn,) = _sylvester(1 / gaps, blocks, -change, sign=-1)
    if dfactor:
        dscores = matmul(scores, turn) if dscores is None else dscores + matmul(scores, turn)
    return results, [jnp.where(is_tied, change, 0), matmul(vectors, turn), None, dscores]


# X with A X + sign X A = C, for an A that is diagonal here but not nearby. `weights` are the
# reciprocals of A[i, i] + sign A[j, j], and zero where X is.
_sylvester = Kernel(
    "sylvester",
    lambda target, weights, a, c, sign: [weights * c],
    lambda weights, a, c, sign: [c],
)


@_sylvester.defjvp
def _sylvester_jvp(
    weights: Square, a: Square, c: Square, _: None, da: Square | None, dc: Square | None, sign: int
) -> tuple:
    (solution,), change = _sylvester(weights, a, c, sign=sign), dc
    if da is not None:
        moved = matmul(da, solution) + sign * matmul(solution, da)
        change = -moved if change is None else change - moved
    return [solution], [None] if change is None else _sylvester(weights, a, change, sign=sign)


def _sylvester_transpose(
    cotangents: Sequence[Any], weights: Square, a: Square, _: Any, sign: int
) -> list[Array | None]:
    if isinstance(cotangents[0], ad.Zero):
        return [None] * 3
    return [None, None, *_sylvester(weights, a, cotangents[0], sign=sign)]


_sylvester.deftranspose(_sylvester_transpose)


def alignment(p: Matrix, q: Matrix, coarse: bool) -> Square:
    """The orthogonal O that makes |P - Q O| least: U V^T, for the SVD U S V^T of Q^T P.

    Say `coarse` if P or Q is the root of a matrix whose entries were rounded.
    """
    return _alignment(p, q, coarse=coarse)[0] if p.size and q.size else matmul(q.mT, p)


def _find_alignment(target: Target, p: Square, q: Square, coarse: bool) -> list[Array]:
    """O, V, and the singular values, which are zero if they are only rounding."""
    product = matmul(q.mT, p)
    left, values, right = jnp.linalg.svd(product)
    orthogonal, rounding = matmul(left, right), eps(values) * values[..., :1]
    is_sound = ~(values[..., 0] > _ALIGNMENT_SPREAD * values[..., -1])
    if coarse:

        def is_within_rounding() -> Array:
            # In like units, rounding the entries hides as much as the SVD does. It turns a pair
            # of singular vectors by about `rounding` / s, which adds s times its square.
            scales = jnp.sqrt(squared_norm(p)) * jnp.sqrt(squared_norm(q))
            least = jnp.where(scales > 0, scales, jnp.inf).min(-1)
            excess = (rounding * jnp.minimum(values / rounding, rounding / values)).sum(-1)
            gap = p - matmul(q, orthogonal)
            is_small = excess <= _ALIGNMENT_SPREAD * eps(values) * inner(gap, gap)
            return is_sound | is_small & (scales.max(-1) <= _ALIGNMENT_SPREAD * least)

        is_sound = lax.cond(is_sound.all(), lambda: is_sound, is_within_rounding)

    def from_pivoted_roots() -> list[Array]:
        first, second = q, p
        if q.shape[-2] > q.shape[-1]:
            lower, basis = orthogonalize(target, q.mT)
            first, second = lower.mT, matmul(basis, p)
        left, values, right = svd_of_product(target, *broadcast_matrices(first, second))
        return [matmul(left, right.mT), right, values[..., None, :]]

    results = [orthogonal, right.mT, jnp.where(values > rounding, values, 0)[..., None, :]]
    return _unless_sound(is_sound, results, from_pivoted_roots)


_alignment = Kernel(
    "alignment", _find_alignment, lambda p, q, coarse: [gram(q.mT), gram(q.mT), q[..., :1, :]]
)


@_alignment.defjvp
def _alignment_jvp(
    p: Square, q: Square, dp: Square | None, dq: Square | None, coarse: bool
) -> tuple:
    """With dO = O V W V^T for a skew W, the matrix V^T O^T Q^T P V stays symmetric."""
    orthogonal, right, values = results = _alignment(p, q, coarse=coarse)
    left = matmul(orthogonal, right)
    # Each root is turned before they meet, which keeps small directions apart from large ones.
    p, q = matmul(p, right), matmul(q, left)
    change = 0 if dp is None else matmul(q.mT, matmul(dp, right))
    change = change if dq is None else change + matmul(matmul(dq, left).mT, p)
    assert not isinstance(change, int)
    sums = values + values.mT
    weights = 1 / jnp.where(sums == 0, jnp.inf, sums)
    (turn,) = _sylvester(weights, symmetric_part(matmul(q.mT, p)), change - change.mT, sign=1)
    return results, [matmul(left, matmul(turn, right.mT)), None, None]
