"""What `distill` gives back: a discovery whose status speaks of the model, or one for each of several outputs."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import sympy

from symnet.module import Net
from symnet.regression.conclusion import RIVALS, closing_remarks, message_of
from symnet.regression.description_length import Description, describe
from symnet.regression.distill.replacement import Signature
from symnet.regression.distill.samples import Samples, rounding_share
from symnet.regression.expression import from_expression
from symnet.regression.forms.results import FormResult
from symnet.regression.results import DiscoveryResult, FoundFormula, Front
from symnet.regression.selection import RIVAL_NATS
from symnet.regression.smooth_error import SmoothError, distance
from symnet.regression.table import Array, signs_of
from symnet.reporting.notebook import html_page

_OF_A_FORMULA = ("expr", "complexity", "_calls", "functions", "params")
# Two formulas are one function if they agree within this share on inputs that are this many times larger.
_SAME, _BEYOND = 0.01, 4
# As shares of the output's spread: the error of the poorest model that has learned a law, and rounding that matters.
_POOREST, _COARSE = 0.15, 0.01
_MOST_SHORTER = 3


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


def description_of(expr: sympy.Expr, symbols: Sequence[sympy.Symbol], columns: Array) -> Description:
    parts: list[sympy.Expr] = list(symbols)
    net = from_expression(expr, parts, exact=True)
    return describe(net, signs_of(np.nan_to_num(columns)) + (0,) * (len(parts) - len(symbols)))


def _residuals(result: DiscoveryResult, formula: FoundFormula) -> Array:
    rows = result._kept_rows()
    return np.asarray(rows.target - formula.predict(dict(zip(result._schema.symbols, rows.columns, strict=True))))


def _loss(result: DiscoveryResult, formula: FoundFormula) -> float:
    return float(np.mean(_residuals(result, formula)[result._kept_rows().fitted] ** 2))


def found_formula(result: DiscoveryResult, expr: sympy.Expr, nats_above: float = 0.0) -> FoundFormula:
    """A formula for the same rows as the result's, such as one whose numbers were tuned."""
    size = description_of(expr, result._schema.symbols, result._kept_rows().columns).size
    formula = FoundFormula(expr, size, math.nan, nats_above, _schema=result._schema)
    formula.loss = _loss(result, formula)
    return formula


def _other_functions(result: DiscoveryResult, chosen: FoundFormula, rivals: list[FoundFormula]) -> list[FoundFormula]:
    """Without those that are only another way to write an earlier one, and so agree with it beyond the samples too."""
    beyond = dict(zip(result._schema.symbols, _BEYOND * result._kept_rows().columns[:, :1000], strict=True))
    kept: dict[FoundFormula, Array] = {}
    for formula in (chosen, *rivals) if rivals else ():
        values = formula.predict(beyond)
        if not any(
            np.allclose(values, other, _SAME, _SAME * np.nanstd(other), equal_nan=True) for other in kept.values()
        ):
            kept[formula] = values
    return list(kept)[1:]


def with_choice(result: DiscoveryResult, chosen: FoundFormula, rivals: list[FoundFormula]) -> DiscoveryResult:
    """The result for the formula that the user's loss has chosen, which is compared with the model again."""
    rivals = _other_functions(result, chosen, rivals)
    if chosen.expr == result.expr:
        return replace(result, rivals=rivals)
    own = {name: getattr(chosen, name) for name in _OF_A_FORMULA if hasattr(chosen, name) and hasattr(result, name)}
    others, loss = [each for each in result.front if each.complexity != chosen.complexity], _loss(result, chosen)
    return replace(
        result,
        **own,
        loss=loss,
        front=Front(sorted([replace(chosen, loss=loss), *others], key=lambda each: each.complexity)),
        rivals=rivals,
        status="approximate",
        noise=math.sqrt(loss),
        noise_kind="absolute",
        # The held-out rows tested another formula.
        validation=result.validation._replace(r_squared=math.nan, rmse=math.nan),
        _rows=result._kept_rows()._replace(residuals=_residuals(result, chosen)),
    )


