"""`symnet.SymbolicRegressor` and `symnet.SymbolicClassifier`: `discover` as scikit-learn estimators."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from symnet.compiler.runtime.axes import Axes
from symnet.compiler.runtime.physical_units import without_unit
from symnet.data.columns import Columns
from symnet.errors import SymnetValueError, import_extra
from symnet.regression.api import checked_loss, read_options
from symnet.regression.dataset import read_data
from symnet.regression.design import prepare
from symnet.regression.results import DiscoveryResult
from symnet.regression.table import Array
from symnet.regression.table_discovery import discover_formula

if TYPE_CHECKING:
    from sklearn import base
    from sklearn.utils import multiclass, validation
else:
    base, multiclass, validation = (
        import_extra(f"sklearn.{name}", "sklearn") for name in ("base", "utils.multiclass", "utils.validation")
    )


def _plain(value: Any, what: str) -> Any:
    """scikit-learn's checks would drop a physical unit or a mask. The one is refused, and the other becomes NaN."""
    value = without_unit(value, what)
    return np.where(value.mask, np.nan, value.data) if np.ma.is_masked(value) else value


def _beside(X: Any, values: Any, what: str) -> Any:
    """Values for the rows of X, in the order of its index if both have one."""
    rows = Axes.of(X, "X", trailing=getattr(X, "ndim", 1) - 1)
    return _plain(values if rows is None else rows.arrange(values, what), what)


class _Estimator(base.BaseEstimator):  # type: ignore[misc]
    """A frame with named columns is taken as `discover` takes it. An array must hold finite numbers."""

    def _inputs(self, X: Any, *, reset: bool) -> Any:
        names = Columns(X).keys if hasattr(X, "columns") and (reset or hasattr(self, "feature_names_in_")) else []
        if names and all(isinstance(name, str) for name in names):
            return validation.validate_data(self, X, skip_check_array=True, reset=reset)
        return validation.validate_data(self, _plain(X, "X"), dtype=np.float64, reset=reset)

    def _target(self, y: Any, **checks: Any) -> Array:
        if y is None:
            raise SymnetValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        checked = validation.check_array(y, ensure_2d=False, input_name="y", estimator=self, **checks)
        return np.asarray(validation.column_or_1d(checked, warn=True))

    def _discover(self, X: Any, y: Any, weights: Any, loss: str, share: int = 1) -> DiscoveryResult:
        """With a `share`-th of the budget. To scikit-learn a weight of 2 is the row given twice."""
        validation.check_consistent_length(X, y)
        if weights is not None:
            weights = np.asarray(weights, dtype=np.float64)
            if weights.shape != (len(y),) or not np.all(weights >= 0) or not weights.any():
                raise SymnetValueError(f"sample_weight must have {len(y)} numbers, none negative and not all zero")
        given = {"outliers": False, "units": None} | self.get_params()
        given.pop("loss", None)
        units, seed = given.pop("units"), validation.check_random_state(given.pop("random_state")).randint(2**31 - 1)
        options = read_options(**given, seed=seed)
        options = options._replace(budget=options.budget.share(1 / share))
        design = prepare(read_data(X, y, weights=weights), checked_loss(loss), units, merge_repeats=True)
        return discover_formula(design, options)


