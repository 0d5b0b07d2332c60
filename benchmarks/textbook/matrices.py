"""Each structure as people write it by hand, with the names that gaussjax gives its calls."""

import dataclasses
from functools import cached_property

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve, solve_triangular

from benchmarks.textbook import matvec, regress


def pytree(cls):
    return jax.tree_util.register_dataclass(dataclasses.dataclass(cls))


def on_vector(function, x, *options):
    return function(x[..., None], *options)[..., 0]


def _diagonal(a):
    return jnp.diagonal(a, axis1=-2, axis2=-1)


def _eye(a):
    return jnp.broadcast_to(jnp.eye(a.shape[-1], dtype=a.dtype), a.shape)


class Matrix:
    """Subclasses give `times` and `divide` by A, and `root` and `unroot` by R or its transpose."""

    def matvec(self, x):
        return on_vector(self.times, x)

    def solve(self, x):
        return on_vector(self.divide, x)

    def __mul__(self, multiple):
        roots = {"lower": jnp.sqrt(multiple), "factor": jnp.sqrt(multiple)}

        def scaled(name, leaf):
            by = roots.get(name, multiple)
            return leaf * by.reshape(by.shape + (1,) * (leaf.ndim - by.ndim))

        return type(self)(
            *(scaled(f.name, getattr(self, f.name)) for f in dataclasses.fields(self))
        )

    def __add__(self, other):
        return self.plus(other)

    def __matmul__(self, columns):
        return self.times(columns)

    def inverse(self):
        return Inverse(self)

    def quadratic(self, x):
        return (on_vector(self.unroot, x) ** 2).sum(-1)

    def sample(self, key, mean):
        return mean + on_vector(self.root, jax.random.normal(key, mean.shape, mean.dtype))

    def sandwich(self, a):
        return a @ self.times(a.mT)

    def plus(self, other):
        return Dense(self.to_dense() + other.to_dense())

    def scaled(self, factor):
        return jax.tree.map(lambda leaf: leaf * factor, self)

    def pull(self, rows, columns, x):
        return matvec(self.to_dense()[..., rows, columns], x)

    def add_diagonal(self, diag):
        return self.plus(Diagonal(diag))

    def rank_update(self, u, downdate=False):
        return Dense(self.to_dense() + (-u if downdate else u) @ u.mT)

    def restrict(self, mask):
        matrix = self.to_dense()
        return Dense(jnp.where(mask[..., None] & mask[..., None, :], matrix, _eye(matrix)))

    def impute(self, mask, x):
        matrix = self.to_dense()
        cross = jnp.where(mask[..., None], matrix, 0)
        shift, schur, _ = regress(Dense(matrix).restrict(mask).matrix, cross, matrix, x)
        return shift, Dense(schur)

    def factorize(self):
        return Cholesky(jnp.linalg.cholesky(self.to_dense()))


class _Triangular(Matrix):
    def divide(self, columns):
        return cho_solve((self.lower, True), columns)

    def root(self, columns, transpose=False):
        return (self.lower.mT if transpose else self.lower) @ columns

    def unroot(self, columns, transpose=False):
        return solve_triangular(self.lower, columns, int(transpose), lower=True)

    def logdet(self):
        return 2 * jnp.log(_diagonal(self.lower)).sum(-1)

    def inverse_dense(self):
        return self.divide(_eye(self.lower))

    def inverse_diagonal(self):
        return (self.unroot(_eye(self.lower)) ** 2).sum(-2)

    def trace_of_solve(self, other):
        return (self.unroot(other.lower) ** 2).sum((-2, -1))

    def factorize(self):
        return Cholesky(self.lower)


@pytree
class Dense(_Triangular):
    matrix: jax.Array

    @cached_property
    def lower(self):
        return jnp.linalg.cholesky(self.matrix)

    def to_dense(self):
        return self.matrix

    def diagonal(self):
        return _diagonal(self.matrix)

    def times(self, columns):
        return self.matrix @ columns

    def scaled(self, factor):
        return Dense(self.matrix * factor**2)

    def block(self, kept, _):
        return Dense(self.matrix[..., kept, kept])

    def schur(self, given, rest, x):
        blocks = (self.matrix[..., *at] for at in ((given, given), (given, rest), (rest, rest)))
        shift, schur, _ = regress(*blocks, x)
        return shift, Dense(schur)


