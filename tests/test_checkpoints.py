"""Every module survives saving, and the files under checkpoints/ keep their meaning.

Those files stand for checkpoints that users hold, so they are never regenerated. Running this file
as a script writes the ones that are missing, for a new module.
"""

import pickle
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
from oracles import assert_close

import gaussjax as gj

FOLDER = Path(__file__).parent / "checkpoints"
VECTOR, LOWER = np.float32([1, -2]), np.float32([[2, 0], [1, 3]])
MATRIX, DIAG, FACTOR = LOWER @ LOWER.T, np.float32([4, 0.25]), np.float32([[1], [2]])


def modules():
    moment = gj.MomentGaussian(VECTOR, gj.Cholesky(LOWER), validate=False)
    transition = gj.LinearGaussian(LOWER, gj.Diagonal(DIAG), VECTOR, validate=False)
    observation = gj.LinearGaussian(FACTOR.T, 0.5, 3, validate=False)
    return {
        "dense": gj.Dense(MATRIX),
        "cholesky": gj.Cholesky(LOWER),
        "diagonal": gj.Diagonal(DIAG),
        "low_rank": gj.LowRank(DIAG, FACTOR),
        "inverse": gj.Dense(MATRIX).inverse(),
        "moment": moment,
        "natural": gj.NaturalGaussian(VECTOR, gj.LowRank(DIAG, FACTOR), 0.5, validate=False),
        "linear": transition,
        "state_space": gj.StateSpaceModel(moment, transition, observation),
        "time_varying": gj.StateSpaceModel(None, transition, observation, time_varying=True),
    }


def further_modules():
    """Those that the first pickle and vector lack."""
    dense, low_rank = gj.Dense(MATRIX), gj.LowRank(DIAG, FACTOR)
    return {
        "isotropic": gj.Isotropic(np.float32(3), 2),
        "gram": gj.LowRank(None, FACTOR),
        "block_diagonal": gj.BlockDiagonal(dense, low_rank),
        "kronecker": gj.Kronecker(dense, low_rank),
        "shifted_kronecker": gj.Kronecker(low_rank, dense, 0.5),
    }


def all_modules():
    posterior = gj.LowRankPosterior(DIAG, gj.LowRank(DIAG + 1, FACTOR), LOWER)
    return modules() | further_modules() | {"low_rank_posterior": posterior}


def blank(tree):
    return jax.tree.map(lambda leaf: jax.device_put(np.zeros_like(leaf)), tree)


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def test_stored_leaves_open():
    for name, module in all_modules().items():
        assert_same(eqx.tree_deserialise_leaves(FOLDER / f"{name}.eqx", blank(module)), module)


def test_a_stored_pickle_opens():
    stored, build = pickle.loads((FOLDER / "modules.pickle").read_bytes())
    assert_same(stored, modules())
    assert build == gj.unconstrain(modules())[1]
    assert_same(pickle.loads((FOLDER / "all_modules.pickle").read_bytes()), all_modules())


VECTORS = {"vector.npy": modules, "further_vector.npy": further_modules}


@pytest.mark.parametrize("file", VECTORS)
def test_a_stored_vector_builds_the_same_modules(file):
    built = gj.unconstrain(VECTORS[file]())[1](np.load(FOLDER / file))
    for a, b in zip(jax.tree.leaves(built), jax.tree.leaves(VECTORS[file]()), strict=True):
        assert_close(a, b, 1e-6)


def test_leaves_have_their_documented_names_and_order():
    def names(module):
        return " ".join(jax.tree_util.keystr(p)[1:] for p, _ in jax.tree.leaves_with_path(module))

    found = {name: names(module) for name, module in modules().items()}
    assert found["inverse"] == "inner.matrix"
    assert found["natural"] == "shift precision.diag precision.factor log_scale"
    assert found["state_space"] == (
        "initial.mean initial.covariance.lower transition.matrix transition.noise.diag "
        "transition.offset observation.matrix observation.noise.diag observation.offset"
    )


def test_round_trips_through_equinox_and_pickle(tmp_path):
    tree = all_modules()
    eqx.tree_serialise_leaves(tmp_path / "all.eqx", tree)
    assert_same(eqx.tree_deserialise_leaves(tmp_path / "all.eqx", blank(tree)), tree)
    assert_same(pickle.loads(pickle.dumps(tree)), tree)


def test_round_trip_through_orbax(tmp_path):
    orbax, tree = pytest.importorskip("orbax.checkpoint"), all_modules()
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "all", tree)
        checkpointer.wait_until_finished()
        assert_same(checkpointer.restore(tmp_path / "all", blank(tree)), tree)


if __name__ == "__main__":
    for name, module in all_modules().items():
        if not (FOLDER / f"{name}.eqx").exists():
            eqx.tree_serialise_leaves(FOLDER / f"{name}.eqx", module)
    for file, make in VECTORS.items():
        if not (FOLDER / file).exists():
            np.save(FOLDER / file, gj.unconstrain(make())[0])
    if not (FOLDER / "all_modules.pickle").exists():
        # With NumPy leaves the file does not depend on how a JAX version pickles arrays.
        (FOLDER / "all_modules.pickle").write_bytes(pickle.dumps(jax.device_get(all_modules())))