class SymbolicRegressor(base.RegressorMixin, _Estimator):  # type: ignore[misc]
    """`symnet.discover` as a scikit-learn estimator. Its options are `discover`'s, with `random_state` for the seed.

    Give `max_evaluations` for a fit that can be repeated. A pickled estimator does not keep the training data.

    Attributes:
        expr_: The formula, in a frame's column names or else in `x0`, `x1`, ...
        result_: All that `discover` gave. Its row numbers are positions in `X`.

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
        loss: str = "linear",
        outliers: bool = True,
        units: Mapping[Any, Any] | None = None,
        max_time: float | None = None,
        max_evaluations: int | None = None,
        random_state: Any = 0,
        n_jobs: int | None = None,
        progress: bool = False,
    ) -> None:
        self.functions = functions
        self.max_size = max_size
        self.loss = loss
        self.outliers = outliers
        self.units = units
        self.max_time = max_time
        self.max_evaluations = max_evaluations
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.progress = progress

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Search for the formula. `sample_weight` multiplies each row's loss."""
        y, sample_weight = _beside(X, y, "y"), _beside(X, sample_weight, "sample_weight")
        X = self._inputs(X, reset=True)
        self.result_ = self._discover(X, self._target(y, dtype=np.float64), sample_weight, self.loss)
        self.expr_ = self.result_.expr
        return self

    def predict(self, X: Any) -> Array:
        """The formula's values. A row with a missing cell, or outside the formula's domain, gives NaN."""
        validation.check_is_fitted(self)
        return self.result_.predict(self._inputs(X, reset=False))


class SymbolicClassifier(base.ClassifierMixin, _Estimator):  # type: ignore[misc]
    """`symnet.discover` with `loss="binomial"` as a scikit-learn classifier. Its options are `SymbolicRegressor`'s.

    With more than two classes it finds a formula for each class against the rest, and they share the budget.

    Attributes:
        classes_: The labels, sorted.
        expr_: The probability of `classes_[1]`. With more than two classes, a list with a formula for each.
        result_: All that `discover` gave, or a list likewise.

    >>> import numpy as np, symnet
    >>> X = np.random.default_rng(0).uniform(-1, 1, (200, 2))
    >>> model = symnet.SymbolicClassifier(max_evaluations=100).fit(X, np.where(X[:, 0] > X[:, 1], "left", "right"))
    >>> model.predict([[0.9, 0.1], [0.1, 0.9]]).tolist()
    ['left', 'right']
    """

    def __init__(
        self,
        *,
        functions: Iterable[Any] | None = None,
        max_size: int = 60,
        max_time: float | None = None,
        max_evaluations: int | None = None,
        random_state: Any = 0,
        n_jobs: int | None = None,
        progress: bool = False,
    ) -> None:
        self.functions = functions
        self.max_size = max_size
        self.max_time = max_time
        self.max_evaluations = max_evaluations
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.progress = progress

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Search for the formula. `sample_weight` multiplies each row's loss."""
        y, sample_weight = _beside(X, y, "y"), _beside(X, sample_weight, "sample_weight")
        X, labels = self._inputs(X, reset=True), self._target(y, dtype=None)
        multiclass.check_classification_targets(labels)
        self.classes_, codes = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise SymnetValueError("y has only one class. Give rows of at least two classes")
        wanted = range(len(self.classes_) == 2, len(self.classes_))
        targets = [(codes == code) * 1.0 for code in wanted]
        self._results = [self._discover(X, target, sample_weight, "binomial", len(wanted)) for target in targets]
        for code, result in zip(wanted, self._results, strict=True):
            result._classes = (None, self.classes_.tolist()[code])
        self.result_ = self._results if len(wanted) > 1 else self._results[0]
        self.expr_ = [result.expr for result in self._results] if len(wanted) > 1 else self._results[0].expr
        return self

    def predict_proba(self, X: Any) -> Array:
        """A column for each class. A row with a missing cell, or outside a formula's domain, gives NaN."""
        validation.check_is_fitted(self)
        X = self._inputs(X, reset=False)
        chances = np.column_stack([result.predict(X) for result in self._results])
        chances = np.hstack([1 - chances, chances]) if len(self._results) == 1 else chances + 1e-300
        return np.asarray(chances / chances.sum(1, keepdims=True))

    def predict(self, X: Any) -> Array:
        """The likeliest class of each row."""
        chances = self.predict_proba(X)
        if len(rows := np.flatnonzero(np.isnan(chances).any(1))):
            raise SymnetValueError(
                f"row {rows[0]} has a missing cell, or lies outside the formula's domain, so it has no class. "
                "Use predict_proba, which gives NaN for it"
            )
        return np.asarray(self.classes_[chances.argmax(1)])