@pytree
class Cholesky(_Triangular):
    lower: jax.Array

    def to_dense(self):
        return self.lower @ self.lower.mT

    def diagonal(self):
        return (self.lower**2).sum(-1)

    def times(self, columns):
        return self.lower @ (self.lower.mT @ columns)

    def sandwich(self, a):
        root = a @ self.lower
        return root @ root.mT

    def pull(self, rows, columns, x):
        return matvec(self.lower[..., rows, :], matvec(self.lower[..., columns, :].mT, x))

    def add_diagonal(self, diag):
        return super().add_diagonal(diag).factorize()

    def rank_update(self, u, downdate=False):
        return super().rank_update(u, downdate).factorize()

    def block(self, kept, _):
        rows = self.lower[..., kept, :]
        return Cholesky(rows[..., kept]) if kept.start == 0 else Dense(rows @ rows.mT)

    def schur(self, given, rest, x):
        if given.start:
            return Dense(self.to_dense()).schur(given, rest, x)
        whitened = on_vector(self.block(given, rest).unroot, x)
        return matvec(self.lower[..., rest, given], whitened), Cholesky(self.lower[..., rest, rest])


@pytree
class Diagonal(Matrix):
    diag: jax.Array

    def to_dense(self):
        return self.diag[..., None] * jnp.eye(self.diag.shape[-1], dtype=self.diag.dtype)

    def inverse(self):
        return Diagonal(1 / self.diag)

    def diagonal(self):
        return self.diag

    def inverse_diagonal(self):
        return 1 / self.diag

    def times(self, columns):
        return self.diag[..., None] * columns

    def divide(self, columns):
        return columns / self.diag[..., None]

    def root(self, columns, transpose=False):
        return jnp.sqrt(self.diag)[..., None] * columns

    def unroot(self, columns, transpose=False):
        return jax.lax.rsqrt(self.diag)[..., None] * columns

    def quadratic(self, x):
        return (x**2 / self.diag).sum(-1)

    def logdet(self):
        return jnp.log(self.diag).sum(-1)

    def trace_of_solve(self, other):
        return (other.diagonal() / self.diag).sum(-1)

    def plus(self, other):
        return Diagonal(self.diag + other.diag)

    def scaled(self, factor):
        return Diagonal(self.diag * factor**2)

    def pull(self, rows, columns, x):
        return jnp.zeros_like(self.diag[..., rows])

    def rank_update(self, u, downdate=False):
        return self.inverse().inverse_downdate(u) if downdate else LowRank(self.diag, u)

    def inverse_downdate(self, u):
        moved = self.times(u)
        vectors = Dense(_eye(u.mT @ u) - u.mT @ moved).unroot(moved.mT).mT
        return LowRank(self.diag, vectors).inverse()

    def block(self, kept, _):
        return Diagonal(self.diag[..., kept])

    def schur(self, given, rest, x):
        return self.pull(rest, given, x), self.block(rest, given)

    def restrict(self, mask):
        return Diagonal(jnp.where(mask, self.diag, 1))

    def impute(self, mask, x):
        return x, Diagonal(jnp.where(mask, 0, self.diag))

    def factorize(self):
        return Cholesky(Diagonal(jnp.sqrt(self.diag)).to_dense())


