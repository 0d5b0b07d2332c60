"""Calls on structures, and the kernels of `gaussjax.linalg`."""

import numpy as np

from sweep import oracle
from sweep.calls.registry import covers, of
from sweep.operands import MANY_ROWS
from sweep.oracle.matrices import outer
from sweep.terms import function, method

# Structures


@covers(*of("Structure", "to_dense diagonal logdet inverse"))
def whole_matrix(o, name):
    return method(name, o.structure(o.size()))


@covers(*of("Structure", "matvec solve"))
def matrix_and_vector(o, name):
    matrix = o.structure(o.size())
    return method(
        name, matrix, o.covector(matrix.exact if name == "matvec" else matrix.exact.inverse())
    )


@covers("Structure.add_diagonal")
def add_diagonal(o, name):
    matrix = o.structure(dim := o.size())
    diag = (
        o.numbers.variances(dim)
        * (o.numbers.units(dim) * o.numbers.decades("sharp", -3, -1, 1)) ** 2
    )
    return method(name, matrix, o.input("diag", diag, diag))


@covers("Structure.rank_update", weight=2)
def rank_update(o, name):
    matrix, downdate = o.structure(o.size()), o.maybe()
    return method(name, matrix, _vectors(o, matrix.exact, downdate), downdate=downdate)


def _vectors(o, matrix, downdate):
    count, units = o.size(), o.numbers.units(matrix.dim)[..., None]
    if downdate:
        return o.array("vectors", o.removable(matrix, count), matrix.spread[..., None])
    return o.array("vectors", units * o.numbers.matrix(matrix.dim, count), units)


@covers(*of("Structure", "__mul__ __rmul__"))
def multiples(o, name):
    multiple = o.numbers.variances(1)[..., 0] * o.numbers.decades("vague", 2, 8, 0)
    return method(name, o.structure(o.size()), o.scalar("multiple", multiple))


@covers(*of("Structure", "__add__ __radd__"))
def sums(o, name):
    dim = o.size()
    if o.maybe():
        return method(name, *o.twice(lambda: o.structure(dim)))
    return method(name, o.structure(dim), o.structure(dim))


@covers(*of("Structure", "__matmul__ __rmatmul__"))
def products(o, name):
    matrix = o.structure(dim := o.size())
    steps = 1 / o.numbers.units(dim)[..., None]
    x = steps * o.numbers.matrix(dim, o.size(most=6))
    return method(name, matrix, o.input("x", *((x, steps) if name[2] == "m" else (x.mT, steps.mT))))


@covers("Structure.compress")
def compress(o, name):
    # The textbook formula whitens by the diagonal.
    o.numbers.without("zeros")
    return method(name, o.structure(o.size(least=3), kinds=["LowRank"]), o.choose(1, 1, 2, 4))


@covers("Diagonal.from_stddev")
def from_stddev(o, name):
    stddev = o.numbers.units(dim := o.size()) * o.numbers.variances(dim)
    return function("Diagonal.from_stddev", o.input("stddev", stddev, stddev))


# Kernels


@covers("linalg.triangularize")
def triangularize(o, name):
    dim = o.size()
    columns = o.choose(*MANY_ROWS[:4]) if o.is_large(0.1) else dim + o.choose(0, o.size())
    units = o.numbers.units(dim)[..., None]
    return function(
        f"linalg.{name}", o.array("root", units * o.numbers.matrix(dim, columns), units)
    )


@covers("linalg.cholesky_update", weight=2)
def cholesky_update(o, name):
    dim, downdate, lower = o.size(), o.maybe(), o.maybe(0.75)
    values = o.numbers.lower(dim, 4) * o.numbers.units(dim)[..., None]
    steps = np.linalg.norm(values, axis=-1, keepdims=True) * np.tri(dim)
    factor = o.array("factor", *((values, steps) if lower else (values.mT, steps.mT)))
    root = factor.exact if lower else factor.exact.mT
    vectors = _vectors(o, oracle.Cholesky(root), downdate)
    return function(f"linalg.{name}", factor, vectors, downdate=downdate, lower=lower)


def _square(o, dim):
    """Plain numbers: a matrix with no symmetry, and the units of its entries."""
    lower, units = o.numbers.lower(dim, 2), o.numbers.units(dim)
    return lower @ (lower.mT + o.numbers.entries(dim, dim) / 2 / dim), outer(units, units)


@covers(*of("linalg", "sherman_morrison woodbury slogdet_update"))
def inverse_updates(o, name):
    numbers, dim = o.numbers, o.size()
    values, units = _square(o, dim)
    units = units * numbers.decades("vague", 2, 8, 2)
    inverse, steps = o.array("inverse", values * units, units), 1 / numbers.units(dim)
    if name == "sherman_morrison":
        u, v = (o.input(side, steps * numbers.entries(dim), steps, kind="side") for side in "uu")
    else:
        count, steps = o.size(most=dim), steps[..., None]
        u, v = (
            o.input(side, steps * numbers.matrix(dim, count), steps, kind="side") for side in "uu"
        )
    return function(f"linalg.{name}", inverse, u, v)


@covers(*of("linalg", "schur_complement block_inverse"))
def blocks(o, name):
    split = o.size(most=65)
    values, units = _square(o, split + o.size(most=65))
    halves = slice(None, split), slice(split, None)
    blocks = [(..., rows, columns) for rows in halves for columns in halves]
    arrays = [o.array("abcd"[i], (values * units)[at], units[at]) for i, at in enumerate(blocks)]
    return function(f"linalg.{name}", *arrays)
