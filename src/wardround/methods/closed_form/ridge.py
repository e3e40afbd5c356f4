"""Solves (S + λ I) W = M for many values of λ with one factorization."""

from copy import copy
from typing import Self

import numpy as np
import scipy

# With fewer records than this fraction of the width, finding the rank of S costs less than it saves.
LOW_RANK_FRACTION = 0.5


class RidgePath:
    """The solutions W of (S + λ I) W = M as a function of λ.

    S is reduced to Q T Qᵀ with T tridiagonal, after which each λ costs one tridiagonal solve. With few records, a
    pivoted Cholesky factorization first gives S = Rᵀ R with rank(S) rows, and the smaller R Rᵀ is reduced instead.

    Args:
        scatter: (width, width) the upper triangle of the positive semi-definite S. It is overwritten.
        targets: (width, columns) M.
        record_count: The number of records that S sums over, which bounds its rank.
        dtype: The precision of a reduction at full rank.
    """

    def __init__(self, scatter: np.ndarray, targets: np.ndarray, record_count: float, dtype: type = np.float64) -> None:
        self._root: np.ndarray | None = None
        if record_count < LOW_RANK_FRACTION * len(scatter) or len(scatter) == 1:
            factor, pivots, rank, _ = scipy.linalg.lapack.dpstrf(scatter, tol=1e-9 * record_count, overwrite_a=True)
            self._root = np.zeros((max(rank, 2), len(targets)))  # the LAPACK wrappers reject a matrix of one row
            self._root[:rank, pivots - 1] = np.triu(factor[:rank])
            matrix = scipy.linalg.blas.dsyrk(1.0, self._root.T, trans=True, lower=True)
        else:
            matrix = np.asfortranarray(scatter.T, dtype)
        sytrd, self._ormqr = scipy.linalg.get_lapack_funcs(("sytrd", "ormqr"), [matrix])
        reflectors, *bands, self._tau, _ = sytrd(matrix, lower=True, lwork=32 * len(matrix), overwrite_a=True)
        self._reflectors = np.asfortranarray(reflectors[1:, :-1])
        self._diagonal, self._off_diagonal = (band.astype(np.float64) for band in bands)
        self._eigenvalues = np.maximum(scipy.linalg.lapack.dsterf(self._diagonal, self._off_diagonal)[0], 0)
        self._set_targets(targets)

    def with_targets(self, targets: np.ndarray) -> Self:
        """Return the path of the same S for another M."""
        path = copy(self)
        path._set_targets(targets)
        return path

    def compute_degrees_of_freedom(self, ridge: float) -> float:
        """Return tr S (S + λ I)⁻¹ for λ = `ridge`."""
        return float((self._eigenvalues / (self._eigenvalues + ridge)).sum())

    def compute_products(self, ridge: float) -> tuple[np.ndarray, np.ndarray]:
        """Return Wᵀ M and Wᵀ S W, both (columns, columns), without computing W."""
        solution = self._solve_tridiagonal(ridge)
        inner, outer = self._reduced_targets.T @ solution, solution.T @ solution
        if self._root is None:
            return inner, inner - ridge * outer
        return (self._targets.T @ self._targets - inner) / ridge, outer

    def solve(self, ridge: float) -> np.ndarray:
        """Return W (width, columns). At low rank, it follows from the Woodbury identity."""
        solution = self._apply_reflectors(self._solve_tridiagonal(ridge), "N")
        return solution if self._root is None else (self._targets - self._root.T @ solution) / ridge

    def _set_targets(self, targets: np.ndarray) -> None:
        self._targets = targets
        self._reduced_targets = self._apply_reflectors(targets if self._root is None else self._root @ targets, "T")

    def _solve_tridiagonal(self, ridge: float) -> np.ndarray:
        bands = self._off_diagonal, self._diagonal + ridge, self._off_diagonal
        return scipy.linalg.lapack.dgtsv(*bands, self._reduced_targets)[3]

    def _apply_reflectors(self, columns: np.ndarray, transpose: str) -> np.ndarray:
        tail = self._ormqr("L", transpose, self._reflectors, self._tau, columns[1:], 64 * columns.shape[1])[0]
        return np.vstack([columns[:1], tail])


class WithinClassPath:
    """The `RidgePath` of S = T − M N Mᵀ, from that of T by the Woodbury identity. N is diag(`counts`).

    The within-class scatter is the total scatter T minus that of the class means, so one factorization of T serves
    every partition of the records into classes.
    """

    def __init__(self, total_path: RidgePath, targets: np.ndarray, counts: np.ndarray) -> None:
        self._total_path = total_path.with_targets(targets)
        self._counts = np.diag(counts)

    def compute_degrees_of_freedom(self, ridge: float) -> float:
        means, scatter = self._total_path.compute_products(ridge)
        reduction = np.trace(self._compute_correction(means) @ self._counts @ (means - scatter))
        return self._total_path.compute_degrees_of_freedom(ridge) - float(reduction)

    def compute_products(self, ridge: float) -> tuple[np.ndarray, np.ndarray]:
        means, scatter = self._total_path.compute_products(ridge)
        correction = self._compute_correction(means)
        return correction.T @ means, correction.T @ (scatter - means @ self._counts @ means) @ correction

    def solve(self, ridge: float) -> np.ndarray:
        return self._total_path.solve(ridge) @ self._compute_correction(self._total_path.compute_products(ridge)[0])

    def _compute_correction(self, means: np.ndarray) -> np.ndarray:
        return np.linalg.inv(np.eye(len(means)) - self._counts @ means)
