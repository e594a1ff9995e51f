"""A Jacobian's singular value decomposition, whatever the units of its columns."""

from typing import NamedTuple

import numpy as np

from symnet.fitting.samples import Array

# With columns of length 1, a singular value below this is rounding error in an exact dependence.
_SMALLEST_SINGULAR_VALUE = 1e-11


class Factors(NamedTuple):
    """jacobian = left · diag(singular) · right · diag(norms), without the directions that the data do not feel."""

    left: Array
    singular: Array
    right: Array
    norms: Array

    def solve(self, residuals: Array) -> Array:
        step: Array = (self.left.T @ residuals / self.singular) @ self.right / self.norms
        return step


def decompose(jacobian: Array) -> Factors:
    norms = np.abs(jacobian).max(0)
    norms[norms == 0] = 1
    norms *= np.maximum(np.linalg.norm(jacobian / norms, axis=0), 1)
    left, singular, right = np.linalg.svd(jacobian / norms, full_matrices=False)
    rank = np.count_nonzero(singular > _SMALLEST_SINGULAR_VALUE)
    return Factors(left[:, :rank], singular[:rank], right[:rank], norms)
