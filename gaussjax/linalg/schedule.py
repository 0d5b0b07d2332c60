"""How a kernel walks over its batch: in SIMD lanes, unless LAPACK or its GPU twin is faster."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from gaussjax.linalg.arrays import broadcast_matrices
from gaussjax.linalg.memory import materialize
from gaussjax.linalg.primitive import Target
from gaussjax.linalg.product import Matrix

Routine = Callable[..., Sequence[Array]]

_CHUNK_ENTRIES = 2**19
# An accelerator fuses straight-line code into one launch, and pays a launch for each loop step.
UNROLL_LIMIT = 8


def batch_size(matrix: Matrix) -> int:
    """The number of matrices in a batch."""
    return math.prod(matrix.shape[:-2])


def avoids_library(target: Target, matrix: Matrix, batched_limit: int, single_limit: int) -> bool:
    """Whether to use plain array operations, given the sizes up to which they win on a CPU."""
    size = matrix.shape[-2]
    if not target.cpu:
        return size <= UNROLL_LIMIT
    return size <= (single_limit if batch_size(matrix) == 1 else batched_limit)


def in_chunks(routine: Routine, size: int, *matrices: Matrix) -> Sequence[Array]:
    """Runs `routine` on `size` matrices at a time. The last chunk overlaps the one before it."""
    batch, count = matrices[0].shape[:-2], batch_size(matrices[0])
    if count <= size:
        return routine(*matrices)
    number = -(-count // size)
    size = -(-count // number)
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
    results = lax.fori_loop(jnp.uint32(0), jnp.uint32(number), step, empty)
    return [result.reshape(*batch, *result.shape[1:]) for result in results]


def in_lanes(target: Target, routine: Routine, *matrices: Matrix) -> Sequence[Array]:
    """Runs a routine from `lanes`, which wants the batch last, in chunks that fit the cache."""
    matrices = tuple(broadcast_matrices(*matrices))
    size = max(matrix.shape[-2] * matrix.shape[-1] for matrix in matrices)
    # A transposed read that is fused into the arithmetic keeps it from being vectorised.
    keep = (
        functools.partial(materialize, target)
        if size > 9 and batch_size(matrices[0]) > 1
        else lambda x: x
    )

    def batch_last(*matrices: Matrix) -> Sequence[Array]:
        results = routine(*(keep(jnp.moveaxis(matrix, (-2, -1), (0, 1))) for matrix in matrices))
        return [jnp.moveaxis(keep(result), (0, 1), (-2, -1)) for result in results]

    def one_chunk(*matrices: Matrix) -> Sequence[Array]:
        # A transpose is tiled only if it is not fused with the slicing.
        return list(map(keep, batch_last(*map(keep, matrices))))

    chunk = max(_CHUNK_ENTRIES // size, 64)
    if target.cpu and not target.partitioned and batch_size(matrices[0]) > chunk:
        return in_chunks(one_chunk, chunk, *matrices)
    return batch_last(*matrices)
