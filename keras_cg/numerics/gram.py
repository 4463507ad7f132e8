"""A Gram matrix and its inverse, in float64."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

import numpy as np

from keras_cg.numerics.algebra import HOST, Algebra, Array

Inverse = Callable[[np.ndarray], np.ndarray]

# A Gram matrix has the square of its factor's condition number. Past this one, use QR.
_MAX_CONDITION = 1e12
# QR doubles the time of a large step, so there Cholesky's factor serves while it has one correct
# digit. The next step corrects the error, as iterative refinement would.
_LARGE_SIZE, _MAX_LARGE_CONDITION = 512, 1e15


class Gram:
    """A sum of products, of which only the upper triangle is valid. It starts at zero."""

    def __init__(self, size: int, algebra: Algebra) -> None:
        self.algebra, self._matrix = algebra, algebra.create_zeros(size)

    def add_block(self, block: Array, transposed: bool = False) -> None:
        """Add blockᵀblock, or block blockᵀ if `transposed`."""
        self._matrix = self.algebra.add_gram(self._matrix, block, transposed)

    def add_tile(self, tile: Array, row: int, column: int) -> None:
        self._matrix = self.algebra.add_tile(self._matrix, tile, row, column)

    @cached_property
    def diagonal(self) -> np.ndarray:
        """Read it only after the last addition."""
        return np.array(self.algebra.to_numpy(self.algebra.run(_get_diagonal, self._matrix)))

    def invert(self, diagonal: np.ndarray) -> Inverse | None:
        """Return the inverse of this matrix + diag(diagonal), or None if it is ill-conditioned."""
        upper, pivots = self.algebra.compute_cholesky(self._matrix, diagonal)
        max_condition = _MAX_CONDITION if len(pivots) < _LARGE_SIZE else _MAX_LARGE_CONDITION
        is_accurate = pivots**2 * max_condition >= self.diagonal + diagonal
        return partial(self.algebra.solve, upper) if is_accurate.all() else None


def count_operations(row_count: int, weight_count: int) -> int:
    """Return the cost of a Gram matrix. Computing an entry of R counts as 200 operations."""
    return row_count * weight_count * (min(row_count, weight_count) + 200)


def compute_qr_factor(blocks: Iterable[Array], size: int, algebra: Algebra = HOST) -> Array:
    """Return the triangular factor in the QR decomposition of stacked blocks of `size` columns."""
    upper = algebra.create_zeros(size)
    for block in blocks if size else ():
        upper = algebra.update_qr(upper, block)
    return upper


def _get_diagonal(xp: Any, matrix: Array) -> Array:
    return xp.diagonal(matrix)
