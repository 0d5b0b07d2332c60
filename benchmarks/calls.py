"""A cell for each call on Gaussians, structures and linear maps, in any form and structure."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

import gaussjax as gj
from benchmarks import data
from benchmarks.harness import US, Cell
from benchmarks.textbook import distributions, matrices

STRUCTURES = ("Dense", "Cholesky", "Diagonal", "LowRank")
# What the structure holds: a covariance, the precision of a moment form, or that of a natural form.
FORMS = ("moment", "inverse", "natural")

LIBRARIES = {
    US: SimpleNamespace(
        **{name: getattr(gj, name) for name in STRUCTURES},
        Moments=functools.partial(gj.MomentGaussian, validate=False),
        Natural=functools.partial(gj.NaturalGaussian, validate=False),
        Linear=functools.partial(gj.LinearGaussian, validate=False),
        from_joint=gj.LinearGaussian.from_joint,
        natural_gradient_step=gj.natural_gradient_step,
    ),
    "textbook": SimpleNamespace(
        **{name: getattr(matrices, name) for name in STRUCTURES},
        Moments=distributions.Moments,
        Natural=distributions.Natural,
        Linear=distributions.Linear,
        from_joint=distributions.Linear.from_joint,
        natural_gradient_step=distributions.natural_gradient_step,
    ),
}


def _unit(z):
    return z / jnp.linalg.norm(z, axis=-1, keepdims=True)


# Each takes a Gaussian, and an object that builds whatever else the call needs.
IN_ANY_FORM = {
    "logdet": lambda p, o: p.covariance.logdet(),
    "matvec": lambda p, o: p.covariance.matvec(o.x),
    "solve": lambda p, o: p.covariance.solve(o.x),
    "add_diagonal": lambda p, o: p.covariance.add_diagonal(o.diag),
    "rank_update": lambda p, o: p.covariance.rank_update(o.vectors),
    "rank_update, downdate": lambda p, o: p.covariance.rank_update(o.vectors, True),
    "c * m": lambda p, o: p.covariance * o.share,
    "m + n": lambda p, o: p.covariance + o.other.covariance,
    "m @ x": lambda p, o: p.covariance @ o.vectors,
    "variance": lambda p, o: p.variance,
    "stddev": lambda p, o: p.stddev,
    "covariance_matrix": lambda p, o: p.covariance_matrix,
    "precision_matrix": lambda p, o: p.precision_matrix,
    "expand": lambda p, o: p.expand((2, *o.x.shape[:-1])),
    "is_valid": lambda p, o: p.is_valid() * o.share,
    "log_prob": lambda p, o: p.log_prob(o.x),
    "log_prob, masked": lambda p, o: p.log_prob(o.x, o.mask),
    "sample": lambda p, o: p.sample(o.key),
    # Roots are not unique, so only the length and the round trip can be compared.
    "whiten": lambda p, o: (p.whiten(o.x) ** 2).sum(-1),
    "unwhiten, after whiten": lambda p, o: p.unwhiten(_unit(p.whiten(o.x))),
    "entropy": lambda p, o: p.entropy(),
    "mahalanobis": lambda p, o: p.mahalanobis(o.x),
    "log_mgf": lambda p, o: p.log_mgf(o.x),
    "marginal": lambda p, o: p.marginal(slice(o.y.shape[-1], p.dim)),
    "condition": lambda p, o: p.condition(slice(0, o.y.shape[-1]), o.y),
    "impute": lambda p, o: p.impute(o.x, o.mask),
    "affine": lambda p, o: p.affine(o.matrix),
    "affine, scalar": lambda p, o: p.affine(2.0),
    "add_independent": lambda p, o: p.add_independent(o.other),
    "product": lambda p, o: p.product(o.other),
    "kl_divergence": lambda p, o: p.kl_divergence(o.other),
    "kl_divergence, to diagonal": lambda p, o: p.kl_divergence(o.diagonal),
    "kl_divergence, from diagonal": lambda p, o: o.diagonal.kl_divergence(p),
    "cross_entropy": lambda p, o: p.cross_entropy(o.other),
    "wasserstein2_squared": lambda p, o: p.wasserstein2_squared(o.other),
    "principal_axes": lambda p, o: p.principal_axes()[0],
    "factorize": lambda p, o: p.factorize(),
    "from_joint": lambda p, o: o.library.from_joint(p, slice(0, o.y.shape[-1])),
    "LinearGaussian.marginal": lambda p, o: o.map.marginal(p),
    "joint": lambda p, o: o.map.joint(p),
    "update": lambda p, o: o.map.update(p, o.y),
    "reverse": lambda p, o: o.map.reverse(p),
    "then": lambda p, o: o.library.Linear(o.matrix.mT, p.covariance, o.x).then(o.map),
    "natural_gradient_step": lambda p, o: o.library.natural_gradient_step(
        lambda q: q.kl_divergence(o.diagonal).sum(), p, 0.5
    ),
}
IN_MOMENT_FORM = {"to_natural": lambda p, o: p.to_natural()}
IN_NATURAL_FORM = {
    "to_moment": lambda p, o: p.to_moment(),
    "log_potential": lambda p, o: p.log_potential(o.x),
    "log_integral": lambda p, o: p.log_integral(),
    "normalize": lambda p, o: p.normalize(),
    "embed": lambda p, o: p.embed(slice(0, p.dim), p.dim + 3),
    "a * b": lambda p, o: p * o.other,
    "a / b": lambda p, o: p / o.other,
    "a ** power": lambda p, o: p**0.5,
}
# These do not read the Gaussian's matrix.
IN_ONE_STRUCTURE = {
    "mass_within": lambda p, o: p.mass_within(2 * o.share * p.dim**0.5),
    "radius_of": lambda p, o: p.radius_of(o.share),
    "model(x)": lambda p, o: o.map(o.x),
    "likelihood": lambda p, o: o.map.likelihood(o.y),
}
IN_LOW_RANK = {"compress": lambda p, o: p.covariance.compress(o.vectors.shape[-1] // 2)}
CALLS = IN_LOW_RANK | IN_ANY_FORM | IN_MOMENT_FORM | IN_NATURAL_FORM | IN_ONE_STRUCTURE


def choices():
    """Each call with each structure that it takes, and the forms that it takes it in."""
    for table, forms in [
        (IN_ANY_FORM, FORMS),
        (IN_MOMENT_FORM, FORMS[:2]),
        (IN_NATURAL_FORM, FORMS[2:]),
    ]:
        for name in table:
            for structure in STRUCTURES[: 3 if name == "natural_gradient_step" else 4]:
                yield name, structure, forms
    for name in IN_ONE_STRUCTURE:
        yield name, "Diagonal", FORMS[:1]
    for name in IN_LOW_RANK:
        yield name, "LowRank", FORMS


class _Operands:
    """Objects are built when a call first asks, so that a call outside `jit` pays for no other."""

    def __init__(self, library, structure, form, arrays):
        self.library, self.read = library, set()
        self._structure, self._form, self._arrays = structure, form, arrays

    def __getattr__(self, name):
        self.read.add(name)
        return self._arrays[name]

    def gaussian(self, side):
        vector, *arrays = (getattr(self, name) for name in self._arrays if name[0] == side)
        matrix = getattr(self.library, self._structure)(*arrays)
        if self._form == "natural":
            return self.library.Natural(vector, matrix, self.share)
        return self.library.Moments(vector, matrix if self._form == "moment" else matrix.inverse())

    @property
    def other(self):
        return self.gaussian("q")

    @property
    def diagonal(self):
        return self.library.Moments(self.x, self.library.Diagonal(self.diag))

    @property
    def map(self):
        return self.library.Linear(self.matrix, self.library.Diagonal(self.noise), self.offset)

    @property
    def key(self):
        # It depends on the input, so that no draw is made at compile time.
        return jax.random.key(self.seed.ravel()[0])


def _parts(result):
    """Arrays that do not depend on how a result is held: a matrix shows as a product with it."""
    if isinstance(result, tuple):
        return sum(map(_parts, result), ())
    for names in [
        ("shift", "precision", "log_scale"),
        ("mean", "covariance"),
        ("matrix", "noise", "offset"),
    ]:
        if hasattr(result, names[1]) and hasattr(result, names[0]):
            return _parts(tuple(getattr(result, name) for name in names))
    if hasattr(result, "matvec"):
        stored, leaf = getattr(result, "inner", result), jax.tree.leaves(result)[-1]
        like = leaf if type(stored).__name__ == "Diagonal" else leaf[..., 0]
        return (result.matvec(jnp.ones_like(like) * jnp.cos(jnp.arange(like.shape[-1]))),)
    return (result,)


def cell(name, structure, form, count, d, gradient):
    """Each side returns its own form, except that a gradient needs one loss, from `_parts`."""
    batch, k, r = data.batch_of(count), d // 2, -(-d // 16)
    inputs = {
        "x": data.normal(*batch, d),
        "y": data.normal(*batch, k),
        "offset": data.normal(*batch, k),
        "diag": data.variances(*batch, d),
        "noise": data.variances(*batch, k),
        "share": np.asarray(data.variances(*batch) / 3),
        "matrix": data.normal(*batch, k, d) / np.float32(d**0.5),
        # Small enough for any of the matrices to stay definite in a downdate.
        "vectors": data.normal(*batch, d, r) / np.float32(8 * d),
        "mask": data.mask(*batch, d),
        "seed": np.zeros(batch, np.int32),
    }
    for side in "pq":
        arrays = data.parameters(structure, count, d, r)
        inputs |= {f"{side}{position}": x for position, x in enumerate(arrays)}

    def contestant(library):
        def call(*arrays):
            operands = _Operands(library, structure, form, dict(zip(names, arrays, strict=True)))
            result = CALLS[name](operands.gaussian("p"), operands)
            return _parts(result) if gradient else result

        return call

    # A gradient would spend its time on zeros for the inputs that the call does not read.
    def note_reads(arrays):
        trial = _Operands(LIBRARIES["textbook"], structure, form, arrays)
        CALLS[name](trial.gaussian("p"), trial)
        names.extend(sorted(trial.read))

    names = []
    jax.eval_shape(note_reads, inputs)
    # Both draw from the same noise, but through different roots.
    is_checked = not (name == "sample" and structure == "LowRank" and form != "moment")
    return Cell(
        f"{name}, {form} {structure} n={count} d={d}",
        tuple(inputs[name] for name in names),
        {who: contestant(library) for who, library in LIBRARIES.items()},
        summary=_parts,
        tolerance=Cell.tolerance if is_checked else None,
    )
