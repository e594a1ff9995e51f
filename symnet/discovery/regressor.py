"""`symnet.SymbolicRegressor`."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from symnet.discovery.api import discover
from symnet.discovery.functions import Array
from symnet.errors import import_extra

if TYPE_CHECKING:
    from sklearn import base
    from sklearn.utils import validation
else:
    base, validation = (import_extra(f"sklearn.{name}", "sklearn") for name in ("base", "utils.validation"))


class SymbolicRegressor(base.RegressorMixin, base.BaseEstimator):  # type: ignore[misc]
    """`symnet.discover` as a scikit-learn estimator. Its options are `discover`'s, with `random_state` for the seed.

    After `fit`, `expr_` is the formula, in a DataFrame's column names or else in `x0`, `x1`, ..., and `result_` is all
    that `discover` gave. Give `max_evaluations` for a fit that can be repeated.

    >>> import numpy as np, symnet
    >>> X = np.random.default_rng(0).uniform(1, 9, (50, 2))
    >>> symnet.SymbolicRegressor().fit(X, X[:, 0] / X[:, 1] ** 2).expr_
    x0/x1**2
    """

    def __init__(
        self,
        *,
        functions: Iterable[Any] | None = None,
        max_size: int = 60,
        units: Mapping[Any, Any] | None = None,
        max_time: float | None = None,
        max_evaluations: int | None = None,
        random_state: Any = 0,
        n_jobs: int | None = None,
        progress: bool = False,
    ) -> None:
        self.functions = functions
        self.max_size = max_size
        self.units = units
        self.max_time = max_time
        self.max_evaluations = max_evaluations
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.progress = progress

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Search for the formula. `sample_weight` multiplies each row's squared error."""
        X, y = validation.validate_data(self, X, y, dtype=np.float64, y_numeric=True)
        names = [str(name) for name in getattr(self, "feature_names_in_", [f"x{k}" for k in range(X.shape[1])])]
        options = self.get_params()
        seed = validation.check_random_state(options.pop("random_state")).randint(2**31 - 1)
        self.result_ = discover(X, y, inputs=names, weights=sample_weight, seed=seed, **options)
        self.expr_ = self.result_.expr
        return self

    def predict(self, X: Any) -> Array:
        """The formula's values. A row outside its domain gives NaN."""
        validation.check_is_fitted(self)
        X = validation.validate_data(self, X, dtype=np.float64, reset=False)
        predicted: Array = self.result_.net(*X.T).numpy()
        return predicted
