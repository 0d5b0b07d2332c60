"""Differentiable Gaussians for JAX."""

from gaussjax import linalg, testing
from gaussjax.gaussians.forms import MomentGaussian, NaturalGaussian
from gaussjax.gaussians.gaussian import Gaussian, Update
from gaussjax.structures.block_diagonal import BlockDiagonal
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.dense import Dense
from gaussjax.structures.diagonal import Diagonal
from gaussjax.structures.inverse import Inverse
from gaussjax.structures.isotropic import Isotropic
from gaussjax.structures.kronecker import Kronecker
from gaussjax.structures.low_rank import LowRank
from gaussjax.structures.low_rank_posterior import LowRankPosterior
from gaussjax.structures.structure import Structure
from gaussjax.systems.linear import LinearGaussian
from gaussjax.systems.state_space import Filtered, Smoothed, StateSpaceModel
from gaussjax.training.fit import Fit, fit
from gaussjax.training.natural_gradient import natural_gradient_step
from gaussjax.training.unconstrain import Builder, unconstrain

__all__ = [
    "BlockDiagonal",
    "Builder",
    "Cholesky",
    "Dense",
    "Diagonal",
    "Filtered",
    "Fit",
    "Gaussian",
    "Inverse",
    "Isotropic",
    "Kronecker",
    "LinearGaussian",
    "LowRank",
    "LowRankPosterior",
    "MomentGaussian",
    "NaturalGaussian",
    "Smoothed",
    "StateSpaceModel",
    "Structure",
    "Update",
    "fit",
    "linalg",
    "natural_gradient_step",
    "testing",
    "unconstrain",
]
