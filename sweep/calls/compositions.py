"""Gaussian operands, which are often the result of another call."""

from sweep.operands import Operands
from sweep.terms import attribute, method

_COMPOSED_SHARE = 0.5


def gaussian(o: Operands, dim=None, form=None):
    """A Gaussian that is built from arrays, or is the result of another call."""
    dim = dim or o.size()
    if not o.maybe(_COMPOSED_SHARE):
        return o.gaussian(dim, form)
    result = o.choose(_posterior, _posterior, _posterior, _part, _image, _combined)(o, dim)
    form = form or o.choose(None, None, None, None, "moment", "natural")
    return method(f"to_{form}", result) if form else result


def _posterior(o, dim):
    prior = o.gaussian(dim)
    # With few rows, it is sharp in some directions and stays vague in others.
    model = o.linear(o.size(most=max(dim - 1, 1)) if o.maybe() else o.row_count(dim), dim)
    return attribute("posterior", method("update", model, prior, o.observation(model, prior)))


def _part(o, dim):
    extra = o.size(most=6)
    whole, order = o.gaussian(dim + extra), o.choices.permutation(dim + extra).tolist()
    if o.maybe():
        return method("marginal", whole, order[:dim])
    return method("condition", whole, order[:extra], o.point(whole, "values", order[:extra]))


def _image(o, dim):
    source = dim + o.choose(0, 1, 3)
    if o.maybe():
        return method("affine", o.gaussian(source), o.matrix(dim, source))
    source = o.size(most=source)
    return method("marginal", o.linear(dim, source), o.gaussian(source))


def _combined(o, dim):
    p, q = o.gaussian(dim), o.gaussian(dim)
    if o.maybe():
        return method("add_independent", p, q)
    return attribute("posterior", method("product", p, q))


def pair(o, form=None):
    """Two Gaussians: of one kind, so that they may be neighbours; of any kinds; or one, twice."""
    dim, kind = o.size(), o.choices.random()
    if kind < 0.55:
        return o.twice(lambda: gaussian(o, dim, form))
    first = gaussian(o, dim, form)
    return first, (gaussian(o, dim, form) if kind < 0.95 else first)
