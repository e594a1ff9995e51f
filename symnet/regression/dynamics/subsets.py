"""Ways to choose a few columns of a design matrix. Each finds some that the others miss."""

from collections.abc import Callable, Sequence

import numpy as np

from symnet.regression.sparse_sums import Subset, best_subsets
from symnet.regression.table import Array

# The beam search stops once so many more terms have brought nothing.
_PATIENCE = 2


class Subsets:
    """`prices` are the columns' nats, and `nats` prices sums of squared residuals. A pool is a mask of columns."""

    def __init__(self, design: Array, target: Array, prices: Array, nats: Callable[[Array], Array]) -> None:
        # Their triangular factor has the same least squares in fewer rows.
        reduced = np.asarray(np.linalg.qr(np.column_stack([design, target]), mode="r"))
        self._norms = np.linalg.norm(reduced[:, :-1], axis=0) + 1e-300
        self._design, self._target = reduced[:, :-1] / self._norms, reduced[:, -1]
        self._prices, self._nats = prices, nats

    def _fitted(self, chosen: Sequence[int]) -> Subset:
        columns = sorted(chosen)
        weights = np.linalg.lstsq(self._design[:, columns], self._target)[0]
        cost = ((self._design[:, columns] @ weights - self._target) ** 2).sum()
        length = float(self._nats(cost) + self._prices[columns].sum())
        return Subset(length, tuple(columns), weights / self._norms[columns])

    def by_beam(self, pool: Array, most_terms: int, count: int) -> list[Subset]:
        """So many of the shortest, and some with fewer terms, which may win once they are trained."""
        columns = np.flatnonzero(pool)
        by_size = best_subsets(
            self._design[:, columns], self._target, self._prices[columns], self._nats, most_terms, _PATIENCE
        )
        found = sorted((subset for subsets in by_size for subset in subsets), key=lambda own: own.length)[:count]
        fewer = min(len(found[0].chosen) - 1, 3) if found else 0
        found += [subset for subsets in by_size[:fewer] for subset in subsets[: count // 3]]
        return [self._fitted(columns[list(subset.chosen)].tolist()) for subset in found]

    def by_pruning(self, pool: Array, count: int) -> list[Subset]:
        """Backward elimination: each subset lacks the column that the one before it needed least."""
        chosen, found = np.flatnonzero(pool).tolist(), []
        while chosen:
            found.append(self._fitted(chosen))
            inverse = np.linalg.pinv(self._design[:, chosen])
            weights = inverse @ self._target
            cost = ((self._design[:, chosen] @ weights - self._target) ** 2).sum()
            costs = cost + weights**2 / ((inverse**2).sum(axis=1) + 1e-300)
            del chosen[int(np.argmin(self._nats(costs) - self._prices[chosen]))]
        return sorted(found, key=lambda subset: subset.length)[:count]

    def with_one_of(self, base: Array, families: Sequence[object], count: int) -> list[Subset]:
        """The base with one more column, each time from another family. A column whose family is None is not taken."""
        basis = np.linalg.qr(self._design[:, base])[0]
        rest = self._design - basis @ (basis.T @ self._design)
        gains = (self._target @ rest) ** 2 / ((rest**2).sum(axis=0) + 1e-12)
        best: dict[object, int] = {}
        for column in np.argsort(-gains).tolist():
            if families[column] is not None:
                best.setdefault(families[column], column)
        return [self._fitted([*np.flatnonzero(base).tolist(), column]) for column in list(best.values())[:count]]
