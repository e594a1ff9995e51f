"""From a finished search to a result: the status and its message, the front, and the error on held-out rows."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from scipy import special

from symnet.compiler.frontend.leaves import listing
from symnet.regression.archive import Archive, Entry, Problem
from symnet.regression.cross_validation import CrossValidation
from symnet.regression.description_length import describe
from symnet.regression.design import Design
from symnet.regression.model import Evaluation, Node, columns_of
from symnet.regression.noise import has_classes
from symnet.regression.operators import Calls, by_name, definitions_in
from symnet.regression.plausibility import awkwardness
from symnet.regression.results import DiscoveryResult, FoundFormula, Front
from symnet.regression.selection import (
    MANY_NUMBERS,
    NOISY,
    VERY_NOISY,
    Fit,
    choices,
    fit_all_rows,
    is_crowded,
    is_linear,
    memorises,
    ranking,
    rivals,
    runners_up,
)
from symnet.regression.smooth_error import SmoothError, distance
from symnet.regression.stages import Outcome
from symnet.regression.standard_errors import Rows, Spread
from symnet.regression.status import residual_pattern
from symnet.regression.table import Array
from symnet.regression.table_search import origin
from symnet.regression.validation import Validation, leaving_one_out, on_held_out_rows
from symnet.reporting.text import short

RIVALS = "other formulas explain the data as well"
_ROWS_FOR_THE_FRONT = 50_000
_OUTLIERS_NAMED = 5
_MANY_GAPS = 0.05
# A formula that was grown to fit the rows has hidden some of its pattern, and noisy measurements hide theirs. Weaker
# evidence then counts, since a false "consistent" does more harm than a false "approximate".
_FALSE_ALARMS, _FALSE_ALARMS_IF_DOUBTFUL = 0.01, 0.1
# A formula of many numbers counts as grown too, unless it has this many rows for each.
_AMPLE_ROWS = 20
_SHORT_NATS = 22
# More nats of awkwardness than one wave has.
_AWKWARD_FOR_A_LAW = 5.0
# The tests for a pattern notice a misfit whose squares add up to about `_DETECTABLE` times the noise's variance. A
# formula is confirmed only if they would have noticed a `_MISFIT` of this share of the target's spread.
_DETECTABLE, _MISFIT = 10, 0.1
# A chi-squared that is less likely than this is too large.
_TOO_LARGE = 1e-3


def _rms(values: Array) -> float:
    return float(scipy.linalg.norm(values, check_finite=False)) / math.sqrt(len(values))


def _two_digits(number: float) -> str:
    return f"{float(f'{number:.2g}'):g}"


def _formula(design: Design, entry: Entry, loss: float, above: float) -> FoundFormula:
    size = describe(design.expanded(entry.net), design.table.column_signs).size
    definitions = definitions_in(entry.net)
    calls = Calls(design.expression(entry._replace(net=by_name(entry.net))), definitions) if definitions else None
    return FoundFormula(design.expression(entry), size, loss, above, _schema=design.data.schema, _calls=calls)


def _losses(design: Design, entries: list[Entry], rows: Array | None = None) -> list[float]:
    """The mean squared errors, by default on all complete rows."""
    rows = np.flatnonzero(design.data.complete) if rows is None else rows
    rows = rows[:: -(-len(rows) // _ROWS_FOR_THE_FRONT)]
    predictions = design.predictions((entry.net for entry in entries), rows)
    return [float(np.mean((design.data.target[rows] - predicted) ** 2)) for predicted in predictions]


def _front(design: Design, outcome: Outcome, fit: Fit, chosen: FoundFormula, own: Entry) -> Front:
    """`own` is the chosen formula, as the search's archive judges it. Outliers do not decide what is on the front."""
    archive, rows = outcome.search.archive, _fitted_rows(design, fit)
    entries = [*archive.front(), *filter(None, map(archive.judge, outcome.search.findings().predictive))]
    sizes = [describe(design.expanded(entry.net), design.table.column_signs).size for entry in entries]
    own_error, *errors = _losses(design, [fit.entry, *entries], rows)
    losses = errors if len(rows) == design.data.complete.sum() else _losses(design, entries)
    points = zip(sizes, errors, losses, entries, strict=True)
    finite = [point for point in points if math.isfinite(point[1] + point[2])]
    front, least = Front(), math.inf
    for size, error, loss, entry in sorted([(chosen.complexity, own_error, 0, None), *finite], key=lambda p: p[:2]):
        # The chosen formula is on the front even if it was chosen by a relative error, which this is not.
        is_smaller = size < chosen.complexity and error > own_error
        is_larger = size > chosen.complexity and not own.is_exact
        is_better = error < 0.98 * least and all(size > each.complexity for each in front)
        if entry is None or ((is_smaller or is_larger) and is_better):
            front.append(_formula(design, entry, loss, entry.length - own.length) if entry else chosen)
            least = min(least, error)
    return front


