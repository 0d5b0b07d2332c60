"""Every structure as the dense symmetric matrix that it means."""

from functools import cached_property

import numpy as np

from sweep import jet
from sweep.jet import Jet, matvec, where


def outer(a, b):
    return a[..., :, None] * b[..., None, :]


def gram(root):
    return root @ root.mT


def dot(a, b):
    return (a * b).sum(-1)


def nan_unless(condition, x):
    return x * np.where(condition, 1, np.nan)


class Matrix:
    """A symmetric matrix A. All that needs an inverse goes through its Cholesky factor L."""

    def __init__(self, dense):
        self.dense, self.dim = (dense + dense.mT) * 0.5, dense.shape[-1]

    @cached_property
    def lower(self):
        return jet.cholesky(self.dense)

    @property
    def spread(self):
        """The root of the diagonal, as plain numbers: the natural scale of each coordinate."""
        return np.sqrt(abs(self.diagonal().value))

    def to_dense(self):
        return self.dense.against(outer(self.spread, self.spread) + abs(self.dense.value))

    def diagonal(self):
        return self.dense.diagonal()

    def inverse(self):
        return Inverse(self)

    def whiten(self, columns):
        return jet.solve_lower(self.lower, columns)

    def distance_squared(self, x):
        whitened = self.whiten(x[..., None])[..., 0]
        return dot(whitened, whitened)

    def divide(self, columns):
        """A^-1 B. Reversing the coordinates makes L^T lower triangular."""
        upper, whitened = self.lower.mT, self.whiten(columns)
        return jet.solve_lower(upper[..., ::-1, ::-1], whitened[..., ::-1, :])[..., ::-1, :]

    def log_pivots(self):
        return 2 * self.lower.diagonal().log()

    def logdet(self):
        logs = self.log_pivots()
        return logs.sum(-1).against((1 + abs(logs.value)).sum(-1))

    def matvec(self, x):
        product = matvec(self.dense, x)
        length = np.sqrt(abs(dot(x.value, product.value)))[..., None]
        return product.against(abs(product.value) + self.spread * length)

    def solve(self, x):
        return self.inverse().matvec(x)

    def add_diagonal(self, diag):
        return Matrix(self.dense + Diagonal(diag).dense)

    def rank_update(self, vectors, downdate=False):
        if downdate:
            return Matrix(self.dense - gram(vectors)).checked()
        return Matrix(self.dense + gram(vectors))

    def __mul__(self, multiple):
        return Matrix(self.dense * multiple[..., None, None])

    def __add__(self, other):
        return Matrix(self.dense + other.dense)

    def __matmul__(self, columns):
        products = [self.matvec(columns[..., j]) for j in range(columns.shape[-1])]
        return jet.stack(products, -1).against(np.stack([each.scale for each in products], -1))

    def __rmatmul__(self, rows):
        product = self @ rows.mT
        return product.mT.against(product.scale.mT)

    __rmul__, __radd__ = __mul__, __add__

    def block(self, rows, columns):
        return self.dense[..., rows, :][..., columns]

    def restrict(self, mask):
        """The block under `mask`, continued by the identity."""
        return Matrix(where(outer(mask, mask), self.dense, np.eye(self.dim)))

    def checked(self):
        """NaN unless it is definite apart from rows of zeros."""
        return Matrix(nan_unless(np.isfinite(self._live_root()[..., :1, :1]), self.dense))

    def colour(self, noise):
        """A draw with this covariance, as plain numbers. Where it is singular, a nearby point."""
        coloured = matvec(self._live_root(), noise) * (self.spread > 0)
        return np.where(np.isfinite(coloured), coloured, self.spread * noise)

    def _live_root(self):
        return Matrix(Jet(self.dense.value)).restrict(self.spread != 0).lower.value


class Inverse(Matrix):
    """K^-1, formed only when it is needed."""

    def __init__(self, inner):
        self.inner, self.dim = inner, inner.dim

    @cached_property
    def dense(self):
        return gram(self.inner.whiten(Jet(np.eye(self.dim))).mT)

    def inverse(self):
        return self.inner

    def log_pivots(self):
        return -self.inner.log_pivots()

    def compress(self, rank):
        return self.inner.compress(rank).inverse()


class Diagonal(Matrix):
    """It makes no d x d array in `update`, so that a design may have very many rows."""

    def __init__(self, diag):
        self.diag, self.dim = diag, diag.shape[-1]

    @classmethod
    def from_stddev(cls, stddev):
        return cls(stddev * stddev)

    @cached_property
    def dense(self):
        return self.diag[..., None] * np.eye(self.dim)

    def diagonal(self):
        return self.diag

    def inverse(self):
        return Diagonal(1 / self.diag)

    def whiten(self, columns):
        return columns / self.diag.sqrt()[..., None]

    def log_pivots(self):
        return self.diag.log()

    def restrict(self, mask):
        return Diagonal(where(mask, self.diag, 1))

    def checked(self):
        return self

    def colour(self, noise):
        return self.spread * noise


def Dense(matrix):
    return Matrix(matrix).checked()


def Cholesky(lower):
    return Matrix(gram(lower)).checked()


class LowRank(Matrix):
    def __init__(self, diag, factor):
        self.diag, self.factor = diag, factor
        if diag is None:
            super().__init__(gram(factor))
        else:
            super().__init__(Matrix(Diagonal(diag).dense + gram(factor)).checked().dense)

    def compress(self, rank):
        whitened = self.factor / self.diag.sqrt()[..., None]
        turned = self.factor @ jet.eigh(gram(whitened.mT))[1]
        rest = turned[..., rank:]
        return Matrix(Diagonal(self.diag + dot(rest, rest)).dense + gram(turned[..., :rank]))


def Isotropic(variance, dim):
    return Diagonal(variance[..., None] * np.ones(dim))


def BlockDiagonal(*blocks):
    units = np.split(np.eye(sum(b.dim for b in blocks)), np.cumsum([b.dim for b in blocks]))
    return Matrix(sum(u.T @ block.dense @ u for u, block in zip(units, blocks, strict=False)))


def Kronecker(a, b, shift=None):
    dim, product = a.dim * b.dim, a.dense[..., :, None, :, None] * b.dense[..., None, :, None, :]
    matrix = Matrix(product.map(lambda x: x.reshape(*x.shape[:-4], dim, dim)))
    return matrix if shift is None else matrix + Isotropic(shift, dim)
