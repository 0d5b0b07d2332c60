"""Truncated Taylor series of float64 arrays: exact directional derivatives with no compiler."""

import functools
import operator

import numpy as np

# Under this share of its diagonal entry, a pivot has too few digits in float64 to be trusted.
_LEAST_PIVOT = 1e-13


class Jet:
    """x(t) = terms[0] + terms[1] t + terms[2] t^2 + ..., so the n-th derivative is n! terms[n].

    A jet with one term is a constant. `scale`, if given, is the size against which the value's
    rounding is measured; arithmetic drops it.
    """

    __array_ufunc__ = None  # `array * jet` then comes here.

    def __init__(self, *terms, scale=None):
        self.terms = [np.asarray(term, float) for term in terms]
        self.value, self.scale = self.terms[0], scale

    def term(self, n):
        return self.terms[n] if n < len(self.terms) else np.zeros_like(self.value)

    def map(self, linear):
        return Jet(*map(linear, self.terms))

    def against(self, scale):
        return Jet(*self.terms, scale=scale)

    @property
    def shape(self):
        return self.value.shape

    @property
    def mT(self):
        return self.map(lambda x: x.mT)

    def __getitem__(self, index):
        return self.map(lambda x: x[index])

    def sum(self, axis):
        return self.map(lambda x: x.sum(axis))

    def diagonal(self):
        return self.map(np.linalg.diagonal)

    def __neg__(self):
        return self.map(np.negative)

    def __add__(self, other):
        return termwise(np.add, self, other)

    def __sub__(self, other):
        return termwise(np.subtract, self, other)

    def __rsub__(self, other):
        return -self + other

    def __mul__(self, other):
        return _product(np.multiply, self, lift(other))

    def __matmul__(self, other):
        return _product(np.matmul, self, lift(other))

    def __rmatmul__(self, other):
        return lift(other) @ self

    def __truediv__(self, other):
        other = lift(other)
        return _quotient(np.multiply, lambda x: x / other.value, other, self)

    def __rtruediv__(self, other):
        return lift(other) / self

    __radd__, __rmul__ = __add__, __mul__

    def through(self, value, slope, curvature):
        """f(x), from f, f' and f'' at the value."""
        first, second = self.term(1), self.term(2)
        terms = value, slope * first, slope * second + curvature * first**2 / 2
        return Jet(*terms[: len(self.terms)])

    def log(self):
        return self.through(np.log(self.value), 1 / self.value, -1 / self.value**2)

    def sqrt(self):
        root = np.sqrt(self.value)
        return self.through(root, 0.5 / root, -0.25 / root**3)


def lift(x):
    return x if isinstance(x, Jet) else Jet(x)


def termwise(linear, *operands):
    """A function that is linear in all its operands together."""
    jets = list(map(lift, operands))
    return Jet(*(linear(*(jet.term(n) for jet in jets)) for n in range(_length(*jets))))


def where(condition, a, b):
    return termwise(functools.partial(np.where, condition), a, b)


def stack(jets, axis):
    return termwise(lambda *xs: np.stack(np.broadcast_arrays(*xs), axis), *jets)


def concatenate(jets, axis, event_ndim=2):
    def joined(*xs):
        batch = np.broadcast_shapes(*(x.shape[:-event_ndim] for x in xs))
        return np.concatenate([np.broadcast_to(x, batch + x.shape[-event_ndim:]) for x in xs], axis)

    return termwise(joined, *jets)


def matvec(matrix, vector):
    return (matrix @ vector[..., None])[..., 0]


def total(*parts):
    """A sum whose rounding is measured against its parts."""
    parts = list(map(lift, parts))
    scale = sum(abs(part.value) if part.scale is None else part.scale for part in parts)
    return functools.reduce(operator.add, parts).against(scale)


def cholesky(matrix):
    """The lower factor, or NaN where the matrix is not definite to the digits of float64."""
    a, d = matrix.value, matrix.shape[-1]
    lower = np.zeros_like(a)
    for j in range(d):
        column = a[..., j:, j] - np.einsum("...ik,...k", lower[..., j:, :j], lower[..., j, :j])
        pivot = np.where(column[..., 0] > _LEAST_PIVOT * a[..., j, j], column[..., 0], np.nan)
        lower[..., j:, j] = column / np.sqrt(pivot)[..., None]
    terms = [np.where(np.isnan(lower[..., -1:, -1:]), np.nan, lower)]
    for n in range(1, len(matrix.terms)):
        rest = matrix.terms[n] - sum(terms[j] @ terms[n - j].mT for j in range(1, n))
        whitened = _substitute(lower, _substitute(lower, rest).mT)
        terms.append(lower @ (whitened * (np.tri(d) - np.eye(d) / 2)))
    return Jet(*terms)