def reworded(result: DiscoveryResult, opening: str, *remarks: str) -> DiscoveryResult:
    """With a new verdict, unless it is exact. The other sentences of its message stay."""
    rows = result._kept_rows()
    closing = {*closing_remarks("approximate", "budget", True), *closing_remarks("approximate", "interrupted", True)}
    sentences = [each for each in result.message.split(". ") if each.lower() not in closing]
    # Each verdict on a formula speaks of the model, and no other sentence does.
    verdicts, others = sympy.sift(sentences, lambda sentence: "the model" in sentence, binary=True)
    if result.status == "approximate":
        verdicts = [f"{opening}, {distance(rows.residuals[rows.fitted], rows.target[rows.fitted])}"]
    last = closing_remarks(result.status, result.stopped, bool(result.rivals))
    return replace(result, message=message_of([*verdicts, *remarks, *others, *last]))


def as_tuned(result: DiscoveryResult, smooth: SmoothError, loss: float, model_loss: float) -> DiscoveryResult:
    """The model is no longer what the formula should match, so only its length says whether it may be a law."""
    nats = description_of(result.expr, result._schema.symbols, result._kept_rows().columns).nats
    kind = "approximate" if smooth.may_be_law(nats, 0) else "only an approximation"
    remarks = [f"the loss is {loss:.3g}, and was {model_loss:.3g} with the model"] * math.isfinite(loss)
    return reworded(result, f"{kind}: as tuned by the loss", *remarks)


def _shorter_laws(result: DiscoveryResult, smooth: SmoothError) -> Iterator[FoundFormula]:
    """The short formulas of the front that would do as well if the model were known to be a poor one."""
    rows = result._kept_rows()
    spread = float(np.std(rows.target[rows.fitted]))

    def nats(formula: FoundFormula) -> float:
        return description_of(formula.expr, result._schema.symbols, rows.columns).nats

    def length(formula: FoundFormula) -> float:
        return nats(formula) + smooth.evidence * math.log(max(math.sqrt(formula.loss) / spread, smooth.floor))

    for each in result.front:
        share = math.sqrt(each.loss) / spread
        is_new = each.complexity < result.complexity and all(each.expr != rival.expr for rival in result.rivals)
        is_possible = is_new and share < _POOREST and smooth.may_be_law(nats(each), 0)
        if is_possible and length(each) < length(result) + RIVAL_NATS:
            yield replace(each, _standing=f"may be the law, if the model is {100 * share:.2g}% off")


def with_rivals(result: DiscoveryResult, smooth: SmoothError, *, is_searched: bool) -> DiscoveryResult:
    """An exact formula has only exact rivals. An approximate one may owe its further terms to the model's error."""
    if result.status == "exact":
        rounding = smooth.rounding**2 * np.nanmean(result._kept_rows().target ** 2)
        rivals = [each for each in result.rivals if each.loss <= max(4 * result.loss, rounding)]
        message = result.message if rivals else result.message.replace(f". {RIVALS.capitalize()}", "")
        return replace(result, rivals=rivals, message=message)
    if result.status == "approximate" and is_searched and (shorter := list(_shorter_laws(result, smooth))):
        message = message_of([result.message, "if the model is a poor one, a shorter formula may be its law"])
        return replace(result, rivals=[*result.rivals, *shorter[:_MOST_SHORTER]], message=message)
    return result


def advice(samples: Samples, output: int) -> Iterator[str]:
    """How the model could be changed, so that the law of this output is easier to find."""
    targets, dtype = samples.targets[:, np.isfinite(samples.targets).all(0)], samples.signature.dtype
    if (share := rounding_share(samples.targets[output], dtype)) > _COARSE:
        name = str(dtype).removeprefix("torch.")
        yield f"rounding to {name} alone is {100 * share:.2g}% of the spread, so leave out any offset, or use more bits"
    if len(targets) > 1 and targets.size and targets.min() >= 0 and np.allclose(targets.sum(0), 1, atol=0.01):
        yield "the outputs look like a softmax, whose logits have shorter formulas, so distil those"


def for_the_model(
    result: DiscoveryResult, signature: Signature, smooth: SmoothError, remarks: Iterable[str]
) -> DiscoveryResult:
    """Each formula's module gets the model's call, and the numbers are known only as well as from a few rows."""
    rows = result._kept_rows()
    widening = math.sqrt(max(len(rows.fitted) / smooth.evidence, 1))
    noise = math.sqrt(np.mean((rows.residuals[rows.fitted] * rows.weights) ** 2))
    result = replace(result, _rows=rows._replace(scale=widening * noise))
    if result.status == "approximate":
        result.message = message_of([result.message, *remarks])
    if isinstance(result, FormResult):
        result.stderr = {name: widening * error for name, error in result.stderr.items()}
    for formula in (result, *result.front, *result.rivals):
        formula._module_of = signature
    return result
