"""What `distill` gives back: a discovery whose status speaks of the model, or one for each of several outputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import sympy

from symnet.module import Net
from symnet.regression.description_length import describe
from symnet.regression.distill.replacement import Signature
from symnet.regression.expression import from_expression
from symnet.regression.results import DiscoveryResult, FoundFormula, Front
from symnet.regression.smooth_error import SmoothError
from symnet.regression.table import Array, signs_of
from symnet.reporting.notebook import html_page

# A formula stands out if it is at most this complex, and none with up to so many more symbols halves its error.
_SHORT, _FURTHER_SYMBOLS = 35, 5


@dataclass(eq=False, repr=False)
class Distillation:
    """The formulas for a model that has several outputs.

    Attributes:
        outputs: A `DiscoveryResult` for each output, in the order of the flattened result.
    """

    outputs: list[DiscoveryResult]
    _signature: Signature

    @cached_property
    def net(self) -> Net:
        """All the formulas as one module, with the model's call and shapes."""
        return self._signature(*self.expr)

    @property
    def expr(self) -> list[sympy.Expr]:
        """The formula of each output."""
        return [each.expr for each in self.outputs]

    @property
    def complexity(self) -> int:
        """That of all the formulas together."""
        return sum(each.complexity for each in self.outputs)

    @property
    def status(self) -> str:
        """The weakest of the outputs' statuses."""
        return min((each.status for each in self.outputs), key=["approximate", "exact", "constant"].index)

    @property
    def message(self) -> str:
        """Each output's message, on a line of its own."""
        return "\n".join(f"output {k}: {each.message}" for k, each in enumerate(self.outputs))

    def predict(self, data: Any) -> Array:
        """The formulas' values, with shape `(rows, outputs)`."""
        return np.column_stack([each.predict(data) for each in self.outputs])

    def latex(self, digits: int = 4) -> list[str]:
        """Each formula in LaTeX, with its numbers rounded to `digits`."""
        return [each.latex(digits) for each in self.outputs]

    def to_dict(self) -> dict[str, Any]:
        """In the types of JSON."""
        return {"status": self.status, "outputs": [each.to_dict() for each in self.outputs]}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "net"}

    def __repr__(self) -> str:
        return "\n".join(map(repr, self.outputs))

    def _repr_html_(self) -> str:
        return html_page(*(each._repr_html_() for each in self.outputs))


def _percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"


def _spread(result: DiscoveryResult) -> float:
    rows = result._kept_rows()
    return float(np.std(rows.target[rows.fitted])) or 1.0


def _stands_out(result: DiscoveryResult, smooth: SmoothError) -> bool:
    """Whether the formula is short and close to the model, and the front is flat beyond it, as it is beyond a law."""
    nearby = [each.loss for each in result.front if each.complexity <= result.complexity + _FURTHER_SYMBOLS]
    share = math.sqrt(result.loss) / _spread(result)
    is_flat = share <= smooth.floor or min(nearby) >= result.loss / 4
    return is_flat and share < smooth.large and result.complexity <= _SHORT


def with_formula(result: DiscoveryResult, expr: sympy.Expr) -> DiscoveryResult:
    """The result with another formula as its choice, such as one whose numbers were tuned."""
    if expr == result.expr:
        return result
    rows, schema = result._kept_rows(), result._schema
    columns: list[sympy.Expr] = list(schema.symbols)
    net, signs = from_expression(expr, columns, exact=True), signs_of(np.nan_to_num(rows.columns))
    chosen = FoundFormula(expr, describe(net, signs + (0,) * (len(columns) - len(signs))).size, 0, 0, _schema=schema)
    residuals = rows.target - chosen.predict(dict(zip(schema.symbols, rows.columns, strict=True)))
    chosen.loss = float(np.mean(residuals[rows.fitted] ** 2))
    front = [each for each in result.front if each.complexity != chosen.complexity]
    return replace(
        result,
        expr=expr,
        complexity=chosen.complexity,
        loss=chosen.loss,
        front=Front(sorted([chosen, *front], key=lambda each: each.complexity)),
        status="approximate",
        rivals=[],
        noise=math.sqrt(chosen.loss),
        noise_kind="absolute",
        _rows=rows._replace(residuals=residuals),
    )


def _verdict(result: DiscoveryResult, smooth: SmoothError, done: str) -> tuple[str, str]:
    rows = result._kept_rows()
    if result.status == "constant":
        return "constant", "the model's output is constant on these inputs"
    if result.status == "exact" and not result.outliers:
        return "exact", "exact: it matches the model to rounding error"
    worst = np.nanmax(abs(rows.residuals)) / _spread(result)
    miss = f"{_percent(math.sqrt(result.loss) / _spread(result))} of the output's spread ({_percent(worst)} at most)"
    if done:
        return "approximate", f"approximate: {done}, it differs from the model by {miss}"
    if _stands_out(result, smooth):
        return "approximate", f"approximate: it differs from the model by {miss}, which may be the model's own error"
    return "approximate", f"only an approximation: no short law stands out. It differs from the model by {miss}"


def described(
    result: DiscoveryResult, signature: Signature, smooth: SmoothError, done: str, remarks: Sequence[str]
) -> DiscoveryResult:
    """The result with the model's call, and with a status and a message that do not take the model's error for noise.

    `done` says what was done to the formula, unless it is as the search found it.
    """
    status, verdict = _verdict(result, smooth, done)
    rows, sentences = result._kept_rows(), [verdict, *remarks]
    if count := len(result.rows_left_out):
        sentences.append(
            f"{count} of {len(rows.target)} rows were left out, where an input or the output is not finite"
        )
    if result.stopped == "interrupted":
        sentences.append("it was interrupted")
    first, *rest = sentences
    # The residuals repeat each other, so the numbers are known only as well as from a few rows.
    weighted = rows.residuals[rows.fitted] * rows.weights
    scale = float(np.linalg.norm(weighted)) / math.sqrt(min(smooth.evidence, len(weighted)))
    result = replace(
        result,
        status=status,
        message=". ".join([first, *(sentence[0].upper() + sentence[1:] for sentence in rest)]),
        _rows=rows._replace(scale=scale),
    )
    for formula in (result, *result.front, *result.rivals):
        formula._module_of = signature
    return result