def _noise(design: Design, fit: Fit, residuals: Array) -> tuple[str, float, str, Spread]:
    """The kind of noise, its size, both in words, and the noise of a new measurement."""
    scale, sigma, table = fit.entry.noise.asinh_scale, fit.entry.noise.sigma, fit.archive.table
    if design.loss.is_likelihood:
        size = _rms(residuals)
        # Counts may scatter more than Poisson's distribution says.
        pearson = Evaluation(fit.entry.net, fit.squares).residuals / np.sqrt(np.mean(design.table.weights**2))
        dispersion = float(pearson @ pearson) / max(len(pearson) - fit.entry.description.parameters, 1)
        words = "the chance in a yes/no outcome" if design.loss.name == "binomial" else "the noise of counts"
        is_wide = design.loss.name == "poisson" and special.chdtrc(len(pearson), len(pearson) * dispersion) < _TOO_LARGE
        words = f"noise of {dispersion:.2g} times the variance of Poisson counts" if is_wide else words
        return "absolute", size, words, Spread(math.sqrt(dispersion) if is_wide else 1.0)
    if scale == math.inf:
        return "absolute", sigma * table.unit, f"noise of {_two_digits(sigma * table.unit)}", Spread(sigma * table.unit)
    values = Evaluation(fit.entry.net, table).value * table.multiplier
    freedom = max(len(table) - fit.entry.description.parameters, 1)
    spread = Spread(math.sqrt((((table.target - values) / np.hypot(values, scale)) ** 2).sum() / freedom), scale)
    if design.offset:
        size = _rms(residuals)
        return "absolute", size, f"noise of {_two_digits(size)}", Spread(size)
    floor = "" if scale < np.quantile(abs(table.target), 0.1) else f", and at least {_two_digits(sigma * scale)}"
    return "relative", sigma, f"noise of {_two_digits(100 * sigma)}%{floor}", spread