@pytree
class LowRank(Matrix):
    """By Woodbury's identity."""

    diag: jax.Array
    factor: jax.Array

    @cached_property
    def weighted(self):
        return self.factor / self.diag[..., None]

    @cached_property
    def capacitance(self):
        product = self.factor.mT @ self.weighted
        return Dense(_eye(product) + product)

    @cached_property
    def correction(self):
        """W^T, where the inverse is D^-1 - W W^T."""
        return self.capacitance.unroot(_eye(self.capacitance.matrix)) @ self.weighted.mT

    def to_dense(self):
        return Diagonal(self.diag).to_dense() + self.factor @ self.factor.mT

    def inverse_dense(self):
        return Diagonal(1 / self.diag).to_dense() - self.correction.mT @ self.correction

    def diagonal(self):
        return self.diag + (self.factor**2).sum(-1)

    def inverse_diagonal(self):
        return 1 / self.diag - (self.correction**2).sum(-2)

    def times(self, columns):
        return self.diag[..., None] * columns + self.factor @ (self.factor.mT @ columns)

    def divide(self, columns):
        latent = self.capacitance.divide(self.weighted.mT @ columns)
        return columns / self.diag[..., None] - self.weighted @ latent

    def root(self, columns, transpose=False):
        """D^1/2 (I + V (I + G)^-1 V^T), for V = D^-1/2 U and G G^T = I + V^T V."""
        stddev, shifted = jnp.sqrt(self.diag)[..., None], self._shifted()
        if transpose:
            latent = shifted.unroot(self.factor.mT @ columns, True)
            return stddev * columns + self.factor @ latent / stddev
        return stddev * columns + self.factor @ shifted.unroot(self.factor.mT @ (columns / stddev))

    def unroot(self, columns, transpose=False):
        stddev, shifted = jnp.sqrt(self.diag)[..., None], self._shifted()
        if transpose:
            scores = shifted.unroot(self.factor.mT @ (columns / stddev))
            return columns / stddev - self.weighted @ self.capacitance.unroot(scores, True)
        scores = self.capacitance.unroot(self.weighted.mT @ columns)
        return (columns - self.factor @ shifted.unroot(scores, True)) / stddev

    def _shifted(self):
        return Cholesky(self.capacitance.lower + _eye(self.capacitance.lower))

    def sample(self, key, mean):
        d, r = self.factor.shape[-2:]
        noise = jax.random.normal(key, (*mean.shape[:-1], d + r), mean.dtype)
        return mean + jnp.sqrt(self.diag) * noise[..., :d] + matvec(self.factor, noise[..., d:])

    def quadratic(self, x):
        return (x**2 / self.diag).sum(-1) - self.capacitance.quadratic(matvec(self.weighted.mT, x))

    def logdet(self):
        return jnp.log(self.diag).sum(-1) + self.capacitance.logdet()

    def trace_of_solve(self, other):
        plain = (other.factor**2 / self.diag[..., None]).sum((-2, -1))
        explained = ((self.correction @ other.factor) ** 2).sum((-2, -1))
        return (self.inverse_diagonal() * other.diag).sum(-1) + plain - explained

    def plus(self, other):
        if isinstance(other, Diagonal):
            return LowRank(self.diag + other.diag, self.factor)
        return LowRank(self.diag + other.diag, jnp.concatenate([self.factor, other.factor], -1))

    def scaled(self, factor):
        return LowRank(self.diag * factor**2, self.factor * factor)

    def pull(self, rows, columns, x):
        return matvec(self.factor[..., rows, :], matvec(self.factor[..., columns, :].mT, x))

    def rank_update(self, u, downdate=False):
        if downdate:
            return super().rank_update(u, downdate)
        return LowRank(self.diag, jnp.concatenate([self.factor, u], -1))

    def block(self, kept, _):
        return LowRank(self.diag[..., kept], self.factor[..., kept, :])

    def schur(self, given, rest, x):
        return self.block(rest, given)._given(self.block(given, rest), x)

    def restrict(self, mask, elsewhere=1):
        return LowRank(jnp.where(mask, self.diag, elsewhere), mask[..., None] * self.factor)

    def impute(self, mask, x):
        return self.restrict(~mask, 0)._given(self.restrict(mask), x)

    def compress(self, rank):
        turned = (
            self.factor @ jnp.linalg.eigh(self.factor.mT @ (self.factor / self.diag[..., None]))[1]
        )
        cut = turned.shape[-1] - rank
        return LowRank(self.diag + (turned[..., :cut] ** 2).sum(-1), turned[..., cut:])

    def _given(self, other, x):
        root = other.capacitance.unroot(_eye(other.capacitance.matrix)).mT
        latent = other.capacitance.solve(matvec(other.weighted.mT, x))
        return matvec(self.factor, latent), LowRank(self.diag, self.factor @ root)


@pytree
class Inverse(Matrix):
    inner: Matrix

    def inverse(self):
        return self.inner

    def to_dense(self):
        return self.inner.inverse_dense()

    def diagonal(self):
        return self.inner.inverse_diagonal()

    def inverse_diagonal(self):
        return self.inner.diagonal()

    def times(self, columns):
        return self.inner.divide(columns)

    def divide(self, columns):
        return self.inner.times(columns)

    def root(self, columns, transpose=False):
        return self.inner.unroot(columns, not transpose)

    def unroot(self, columns, transpose=False):
        return self.inner.root(columns, not transpose)

    def quadratic(self, x):
        return (x * self.inner.matvec(x)).sum(-1)

    def logdet(self):
        return -self.inner.logdet()

    def trace_of_solve(self, other):
        return other.inner.trace_of_solve(self.inner)

    def __mul__(self, multiple):
        return Inverse(self.inner * (1 / multiple))

    def compress(self, rank):
        return Inverse(self.inner.compress(rank))

    def scaled(self, factor):
        return Inverse(self.inner.scaled(1 / factor))

    def block(self, kept, others):
        unused = jnp.zeros_like(self.inner.diagonal()[..., others])
        return Inverse(self.inner.schur(others, kept, unused)[1])

    def schur(self, given, rest, x):
        block = self.inner.block(rest, given)
        return -block.solve(self.inner.pull(rest, given, x)), Inverse(block)

    def restrict(self, mask):
        if not isinstance(self.inner, LowRank):
            return super().restrict(mask)
        unused = jnp.zeros_like(self.inner.diag)
        return Inverse(self.inner.impute(~mask, unused)[1].restrict(mask))
