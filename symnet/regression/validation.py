"""How well a formula predicts rows that the search had not seen, beside a linear model on the same rows."""

import math
from typing import NamedTuple

import numpy as np

from symnet.regression.cross_validation import CrossValidation
from symnet.regression.losses import Loss
from symnet.regression.model import Evaluation, Node
from symnet.regression.table import Array, Table, sample
from symnet.statistics.ridge import Ridge, ridge

_MOST_ROWS = 10_000
_REWEIGHTINGS = 8


class Validation(NamedTuple):
    """Errors on `rows` rows that were held out, of the formula and of a linear model of all inputs.

    With the `method` "held out", the search had not seen those rows, and the errors are those of the formula that was
    then the best. The search went on with all rows afterwards. A table of under 40 rows uses "leave one out": the
    formula's numbers are fitted without each row in turn, but its form was chosen on all rows, which flatters it.
    The linear model is a ridge regression, which is logistic for a yes/no target. Such a target also has an `accuracy`:
    the share of the rows whose outcome is the likelier one.
    """

    method: str
    rows: int
    r_squared: float
    rmse: float
    linear_r_squared: float
    linear_rmse: float
    accuracy: float | None = None
    linear_accuracy: float | None = None

    def __str__(self) -> str:
        rows = f"{self.rows} held-out rows" if self.method == "held out" else "rows left out one at a time"
        if self.accuracy is not None:
            return (
                f"accuracy on {rows}: {self.accuracy:.1%} (R² {self.r_squared:.3f}), "
                f"against {self.linear_accuracy:.1%} ({self.linear_r_squared:.3f}) for a logistic regression"
            )
        digits = 3 if not self.r_squared > 0.999 else min(2 - int(math.log10(1 - self.r_squared + 1e-9)), 9)
        return f"R² on {rows}: {self.r_squared:.{digits}f}, against {self.linear_r_squared:.3f} for a linear model"


def _linear_model(table: Table, loss: Loss) -> Ridge:
    """For a yes/no target it gives the log odds, with a penalty of 1."""
    if loss.name != "binomial":
        return ridge(table.columns, table.target, table.weights)
    values = np.full(len(table), loss.best_constant(table))
    for _ in range(_REWEIGHTINGS):
        working = loss.working(table, values)
        model = ridge(table.columns, working.target, working.weights, np.ones(1))
        values = model.intercept + model.weights @ table.columns
    return model


def _scores(table: Table, predicted: Array) -> tuple[float, float]:
    def mean_square(errors: Array) -> float:
        return float(np.average((errors / table.unit) ** 2, weights=table.weights**2))

    error = mean_square(np.nan_to_num(predicted - table.target, nan=np.inf, posinf=np.inf))
    variance = mean_square(table.target - np.average(table.target, weights=table.weights**2))
    return 1 - error / variance if variance else math.nan, math.sqrt(error) * table.unit


def _compared(method: str, table: Table, loss: Loss, predicted: Array, linear: Array) -> Validation:
    is_yes = table.target > 0.5
    hits = [(each > 0.5) == is_yes for each in (predicted, linear) if loss.name == "binomial"]
    accuracies = (float(np.average(each, weights=table.weights**2)) for each in hits)
    return Validation(method, len(table), *_scores(table, predicted), *_scores(table, linear), *accuracies)


def on_held_out_rows(net: Node, table: Table, loss: Loss, training: Array, held_out: Array) -> Validation:
    """`net` was found and fitted without the rows `held_out`."""
    test = table.take(held_out)
    model = _linear_model(sample(table.take(training), _MOST_ROWS, 0), loss)
    linear = loss.mean(model.intercept + model.weights @ test.columns)
    predicted = loss.mean(Evaluation(net, test).value)
    return _compared("held out", test, loss, predicted, linear)


def leaving_one_out(net: Node, validation: CrossValidation, table: Table) -> Validation:
    """`table` has the same rows as `validation`, in the user's columns."""
    forecast, loss = validation.judge(net), validation.loss
    predicted = loss.mean(forecast.predictions * validation.table.multiplier) if forecast else np.nan * table.target
    linear = loss.mean(_linear_model(table, loss).left_out)
    return _compared("leave one out", table, loss, predicted, linear)


def by_leverages(table: Table, loss: Loss, predicted: Array, leverages: Array) -> Validation:
    """Leaving a row out of a fit divides its residual by 1 minus its leverage."""
    left_out = table.target + (predicted - table.target) / np.maximum(1 - leverages, 0.01)
    rows = np.arange(0, len(table), -(-len(table) // _MOST_ROWS))
    linear = loss.mean(_linear_model(table.take(rows), loss).left_out)
    return _compared("leave one out", table.take(rows), loss, left_out[rows], linear)