def _status(
    design: Design, problem: Problem, fit: Fit, residuals: Array, noise: str, parts: Sequence[Node]
) -> tuple[str, str]:
    """`residuals` are those of the user's rows that were fitted. `parts` are the networks that were searched for."""
    data, entry, archive = design.data, fit.entry, fit.archive
    parameters, distinct = entry.description.parameters, archive.table.distinct_rows
    is_constant = not columns_of(entry.net) and not (design.groups and design.groups.scale)
    if problem.smooth:
        return _status_of_a_model(problem.smooth, fit, residuals, data.target[_fitted_rows(design, fit)], is_constant)
    is_long = parameters >= MANY_NUMBERS and distinct < _AMPLE_ROWS * parameters
    is_grown = is_long or not (fit.is_shortest or is_constant)
    # Rows that a noise model would like to set apart, but that are no outliers, may be a region.
    lenient = archive if design.loss.is_likelihood else Archive(problem._replace(table=archive.table))
    target = data.target[_fitted_rows(design, fit)]
    noise_share = _rms(residuals) / (_rms(target - target.mean()) + 1e-300)
    is_doubtful = is_grown or (noise_share > NOISY and not is_constant and origin(design.table) == "measured")
    false_alarms = _FALSE_ALARMS_IF_DOUBTFUL if is_doubtful else _FALSE_ALARMS
    pattern = lenient.pattern(judged := lenient.judge(entry.net) or entry, false_alarms)
    if is_doubtful and not pattern and judged.noise.asinh_scale < math.inf:
        # The formula estimates the mean, so its plain residuals must have no pattern either.
        pattern = residual_pattern(entry.net, archive.table, (), false_alarms)
    if entry.is_exact and not pattern and not design.loss.is_likelihood:
        if is_constant:
            return "constant", "the target is constant"
        if distinct - parameters > 2 or columns_of(entry.net) <= problem.indicators:
            return "exact", "exact: it matches the data to rounding error"
        return "approximate", f"not confirmed: it passes through all {distinct} different rows, as many formulas would"
    if data.has_sigma and data.weights is not None and (freedom := len(residuals) - parameters) > 0:
        chi2 = float(data.weights[_fitted_rows(design, fit)] @ residuals**2)
        if special.chdtrc(freedom, chi2) < _TOO_LARGE:
            return "approximate", f"only approximate: it misses by {math.sqrt(chi2 / freedom):.2g} times sigma"
    # A relative error says more only where the target spans decades.
    sizes = abs(archive.table.target)
    is_relative = fit.is_shortest and noise.endswith("%") and sizes.max() > 10 * sizes.min()
    miss = noise.removeprefix("noise of ") if is_relative else _two_digits(_rms(residuals))
    if pattern and is_constant:
        return "approximate", f"no formula was found that predicts better than the mean, though {pattern.description}"
    if pattern:
        doubt = "there are signs that " * (pattern.p_value > _FALSE_ALARMS)
        return "approximate", f"only approximate: it misses by about {miss}, and {doubt}{pattern.description}"
    if is_constant:
        return "noise", "no formula explains the target better than its mean: it looks like noise"
    # Among long formulas, some follow a few noisy rows by luck.
    has_form = not columns_of(entry.net) <= problem.indicators
    may_be_lucky = has_form and noise_share > NOISY and entry.description.nats > _SHORT_NATS + distinct / 2
    if is_crowded(entry, archive) or may_be_lucky or memorises(entry, archive):
        settings = f"{distinct} different rows are too few to confirm a formula of this length"
        return "approximate", f"only approximate: it misses by about {miss}, and {settings}"
    own_share = min(noise_share, archive.noise_share(entry)) if fit.is_shortest else noise_share
    may_hide_a_misfit = own_share * math.sqrt(_DETECTABLE / len(residuals)) > _MISFIT and has_form
    # A curve that is awkward, that was only the best predictor, or that runs through ratings is unlikely to be a law.
    is_rating = has_classes(archive.table.target) and not design.loss.is_likelihood
    is_unlikely = own_share > NOISY and (is_rating or sum(map(awkwardness, parts)) > _AWKWARD_FOR_A_LAW)
    is_unlikely |= noise_share > VERY_NOISY and not fit.is_shortest
    if may_hide_a_misfit or (is_unlikely and not all(map(is_linear, parts))):
        doubt = f"the residuals show no pattern, but {len(residuals)} rows with so much noise cannot confirm its form"
        return "approximate", f"only approximate: it misses by about {miss}, and {doubt}"
    caveat = ", though so few rows could hide a pattern" if distinct < 30 else ""
    return "consistent", f"consistent with the data: what is left looks like {noise}{caveat}"


