"""Each library's Gaussians, built as its documentation advises, with argument checks off."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp

import gaussjax as gj
from benchmarks.harness import US, Torch, optional, torch

numpyro = optional("numpyro.distributions")
distrax = optional("distrax")
tfp = optional("tensorflow_probability.substrates.jax")


@dataclasses.dataclass
class Library:
    """Constructors by structure, from a mean and that structure's arrays; and the calls."""

    makers: dict
    kl: Callable = lambda p, q: p.kl_divergence(q)
    sample: Callable = lambda p, key, shape: p.sample(key, shape)
    wrap: Callable = lambda function: function


def _ours(structure):
    return lambda mean, *arrays: gj.MomentGaussian(mean, structure(*arrays), validate=False)


def _torch_style(module):
    """NumPyro's constructors copy torch's."""
    off = {"validate_args": False}
    return {
        "Dense": lambda m, s: module.MultivariateNormal(m, covariance_matrix=s, **off),
        "Cholesky": lambda m, s: module.MultivariateNormal(m, scale_tril=s, **off),
        "Diagonal": lambda m, v: module.Independent(module.Normal(m, v**0.5, **off), 1, **off),
        "LowRank": lambda m, v, u: module.LowRankMultivariateNormal(m, u, v, **off),
    }


LIBRARIES = {
    US: Library(
        {kind.__name__: _ours(kind) for kind in (gj.Dense, gj.Cholesky, gj.Diagonal, gj.LowRank)}
    )
}
if numpyro:
    LIBRARIES["NumPyro"] = Library(_torch_style(numpyro), numpyro.kl_divergence)
if distrax:
    LIBRARIES["Distrax"] = Library(
        {
            "Dense": distrax.MultivariateNormalFullCovariance,
            "Cholesky": distrax.MultivariateNormalTri,
            "Diagonal": lambda m, v: distrax.MultivariateNormalDiag(m, v**0.5),
        },
        sample=lambda p, key, shape: p.sample(seed=key, sample_shape=shape),
    )
if tfp:
    tfd = tfp.distributions
    LIBRARIES["TFP"] = Library(
        {
            "Dense": lambda m, s: tfd.MultivariateNormalTriL(m, jnp.linalg.cholesky(s)),
            "Cholesky": tfd.MultivariateNormalTriL,
            "Diagonal": lambda m, v: tfd.MultivariateNormalDiag(m, v**0.5),
            "LowRank": tfd.MultivariateNormalDiagPlusLowRankCovariance,
        },
        sample=lambda p, key, shape: p.sample(shape, seed=key),
    )
if torch:
    LIBRARIES["torch"] = Library(
        _torch_style(torch.distributions),
        torch.distributions.kl_divergence,
        lambda p, key, shape: p.rsample(shape),
        Torch,
    )


def each_library(structure, body, without=()):
    """Contestants `body(library, make, *inputs)`, for the libraries that have the structure."""

    def contestant(library):
        return library.wrap(lambda *inputs: body(library, library.makers[structure], *inputs))

    return {
        name: contestant(library)
        for name, library in LIBRARIES.items()
        if structure in library.makers and name not in without
    }


def log_prob(library, make, x, *parameters):
    return make(*parameters).log_prob(x)


def kl(library, make, *parameters):
    half = len(parameters) // 2
    return library.kl(make(*parameters[:half]), make(*parameters[half:]))