def solve_lower(lower, columns):
    return _quotient(np.matmul, functools.partial(_substitute, lower.value), lower, lift(columns))


def solve(matrix, columns):
    """A^-1 B for a square A of any kind, or NaN where it is singular."""
    is_regular = np.isfinite(np.linalg.slogdet(matrix.value)[1])[..., None, None]
    regular = np.where(is_regular, matrix.value, np.eye(matrix.shape[-1]))

    def divide(x):
        return np.where(is_regular, np.linalg.solve(regular, x), np.nan)

    return _quotient(np.matmul, divide, matrix, lift(columns))


def slogdet(matrix):
    sign, value = np.linalg.slogdet(matrix.value)
    ratio = solve(Jet(matrix.value), matrix)
    first, second = ratio.term(1), ratio.term(2)
    terms = value, np.linalg.trace(first), np.linalg.trace(second - first @ first / 2)
    return Jet(sign), Jet(*terms[: len(matrix.terms)])


def eigh(matrix):
    """Descending eigenvalues and their vectors. Derivatives are not finite at a tie."""
    values, basis = _eigh(matrix.value)
    rotated, eye = (basis.mT @ matrix @ basis).terms, np.eye(matrix.shape[-1])
    gaps = values[..., None, :] - values[..., None] + eye
    spectra, turns = [values], [eye]
    for n in range(1, len(rotated)):
        rest = sum(rotated[j] @ turns[n - j] for j in range(1, n + 1))
        rest = rest - sum(turns[n - j] * spectra[j][..., None, :] for j in range(1, n))
        overlap = sum(turns[j].mT @ turns[n - j] for j in range(1, n))
        spectra.append(np.linalg.diagonal(rest))
        turns.append(np.where(eye, -overlap / 2, rest / gaps))
    return Jet(*spectra), basis @ Jet(*turns)


def trace_of_root(matrix):
    """tr A^1/2, which is smooth at tied eigenvalues too."""
    values, basis = _eigh(matrix.value)
    rotated, roots = (basis.mT @ matrix @ basis).terms, np.sqrt(values)
    terms = [roots[..., None] * np.eye(matrix.shape[-1])]
    for n in range(1, len(rotated)):
        rest = rotated[n] - sum(terms[j] @ terms[n - j] for j in range(1, n))
        terms.append(rest / (roots[..., None] + roots[..., None, :]))
    return Jet(*terms).diagonal().sum(-1)


def _eigh(matrix):
    is_finite = np.isfinite(matrix).all((-2, -1))[..., None]
    values, basis = np.linalg.eigh(np.where(is_finite[..., None], matrix, 0))
    return np.where(is_finite, values[..., ::-1], np.nan), basis[..., ::-1]


def _length(*jets):
    return max(len(jet.terms) for jet in jets)


def _product(times, a, b):
    def term(n):
        pairs = [(j, n - j) for j in range(len(a.terms)) if 0 <= n - j < len(b.terms)]
        return functools.reduce(np.add, (times(a.terms[i], b.terms[j]) for i, j in pairs))

    return Jet(*map(term, range(_length(a, b))))


def _quotient(times, divide, a, b):
    """The x for which `times`(a, x) = b, where `divide` undoes the product by a's value."""
    terms = []
    for n in range(_length(a, b)):
        known = (times(a.terms[j], terms[n - j]) for j in range(1, min(n + 1, len(a.terms))))
        terms.append(divide(b.term(n) - sum(known)))
    return Jet(*terms)


def _substitute(lower, columns):
    batch = np.broadcast_shapes(lower.shape[:-2], columns.shape[:-2])
    x = np.zeros(batch + columns.shape[-2:])
    for j in range(lower.shape[-1]):
        known = np.einsum("...k,...kc->...c", lower[..., j, :j], x[..., :j, :])
        x[..., j, :] = (columns[..., j, :] - known) / lower[..., j, j, None]
    return x
