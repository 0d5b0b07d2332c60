"""The one QR: R = L Q, for a lower triangular L and a Q with orthonormal rows.

L is a root of R R^T that never forms or subtracts covariances. The algorithm is modified
Gram-Schmidt on the rows, which `one_pass` runs in the form that suits their shape:

    for j in range(d):
        L[j, j] = norm(R[j]);  Q[j] = R[j] / L[j, j]
        L[j + 1 :, j] = R[j + 1 :] @ Q[j];  R[j + 1 :] -= outer(L[j + 1 :, j], Q[j])

Its derivative. From dR = dL Q + L dQ, with W = dQ Q^T, which is skew since Q Q^T = I,

    dL = dR Q^T - L W.

Any skew W gives the same d(L L^T). The one that keeps dL triangular makes L^-1 dL triangular too,
so it has the strict upper triangle of L^-1 dR Q^T. That divides by the pivots. A row whose pivot is
only rounding is left out, and there dL is not triangular: `tangents` has what its readers do.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from gaussjax.core.calls import compiled
from gaussjax.core.inputs import Values
from gaussjax.core.shapes import check_matrix
from gaussjax.linalg import lanes, loops
from gaussjax.linalg.arrays import Square, diagonal, eps, eye_like, gram, lower_blocks, padded
from gaussjax.linalg.kinks import no_second_derivative
from gaussjax.linalg.memory import materialize
from gaussjax.linalg.primitive import Kernel, Target, redone, with_batch_of, with_type_of
from gaussjax.linalg.product import Matrix, matmul
from gaussjax.linalg.schedule import avoids_library, batch_size, in_lanes
from gaussjax.linalg.tangents import live_rows, solve_live, steady_rows, straightening_turn
from gaussjax.linalg.triangular import solve_lower

# Each pass finds pivots that are smaller by a factor of eps.
_PASSES = 3
# LAPACK adds the terms of a product in order, so longer rows are triangularised in pieces.
_LONGEST_ROW = 2**13


@compiled()
def triangularize(root: Values) -> Float[Array, "... d d"]:
    """The lower triangular L with L L^T = R R^T and a non-negative diagonal.

    `root` is d x m, of any rank. Functions of L L^T get right gradients at any rank. O(d^2 m).
    """
    check_matrix("root", root)
    return root_of_gram(root)


def root_of_gram(root: Matrix) -> Square:
    """`triangularize`, for arrays that need no check.

    If L and R could both gain rank, R R^T has a curvature that L cannot show, so L's is NaN.
    """
    lower = lower_root(root)
    if root.size == 0:
        return lower
    fixed = lax.stop_gradient(lower)
    rank = steady_rows(fixed, live_rows(fixed)).sum(-1)
    return lower + no_second_derivative(rank < min(root.shape[-2:]), root)


def lower_root(root: Matrix, regular: int | Array = 0, rare: bool = False) -> Square:
    """`root_of_gram`, where no change in the input can raise the rank."""
    return _first_of_qr(1, root, regular, rare)[0]


def decompose(root: Matrix, regular: int | Array = 0, rare: bool = False) -> Sequence[Array]:
    """L, and Q with orthonormal rows, for which R = L Q.

    The first `regular` rows are known to be independent. Say `rare` in a branch that seldom runs,
    for the form that is quickest to compile.
    """
    return _first_of_qr(2, root, regular, rare)


def _first_of_qr(count: int, root: Matrix, regular: int | Array, rare: bool) -> Sequence[Array]:
    if root.size == 0:
        return [gram(root), root][:count]
    regular = jnp.asarray(regular, root.dtype)[..., None, None]
    return _decompose(regular, root, count=count, rare=rare)


def overlaps(basis: Matrix) -> Square:
    """The unit triangle whose solves project on the rows of Q one after another.

    Q is orthonormal only to eps times the condition number. Projecting as Gram-Schmidt did makes
    what follows as accurate as with Householder's.
    """
    return jnp.tril(gram(basis), -1) + eye_like(basis)


class Conditional(NamedTuple):
    """The blocks of the triangular root of a joint covariance of (y, x).

    With u = given^-1 (y - E y), x given y has mean E x + cross u and covariance rest rest^T.
    """

    given: Float[Array, "... k k"]
    cross: Float[Array, "... d k"]
    rest: Float[Array, "... d d"]

    @classmethod
    def split(cls, lower: Square, k: int) -> "Conditional":
        """Cuts a joint root after its first `k` coordinates."""
        return cls(lower[..., :k, :k], lower[..., k:, :k], lower[..., k:, k:])

    def joined(self) -> Square:
        """The inverse of `split`."""
        return lower_blocks([[self.given], [self.cross, self.rest]])


def conditional_root(given: Matrix, other: Matrix) -> Conditional:
    """Triangularises the joint root [given; other], whose `given` rows are independent."""
    k = given.shape[-2]
    return Conditional.split(lower_root(lower_blocks([[given], [other]]), regular=k), k)


def rotation(root: Matrix) -> Square:
    """An orthogonal T for which R T is lower triangular with a non-negative diagonal."""
    return _rotation(root)[0]


def orthogonalize(target: Target, root: Matrix, count: int = 2) -> list[Array]:
    """The first `count` results of `decompose`.

    A pass leaves rounding of eps times each row, partly along the rows before it. That inflates a
    pivot by its square, which counts once the pivot is under sqrt(eps) of its row.
    """
    share = eps(root) ** 0.5

    def checked_in_lanes(root: lanes.Lanes) -> list[Array]:
        def again() -> list[Array]:
            # In lanes too: a transpose here would set the layout of the common path.
            steps = lanes.gram_schmidt, lanes.product, lanes.has_small_pivot
            return _in_passes(*steps, lanes.identity_for(root), root)[:count]

        lower, basis = _unrolled(target, root)
        return redone(lanes.has_small_pivot(lower, share), again, [lower, basis][:count])

    if root.shape[-2] == 1:
        return one_pass(target, root)[:count]
    if _unrolls(target, root):
        return list(in_lanes(target, checked_in_lanes, root))
    first = one_pass(target, root)[:count]
    is_needed = _has_cancelled(first[0], share)
    return redone(is_needed, lambda: orthogonalize_slowly(target, root)[:count], first)


def orthogonalize_slowly(target: Target, root: Matrix) -> list[Array]:
    """`orthogonalize` for rare branches, in the least code. It makes at least two passes."""
    steps = functools.partial(one_pass, target, compact=True), matmul, _has_cancelled
    return _in_passes(*steps, with_batch_of(eye_like(root), root), root)


def _in_passes(
    one: Callable, multiply: Callable, has_cancelled: Callable, identity: Array, root: Array
) -> list[Array]:
    """Each pass after the first is over the basis, until one changes its lengths little."""

    def repeat(state: tuple) -> tuple:
        count, _, lower, basis = state
        correction, basis = one(basis)
        return count + 1, has_cancelled(correction, 1 / 2), multiply(lower, correction), basis

    def goes_on(state: tuple) -> Array:
        return (state[0] < 2) | (state[0] < _PASSES) & state[1]

    start = *(with_type_of(each, root) for each in (jnp.int32(0), jnp.bool(True))), identity, root
    return list(lax.while_loop(goes_on, repeat, start)[2:])


def _has_cancelled(lower: Square, share: float) -> Bool[Array, ""]:
    pivots = diagonal(lower)[..., None]
    return ((pivots > 0) & (pivots < share * jnp.abs(lower))).any()


def one_pass(target: Target, root: Matrix, compact: bool = False) -> list[Array]:
    """Modified Gram-Schmidt. The `compact` form is the quickest to compile."""
    if _suits_loops(target, root):
        return list(loops.gram_schmidt(root))
    if _unrolls(target, root) and not compact:
        return list(in_lanes(target, functools.partial(_unrolled, target), root))
    if _suits_lanes(target, root):
        return list(in_lanes(target, lanes.gram_schmidt, root))
    return _by_reflections(root)


def _suits_loops(target: Target, root: Matrix) -> bool:
    d, width = root.shape[-2:]
    return target.cpu and batch_size(root) == 1 and 4 < d <= 12 and width <= 20


def _suits_lanes(target: Target, root: Matrix) -> bool:
    return avoids_library(target, root, 16, 12) and (target.partitioned or root.shape[-1] <= 256)


def _unrolls(target: Target, root: Matrix) -> bool:
    d, width = root.shape[-2:]
    is_small = d <= 4 or not target.cpu or (d <= 12 and batch_size(root) >= 256)
    return is_small and width <= 32 and _suits_lanes(target, root)


def _unrolled(target: Target, root: lanes.Lanes) -> tuple[lanes.Lanes, lanes.Lanes]:
    return lanes.gram_schmidt_unrolled(root, functools.partial(materialize, target))


def _by_reflections(root: Matrix) -> list[Array]:
    d, width = root.shape[-2:]

    def reflect(root: Matrix) -> list[Array]:
        # Householder QR of [0; R^T] is Gram-Schmidt on R: small entries keep their relative
        # accuracy in any column order, and the reflectors are the basis.
        packed, _ = jnp.linalg.qr(padded(root, before=d).mT, mode="raw")
        lower = jnp.tril(packed[..., :d])
        signs = jnp.sign(diagonal(lower))
        return [lower * signs[..., None, :], -signs[..., None] * packed[..., d:]]

    if (count := -(-width // max(_LONGEST_ROW, 8 * d))) == 1:
        return reflect(root)

    def pieces(x: Matrix) -> Matrix:
        return jnp.moveaxis(x.reshape(*x.shape[:-1], count, -1), -2, -3)

    def whole(x: Matrix) -> Matrix:
        return jnp.moveaxis(x, -3, -2).reshape(*root.shape[:-1], -1)

    lowers, bases = reflect(pieces(padded(root, after=-width % count)))
    lower, weights = _by_reflections(whole(lowers))
    return [lower, whole(matmul(pieces(weights), bases))[..., :width]]


def _rotate(target: Target, root: Matrix) -> list[Array]:
    transform = jnp.linalg.qr(root.mT, "complete").Q
    d, width = root.shape[-2:]
    pivots = (root * transform[..., :d].mT).sum(-1)[..., None, :]
    return [jnp.where(padded(pivots, after=width - d) < 0, -transform, transform)]


def _square_like(root: Matrix, size: int) -> Square:
    return jnp.broadcast_to(root[..., :1, :1], (*root.shape[:-2], size, size))


_decompose = Kernel(
    "decompose",
    lambda target, regular, root, count, rare: (
        orthogonalize_slowly(target, root)[:count] if rare else orthogonalize(target, root, count)
    ),
    lambda regular, root, count, rare: [_square_like(root, root.shape[-2]), root][:count],
)
_rotation = Kernel("rotation", _rotate, lambda root: [_square_like(root, root.shape[-1])])


@_decompose.defjvp
def _decompose_jvp(
    regular: Array, root: Matrix, _: None, tangent: Matrix, count: int, rare: bool
) -> tuple:
    lower, basis = _decompose(regular, root, count=2, rare=rare)
    live = live_rows(lower, regular[..., 0])
    change = solve_lower(overlaps(basis), matmul(basis, tangent.mT)).mT
    dlower = change - matmul(lower, straightening_turn(lower, change, live))
    if count == 1:
        return [lower], [dlower]
    dbasis = solve_live(lower, tangent - matmul(dlower, basis), steady_rows(lower, live))
    return [lower, basis], [dlower, dbasis]


@_rotation.defjvp
def _rotation_jvp(root: Matrix, tangent: Matrix) -> tuple[list[Array], list[Array]]:
    transform = rotation(root)
    lower = jnp.tril(matmul(root, transform[..., : root.shape[-2]]))
    turn = straightening_turn(lower, matmul(tangent, transform), live_rows(lower))
    return [transform], [-matmul(transform, turn)]
