"""Structured calls and their gradients need O(d r) memory."""

import re

import jax
import numpy as np
import pytest
from derivatives import weighted_sum
from oracles import kind_of

import gaussjax as gj

# A prime, so that no other size in a program is mistaken for it.
DIM = 10_007
STRUCTURED = ["Diagonal", "Diagonal.inverse", "LowRank", "LowRank.inverse"]


def gaussian_of(kind, dim=DIM, rank=3, form="moment"):
    diag = np.ones(dim, np.float32)
    matrix = (
        gj.LowRank(diag, np.ones((dim, rank), np.float32))
        if "LowRank" in kind
        else gj.Diagonal(diag)
    )
    matrix = matrix.inverse() if "inverse" in kind else matrix
    if form == "moment":
        return gj.MomentGaussian(diag, matrix, validate=False)
    return gj.NaturalGaussian(diag, matrix.inverse(), validate=False)


def largest_array(function, *arguments):
    """The most entries in any value of the program for `function` and its gradient."""
    gradient = jax.value_and_grad(lambda arguments: weighted_sum(function(*arguments)))
    text = str(jax.make_jaxpr(gradient)(arguments))
    shapes = set(re.findall(r":(?:[fiu]\d+|bool)\[([\d,]+)\]", text))
    return max(np.prod(list(map(int, shape.split(",")))) for shape in shapes)


def test_a_dense_array_would_be_noticed():
    assert largest_array(lambda g: g.principal_axes(1), gaussian_of("LowRank")) >= DIM**2


@pytest.mark.parametrize(
    ("kind", "form"), [*zip(STRUCTURED, ["natural", "moment", "moment", "natural"], strict=True)]
)
def test_no_call_makes_a_square_array(kind, form):
    def calls(g, x):
        matrix, vectors = g.covariance, x[:, None]
        results = [g.mean, g.stddev, g.log_prob(x), g.sample(jax.random.key(0), 2), g.entropy()]
        results += [g.whiten(x), g.unwhiten(x), g.mahalanobis(x), g.log_mgf(x), g.to_natural()]
        results += [g.affine(2, x), g.affine(vectors.T), g.expand(2), g.precision.diagonal()]
        results += [g.is_valid() * x, g.marginal(slice(1, None, 2)), g.condition([5, 1], x[:2])]
        results += [matrix.add_diagonal(x), g.add_independent(gj.MomentGaussian(x, 2.0))]
        # These are the changes that each kind can hold.
        if kind != "LowRank.inverse":
            results += [matrix.rank_update(vectors), g.add_independent(g)]
        if kind != "LowRank":
            results += [matrix.rank_update(vectors, downdate=True)]
        if "Diagonal" in kind:
            results += [g.principal_axes(2)]
        return results

    gaussian = gaussian_of(kind, form=form)
    assert kind_of(gaussian.covariance) == kind
    assert largest_array(calls, gaussian, np.ones(DIM, np.float32)) < 100 * DIM


@pytest.mark.parametrize("kind", STRUCTURED)
@pytest.mark.slow
def test_no_divergence_makes_a_square_array(kind):
    def calls(p, others):
        return [(p.kl_divergence(q), p.cross_entropy(q)) for q in others]

    others = [gaussian_of(other) for other in STRUCTURED]
    assert largest_array(calls, gaussian_of(kind), others) < 100 * DIM


@pytest.mark.usefixtures("as_users_run")
@pytest.mark.slow
def test_condition_then_kl_then_gradient_in_a_hundred_thousand_dimensions():
    def loss(joint, target):
        return joint.condition(slice(0, 10), 1.0).kl_divergence(target)

    arguments = gaussian_of("LowRank", 100_000, 16), gaussian_of("LowRank", 99_990, 16)
    memory = jax.jit(jax.grad(loss)).lower(*arguments).compile().memory_analysis()
    used = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    assert used < 300e6
