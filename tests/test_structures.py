"""One conformance suite for every structure in `oracles.BUILDERS`, and for its inverse."""

import jax
import numpy as np
import oracles
import pytest
from oracles import KINDS, assert_all_close, kind_of, random_structure

import gaussjax as gj

# The kinds that `add_diagonal`, an update and a downdate may give.
DENSE = {"Dense", "Cholesky"}
RESULTS = {
    "Dense": ({"Dense"}, {"Dense"}, {"Dense"}),
    "Cholesky": ({"Cholesky"}, {"Cholesky"}, {"Cholesky"}),
    "Diagonal": ({"Diagonal"}, {"LowRank"}, {"LowRank.inverse"}),
    "LowRank": ({"LowRank"}, {"LowRank"}, DENSE),
    "Dense.inverse": (DENSE, DENSE, {"Dense.inverse"}),
    "Cholesky.inverse": (DENSE, DENSE, {"Cholesky.inverse"}),
    "Diagonal.inverse": ({"Diagonal"}, {"LowRank"}, {"LowRank.inverse"}),
    "LowRank.inverse": ({"LowRank.inverse"}, {"LowRankPosterior.inverse"}, {"LowRank.inverse"}),
}


@jax.jit
def every_call(structure, x, diag, vectors):
    return {
        "to_dense": structure.to_dense(),
        "diagonal": structure.diagonal(),
        "logdet": structure.logdet(),
        "matvec": structure.matvec(x),
        "solve": structure.solve(x),
        "add_diagonal": structure.add_diagonal(diag),
        "update": structure.rank_update(vectors),
        "downdate": structure.rank_update(vectors, downdate=True),
    }


def check_every_call(rng, structure, matrix, rank=2):
    dim = matrix.shape[-1]
    x, diag = rng.normal(size=(3, 1, dim)), rng.uniform(0, 1, dim)
    vectors = 0.05 * rng.normal(size=(dim, rank))
    results = every_call(structure, x, diag, vectors)
    expected = {
        "to_dense": matrix,
        "diagonal": np.diagonal(matrix, axis1=-2, axis2=-1),
        "logdet": oracles.logdet(matrix),
        "matvec": (matrix @ x[..., None])[..., 0],
        "solve": oracles.solve(matrix, x),
        "add_diagonal": matrix + np.diag(diag),
        "update": matrix + vectors @ vectors.T,
        "downdate": matrix - vectors @ vectors.T,
    }
    assert_all_close(results, expected)
    return results


@pytest.mark.parametrize("kind", KINDS)
def test_values_and_result_kinds(rng, kind):
    structure, matrix = random_structure(rng, kind, 5, (2,))
    assert (structure.dim, structure.batch_shape) == (5, (2,))
    results = check_every_call(rng, structure, matrix)
    for name, kinds in zip(("add_diagonal", "update", "downdate"), RESULTS[kind], strict=True):
        assert kind_of(results[name]) in kinds


@pytest.mark.parametrize("kind", KINDS)
def test_no_coordinates(rng, kind):
    check_every_call(rng, *random_structure(rng, kind, 0))


@pytest.mark.parametrize("kind", ["Cholesky", "Diagonal", "Dense.inverse"])
def test_one_coordinate_and_no_vectors(rng, kind):
    check_every_call(rng, *random_structure(rng, kind, 1), rank=0)


@pytest.mark.parametrize("kind", KINDS)
def test_inverse_is_lazy_and_indexing_keeps_the_kind(rng, kind):
    structure, matrix = random_structure(rng, kind, 5, (2,))
    twice = structure.inverse().inverse()
    assert kind_of(twice) == kind
    assert all(a is b for a, b in zip(*map(jax.tree.leaves, (twice, structure)), strict=True))
    results = {"expand": structure.expand((3, 2)), "index": structure[1]}
    assert {kind_of(result) for result in results.values()} == {kind}
    assert_all_close(results, {"expand": np.stack([matrix] * 3), "index": matrix[1]})


@pytest.mark.parametrize(("rank", "inverted"), [(0, False), (0, True), (5, False)])
def test_low_rank_factor_may_be_empty_or_wide(rng, rank, inverted):
    structure = gj.LowRank(rng.uniform(0.5, 2, 3), rng.normal(size=(3, rank)))
    structure = structure.inverse() if inverted else structure
    check_every_call(rng, structure, oracles.dense_of(structure))


@pytest.mark.parametrize("kind", KINDS)
def test_add_diagonal_takes_scalars_and_negative_entries(rng, kind):
    structure, matrix = random_structure(rng, kind, 3)
    assert_all_close({"sum": structure.add_diagonal(-0.05)}, {"sum": matrix - 0.05 * np.eye(3)})


def test_constructors():
    structures = {
        "upper triangle": gj.Cholesky([[1, 9], [2, 3]]),
        "stddev": gj.Diagonal.from_stddev([2, 3]),
        "scalar diag": gj.LowRank(2, [[1], [3]]),
        "scalar": gj.Dense(4),
    }
    expected = {
        "upper triangle": [[1, 2], [2, 13]],
        "stddev": [[4, 0], [0, 9]],
        "scalar diag": [[3, 3], [3, 11]],
        "scalar": [[4]],
    }
    assert_all_close(structures, expected)


def test_structures_are_immutable():
    with pytest.raises(AttributeError):
        gj.Diagonal([1.0]).diag = np.ones(1)