def _status_of_a_model(
    smooth: SmoothError, fit: Fit, residuals: Array, target: Array, is_constant: bool
) -> tuple[str, str]:
    """A model's own error is no noise, so no test can confirm a formula that is not exact."""
    entry, archive = fit.entry, fit.archive
    if entry.is_exact and is_constant:
        return "constant", "the model's output is constant on these inputs"
    if entry.is_exact and archive.table.distinct_rows - entry.description.parameters > 2:
        return "exact", "exact: it matches the model to rounding error"
    miss = distance(residuals, target)
    if fit.is_shortest and smooth.may_be_law(entry.description.nats, archive.noise_share(entry)):
        return "approximate", f"approximate: {miss}, which may be the model's own error"
    return "approximate", f"only an approximation: {miss}"


def _fitted_rows(design: Design, fit: Fit) -> Array:
    return np.flatnonzero((design.positions >= 0) & ~np.isin(design.positions, fit.outliers))


def _set_apart(design: Design, outliers: list[int]) -> Iterator[str]:
    yield from design.data.notes
    if count := len(outliers):
        named = ", ".join(f"row {row}" for row in outliers[:_OUTLIERS_NAMED]) + ", ..." * (count > _OUTLIERS_NAMED)
        yield f"{count} of the rows {'is an outlier' if count == 1 else 'are outliers'}, left out of the fit ({named})"


def _needless_gaps(design: Design, chosen: FoundFormula, residuals: Array) -> Iterator[str]:
    """Advice, if many rows were left out only for cells that the formula does not read."""
    data, read = design.data, design.data.schema.reading(chosen.expr.free_symbols)
    spare = np.isfinite(residuals) & ~data.complete
    has_gap = dict(zip(data.schema.symbols, map(np.any, np.isnan(data.columns[:, spare])), strict=True))
    names = [repr(each.name) for each in data.schema.inputs if each not in read and has_gap[each.symbols[0]]]
    if names and spare.mean() > _MANY_GAPS:
        yield f"the formula does not read {listing(names)}, and inputs without that would keep {spare.sum()} more rows"


def _validation(design: Design, outcome: Outcome, fit: Fit) -> Validation:
    """Outliers do not count, for either model."""
    kept = np.delete(np.arange(len(design.table)), fit.outliers)
    if outcome.tested and len(held_out := np.intersect1d(kept, outcome.held_out)):
        net, training = design.expanded(outcome.tested.net), np.setdiff1d(kept, held_out)
        return on_held_out_rows(net, design.table, design.loss, training, held_out)
    searched = (design.groups.table(design.table) if design.groups else design.table).take(kept)
    return leaving_one_out(
        fit.entry.net, CrossValidation(fit.archive.problem, searched, design.loss), design.table.take(kept)
    )


def _row_weights(design: Design, fit: Fit, rows: Array, predicted: Array) -> tuple[Array, float | None]:
    """What multiplies the residuals of the user's rows in the fit, and the size of the weighted noise if known."""
    given = design.data.weights
    roots = np.ones(len(rows)) if given is None else np.sqrt(given[rows])
    if design.loss.is_likelihood:
        variances = predicted * (1 - predicted) if design.loss.name == "binomial" else predicted
        return roots / np.sqrt(np.maximum(variances, 1e-9)), None
    if design.loss.name != "linear":
        scaled = np.insert(
            fit.squares.weights / fit.archive.table.weights,
            np.subtract(fit.outliers, range(len(fit.outliers))).astype(int),
            0,
        )
        return roots * scaled[design.positions[rows]], None
    if fit.is_shortest and (scale := fit.entry.noise.asinh_scale) < math.inf:
        roots = roots / np.hypot(predicted - design.offset, scale)
    return roots, 1.0 if design.data.has_sigma else math.nan


