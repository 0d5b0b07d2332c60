"""How a kernel walks over its batch: in SIMD lanes, or by calls to LAPACK and its GPU twins."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from gaussjax.linalg.arrays import Matrix, broadcast_matrices
from gaussjax.linalg.primitive import Target

Routine = Callable[..., Sequence[Array]]

# In this jaxlib a batched LAPACK call blocks a pool thread while it waits for the others, so
# independent calls can block them all.
LAPACK_BATCHES_DEADLOCK = jax.__version_info__ < (0, 11)

_LANES = 64
# An accelerator fuses straight-line code into one launch, and pays a launch for each loop step.
ACCELERATOR_LANES_LIMIT = 8


def batch_size(matrix: Matrix) -> int:
    """The number of matrices in a batch."""
    return math.prod(matrix.shape[:-2])


def suits_lanes(target: Target, matrix: Matrix, batched_limit: int, single_limit: int) -> bool:
    """Whether lanes beat the library, given the sizes up to which they do on a CPU."""
    size = matrix.shape[-2]
    if not target.cpu:
        return size <= ACCELERATOR_LANES_LIMIT
    if batch_size(matrix) == 1:
        return size <= single_limit
    return size <= batched_limit or (target.partitioned and LAPACK_BATCHES_DEADLOCK)


def in_chunks(routine: Routine, size: int, *matrices: Matrix) -> Sequence[Array]:
    """Runs `routine` on `size` matrices at a time. The last chunk overlaps the one before it."""
    batch, count = matrices[0].shape[:-2], batch_size(matrices[0])
    if count <= size:
        return routine(*matrices)
    flat = [matrix.reshape(count, *matrix.shape[-2:]) for matrix in matrices]

    def run(start: Array | int) -> Sequence[Array]:
        return routine(*(lax.dynamic_slice_in_dim(matrix, start, size) for matrix in flat))

    def step(index: Array, results: list[Array]) -> list[Array]:
        start = index * size
        return [
            lax.dynamic_update_slice_in_dim(result, chunk, start, 0)
            for result, chunk in zip(results, run(start), strict=True)
        ]

    empty = [
        jnp.zeros_like(flat[0], chunk.dtype, (count, *chunk.shape[1:]))
        for chunk in jax.eval_shape(lambda: run(0))
    ]
    results = lax.fori_loop(jnp.uint32(0), jnp.uint32(-(-count // size)), step, empty)
    return [result.reshape(*batch, *result.shape[1:]) for result in results]


def in_lanes(target: Target, routine: Routine, *matrices: Matrix) -> Sequence[Array]:
    """Runs a routine from `lanes`, which wants the batch last, in chunks that fit the cache."""

    def batch_last(*matrices: Matrix) -> Sequence[Array]:
        results = routine(*(jnp.moveaxis(matrix, (-2, -1), (0, 1)) for matrix in matrices))
        return [jnp.moveaxis(result, (0, 1), (-2, -1)) for result in results]

    matrices = tuple(broadcast_matrices(*matrices))
    if target.cpu and not target.partitioned:
        return in_chunks(batch_last, _LANES, *matrices)
    return batch_last(*matrices)


def in_library(target: Target, routine: Routine, *matrices: Matrix) -> Sequence[Array]:
    """Runs a routine that calls LAPACK, one matrix at a time where batches can deadlock."""
    matrices = tuple(broadcast_matrices(*matrices))
    if target.cpu and LAPACK_BATCHES_DEADLOCK and not target.partitioned:
        return in_chunks(routine, 1, *matrices)
    return routine(*matrices)