class Assessment(NamedTuple):
    """What a formula's residuals say: the status with its sentence, and sentences on what was `set_apart`."""

    status: str
    verdict: str
    set_apart: list[str]
    rows: Rows
    # The fields of a result that describe the noise and the rows.
    described: dict[str, Any]

    def fields(self, status: str) -> dict[str, Any]:
        """For a result with this status. Unless that explains the data, its errors assume no model of the noise."""
        rows = self.rows._replace(scale=None) if status == "approximate" else self.rows
        return self.described | {"status": status, "_rows": rows}


def assess(design: Design, problem: Problem, fit: Fit, predicted: Array, parts: Sequence[Node]) -> Assessment:
    """`predicted` is for the user's rows, and `parts` are the networks that were searched for."""
    data, rows = design.data, _fitted_rows(design, fit)
    residuals, outliers = data.target - predicted, design.rows_of(fit.outliers)
    kind, noise, words, spread = _noise(design, fit, residuals[rows])
    has_one_noise = data.weights is None or design.loss.is_likelihood or not np.ptp(data.weights[rows])
    described = {
        "noise": noise,
        "noise_kind": kind,
        "outliers": outliers,
        "rows_left_out": np.flatnonzero(~data.complete).tolist(),
        "_loss": design.loss.name,
        "_spread": spread if has_one_noise else None,
        "_classes": data.classes,
    }
    return Assessment(
        *_status(design, problem, fit, residuals[rows], words, parts),
        list(_set_apart(design, outliers)),
        Rows(data.columns, data.target, residuals, rows, *_row_weights(design, fit, rows, predicted[rows])),
        described,
    )


def closing_remarks(status: str, stopped: str, has_rivals: bool) -> Iterator[str]:
    if has_rivals:
        yield RIVALS
    if stopped == "interrupted":
        yield "the search was interrupted"
    elif stopped == "budget" and status == "approximate":
        yield "a longer search may find more"


def message_of(sentences: Sequence[str]) -> str:
    first, *rest = sentences
    return ". ".join([first, *(sentence[0].upper() + sentence[1:] for sentence in rest)])


def conclude(design: Design, problem: Problem, outcome: Outcome) -> DiscoveryResult:
    """`problem` has all rows, in the search's columns."""
    data, archive = design.data, outcome.search.archive
    ranked_choices = itertools.chain(outcome.projected, choices(outcome.search))
    fit = next(filter(None, (fit_all_rows(choice, problem, design.loss) for choice in ranked_choices)))
    assessment = assess(design, problem, fit, next(design.predictions([fit.entry.net])), [fit.entry.net])
    status, residuals = assessment.status, assessment.rows.residuals
    chosen = _formula(design, fit.entry, float(np.mean(residuals[data.complete] ** 2)), 0.0)

    ranked = ranking(archive)
    own = ranked[0] if fit.is_shortest else archive.judge(fit.entry.net) or ranked[0]
    others = rivals(archive, ranked) if fit.is_shortest and status != "noise" else []
    table, loss_of = outcome.search.given.table, design.loss.of_rows
    others = [each for each in others if np.isfinite(loss_of(table, Evaluation(each.net, table).value)).all()]
    losses = zip(others, _losses(design, others) if others else (), strict=True)
    formulas = [_formula(design, entry, loss, entry.length - own.length) for entry, loss in losses]
    formulas = [formula for formula in formulas if short(formula.expr) != short(chosen.expr)]

    sentences = [*assessment.set_apart, assessment.verdict, *_needless_gaps(design, chosen, residuals)]
    return DiscoveryResult(
        *(chosen.expr, chosen.complexity, chosen.loss, 0.0),
        front=_front(design, outcome, fit, chosen, own),
        message=message_of([*sentences, *closing_remarks(status, outcome.stopped, bool(formulas))]),
        rivals=formulas,
        validation=_validation(design, outcome, fit),
        evaluations=outcome.search.evaluations,
        stopped=outcome.stopped,
        _schema=data.schema,
        _calls=chosen._calls,
        _runners_up=[design.expression(each) for each in runners_up(archive)],
        **assessment.fields(status),
    )
