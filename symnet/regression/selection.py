"""Which formula is chosen, how it is fitted to all rows, and which others would do as well.

The shortest description is chosen where it explains the data. Where it does not, its noise model is wrong, and the
formula that best predicts rows that were left out of its fit is chosen instead.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from symnet.regression.archive import Archive, Entry, Problem
from symnet.regression.cross_validation import CrossValidation, Forecast
from symnet.regression.description_length import REAL, TERM
from symnet.regression.losses import Loss
from symnet.regression.model import FREE, Evaluation, Factor, Node, Term, columns_of, nodes, substituted, total
from symnet.regression.pieces import has_kink
from symnet.regression.plausibility import awkwardness, implausibility
from symnet.regression.simplify import simplify
from symnet.regression.smooth_error import SmoothError
from symnet.regression.status import gross_rows
from symnet.regression.table import Array, Table, sample
from symnet.regression.table_search import TableSearch
from symnet.regression.trainer import Candidate

# Odds of 1 to 50.
RIVAL_NATS = 4.0
_MOST_RIVALS, _RUNNERS_UP = 5, 8
_DOUBT = 2.0
# A formula that explains the data gives way to one that predicts better by this many nats. Few linear
# models are tried, so they are seldom lucky. Against a constant, all of the gain may be luck.
_MARGIN, _MARGIN_OF_A_LINE, _FURTHER_MARGIN_OVER_A_CONSTANT = 3.0, 1.0, 1.0
# It must also explain this much more of the target's variance, or a tenth of what the other leaves.
_NOTICEABLE = 0.005
# With less relative noise than this, the mean and the median are as good as equal.
UNBIASED = 0.02
# The residuals' size, as a share of the target's spread.
NOISY, VERY_NOISY = 0.1, 0.3
# An approximation with so many nats of awkwardness is trusted only if it misses by less than that share.
_AWKWARD, _VERY_CLOSE = 12.0, 0.003
_REWEIGHTINGS = 10
MANY_NUMBERS, _ROWS_PER_NUMBER = 5, 5
# More rows would not make an approximation better.
_ROWS_FOR_AN_APPROXIMATION = 50_000
# Abs can imitate Max and Min, which are easier to read.
_KINK = 12.0
# With this evidence, rounding a weight may raise the error by a few percent.
_STRICT_EVIDENCE = 100


class Choice(NamedTuple):
    """`is_shortest` says that it was chosen by its description length, and is fitted under its own noise model.

    `is_projected` says that its numbers were fitted to a reference model, and are not to be fitted again.
    """

    net: Node
    is_shortest: bool
    is_projected: bool = False


class Fit(NamedTuple):
    """The chosen formula as fitted to all rows but its `outliers`. `archive` judges on those rows.

    `squares` is the least-squares problem that the formula solves, with the weights of its noise model or loss.
    """

    entry: Entry
    archive: Archive
    outliers: tuple[int, ...]
    squares: Table
    is_shortest: bool


def _try_lookalikes(archive: Archive, table: Table) -> None:
    """Submit the best formula with each of its columns swapped for any that is almost a power of it."""
    net = archive.best.net
    for column in columns_of(net) if len(table) > 2 else ():
        for other, logs in enumerate(table.logs):
            if other != column and abs(np.corrcoef(logs, table.logs[column])[0, 1]) > 0.99:
                slope, intercept = np.polyfit(logs, table.logs[column], 1).tolist()
                stand_in = Term(float(np.exp(intercept)), (Factor(other, slope, round(slope) % 2 == 1, True),))
                if swapped := simplify(substituted(net, column, total(stand_in)), table.column_signs):
                    archive.submit(swapped)


def estimated(node: Node, signs: Sequence[int], is_inner: bool = False) -> Node:
    """From noisy data, a number that may be simple only by chance is shown as the estimate that it is."""
    # The exponents of a lone product are known far better than any others.
    is_lone_product = not is_inner and len(node.terms) == len(nodes(node)) == 1
    terms = []
    for weight, factors, mode in node.terms:
        shown = []
        for base, power, odd, free in factors:
            if isinstance(base, Node):
                is_doubtful = base.sign == 1 and abs(power) not in (0.5, 1, 2)
                shown.append(Factor(estimated(base, signs, True), power, odd, free or is_doubtful))
            else:
                is_doubtful = signs[base] == 1 and bool(power % 0.5) and not is_lone_product
                shown.append(Factor(base, power, odd, free or is_doubtful))
        is_one = abs(weight) == 1 and not (is_lone_product and any(factor.free for factor in factors))
        terms.append(Term(weight, tuple(shown), mode if is_one else FREE))
    return node._replace(terms=tuple(terms))


def ranking(archive: Archive) -> list[Entry]:
    """Shortest first, once an inexact formula has paid for what is implausible in it, and for its luck.

    The constant goes before each formula that beats it by no more than the luckiest of its kind would.
    """
    constant = next((entry for entry in archive.entries if not columns_of(entry.net)), None)
    ranked: list[Entry] = []
    for entry in archive.entries:
        length = entry.length
        if not entry.is_exact and (not ranked or length < min(each.length for each in ranked) + RIVAL_NATS):
            length += implausibility(Evaluation(entry.net, archive.table))
        length += _KINK * (bool(archive.problem.thresholds) and has_kink(entry.net))
        if constant and length < constant.length and not entry.is_exact:
            # A formula with no trained number is shorter than the constant, and so could win with no gain at all.
            structure = entry.description.nats - TERM - REAL * bool(entry.description.parameters)
            if (lacking := structure + _DOUBT - (constant.noise.nats - entry.noise.nats)) > 0:
                length = constant.length + lacking
        ranked.append(entry._replace(length=length))
    return sorted(ranked, key=lambda entry: entry.length)


def memorises(entry: Entry, archive: Archive) -> bool:
    """Whether the rows repeat a few settings of the inputs, whose means are too few to pay for the formula."""
    table = archive.table_for(entry.noise)
    settings = table.distinct_rows
    if 2 * settings > len(table) or columns_of(entry.net) <= archive.problem.indicators:
        return False
    counts, goal = np.bincount(table.points), table.weights * table.goal
    parts = Evaluation(entry.net, table).residuals, goal - goal.mean()
    left, whole = (float(np.bincount(table.points, part) ** 2 @ (1 / counts)) for part in parts)
    gain = settings / 2 * math.log(whole / max(left, settings * entry.noise.sigma**2) + 1e-300)
    return 2 * entry.description.parameters > settings + 1 or entry.description.nats > gain + TERM + REAL + _DOUBT


def is_crowded(entry: Entry, archive: Archive) -> bool:
    """Whether a formula has many numbers, and too few rows for a test of its residuals to have any power."""
    count = entry.description.parameters
    return count >= MANY_NUMBERS and _ROWS_PER_NUMBER * count > len(archive.table)


def is_linear(net: Node) -> bool:
    factors = (term.factors for term in net.terms if term.factors)
    return all(len(each) == 1 and isinstance(each[0].base, int) and each[0].power == 1 for each in factors)


def _predicts_better(rival: Forecast, own: Forecast, validation: CrossValidation, scale: float) -> bool:
    """Clearly better, and also by the relative errors that the shortest formula has, if its `scale` is finite."""
    table, margin = validation.table, _MARGIN_OF_A_LINE if is_linear(rival.net) else _MARGIN
    margin += 0 if columns_of(own.net) else _FURTHER_MARGIN_OVER_A_CONSTANT
    if validation.merit(rival) > validation.merit(own) - margin:
        return False
    # Where most of the variance is noise, the shortest formula's own error owes much to its having been picked.
    if is_linear(rival.net) and columns_of(own.net) and own.error > validation.null_error / 2:
        return True
    if own.error - rival.error < min(_NOTICEABLE * validation.null_error, own.error / 10):
        return False
    weights = 1.0 if scale == math.inf else np.hypot(own.predictions * table.multiplier, scale) ** -2
    first, second = ((weights * validation.loss.of_rows(table, each.predictions)).sum() for each in (rival, own))
    return bool(first < second)


def _choices_for_a_model(search: TableSearch, smooth: SmoothError) -> Iterator[Choice]:
    """What predicts a model's output best is long, and follows the model's own error. It serves only if no law does."""
    archive = search.archive
    ranked = ranking(archive)
    if len(archive.table.columns) and not archive.is_enough(ranked[0]):
        for entry in ranked:
            if smooth.may_be_law(entry.description.nats, archive.noise_share(entry), if_poor=False):
                yield Choice(entry.net, True)
        validation = search.validation
        for entry in archive.front():
            validation.submit(entry.net)
        yield from (Choice(forecast.net, False) for forecast in sorted(validation.front, key=validation.merit))
    yield from (Choice(entry.net, True) for entry in ranked)


def runners_up(archive: Archive) -> list[Entry]:
    """If the target is a model's output: the best formulas on the view that the model's error may be of any size."""
    if not (smooth := archive.problem.smooth):
        return []

    def length(entry: Entry) -> float:
        return entry.description.nats + smooth.evidence * math.log(max(archive.noise_share(entry), smooth.floor))

    return sorted(archive.entries, key=length)[:_RUNNERS_UP]


def choices(search: TableSearch) -> Iterator[Choice]:
    """The formula to choose, and then those to fall back on if it has no value on some other row."""
    archive = search.archive
    if archive.problem.smooth:
        yield from _choices_for_a_model(search, archive.problem.smooth)
        return
    _try_lookalikes(archive, archive.table)
    if len(archive.table.columns) and not search.is_close(archive.best):
        search.hand_to_archive()
    shortest, *others = ranking(archive)
    explains = not archive.has_pattern(shortest) and not memorises(shortest, archive)
    is_close = search.is_close(shortest)
    # A formula with a number for every few noisy rows leaves no pattern, whether it is right or not.
    explains = explains and (is_close or not is_crowded(shortest, archive))
    if not len(archive.table.columns) or (explains and is_close):
        yield Choice(shortest.net, True)
    else:
        search.settle_outliers()
        validation = search.validation
        own = validation.submit(shortest.net)
        ranked = sorted(validation.front, key=validation.merit)
        # A close fit is not given up for a gain that nobody would notice.
        is_plausible = not implausibility(Evaluation(shortest.net, archive.table))
        is_plausible &= awkwardness(shortest.net) < _AWKWARD or archive.noise_share(shortest) < _VERY_CLOSE
        is_trusted = explains or (is_close and is_plausible and not memorises(shortest, archive))
        # The archive's squares only approximate a likelihood, which may rule a formula out, as for a count of 1 at 0.
        is_trusted &= bool(own and own.error <= validation.null_error) or not search.loss.is_likelihood
        if is_trusted and not (own and _predicts_better(ranked[0], own, validation, shortest.noise.asinh_scale)):
            yield Choice(own.net if own and search.loss.name != "linear" else shortest.net, True)
        yield from (Choice(forecast.net, False) for forecast in ranked)
    yield from (Choice(entry.net, True) for entry in others)


def _reweighted(problem: Problem, net: Node, loss: Loss, scale: float, most_rows: int) -> tuple[Node, Table]:
    """Iteratively reweighted least squares. With a finite `scale` the noise grows with the prediction above it.

    That is a quasi-likelihood fit (Wedderburn, 1974), which estimates the mean. Fitting logarithms would not.
    """
    table = squares = problem.table
    for _ in range(1 if loss.name == "linear" and scale == math.inf else _REWEIGHTINGS):
        values = Evaluation(net, table).value
        if scale < math.inf:
            squares = table.with_target(table.target, table.weights / np.hypot(values * table.multiplier, scale), 1.0)
        else:
            squares = loss.rescaled(table, values).working(table, values)
        trained = problem.trainer(sample(squares, most_rows, 0)).train([Candidate(net)], 0)
        if not trained or not np.isfinite(loss.of_rows(table, after := Evaluation(trained[0].net, table).value)).all():
            break
        net = trained[0].net
        if np.allclose(after, values, rtol=1e-6, atol=0):
            break
    return net, squares


def fit_all_rows(choice: Choice, problem: Problem, loss: Loss) -> Fit | None:
    """None if the formula has no value on some row of the problem's table."""
    table, net = problem.table, choice.net
    outliers: tuple[int, ...] = ()
    archive = Archive(problem._replace(weighted=True, outliers=False, robust=False) if loss.is_likelihood else problem)
    if not (entry := archive.judge(net)):
        return None
    if suspects := archive.outliers(entry):
        # Without a noise model to trust, an outlier must be far off by the plain error too.
        gross = suspects if choice.is_shortest else gross_rows(Evaluation(net, table).residuals, len(suspects))
        outliers = tuple(row for row in suspects if row in gross)
    if entry.noise.outliers:
        table = table.take(np.delete(np.arange(len(table)), outliers))
        archive = Archive(problem._replace(table=table, outliers=False))
        entry = archive.judge(net) or entry
    if problem.smooth and choice.is_shortest:
        entry = entry if choice.is_projected or entry.is_exact else _rounded_strictly(entry, archive)
        return Fit(entry, archive, outliers, archive.table_for(entry.noise), choice.is_shortest)
    has_noise_model = choice.is_shortest and (loss.name == "linear" or entry.is_exact)
    problem, scale = archive.problem, entry.noise.asinh_scale if has_noise_model else math.inf
    net = net if entry.is_exact else estimated(net, table.column_signs)
    if not columns_of(net) and not entry.is_exact:
        net, scale = total(Term(loss.best_constant(table))), math.inf
    if scale < math.inf:
        squares = archive.models.tables[scale]
        net = next((trained.net for trained in problem.trainer(squares).train([Candidate(net)], 0)), net)
    if choice.is_projected:
        squares = loss.working(table, Evaluation(net, table).value)
    elif scale == math.inf or entry.noise.sigma > UNBIASED:
        most_rows = len(table) if choice.is_shortest else _ROWS_FOR_AN_APPROXIMATION
        net, squares = _reweighted(problem, _with_free_scale(net, table, scale), loss, scale, most_rows)
    if loss.is_likelihood:
        working = Table.of(table.columns, squares.target, squares.weights**2, table.multiplier)
        archive = Archive(problem._replace(table=working))
    entry = archive.judge(net) or archive.judge(choice.net)
    return entry and Fit(entry, archive, outliers, squares, choice.is_shortest)


def _rounded_strictly(entry: Entry, archive: Archive) -> Entry:
    """A smooth error lets the search round 2.1 to 2. Such a number stays simple only if that costs next to nothing."""
    table, smooth = archive.table_for(entry.noise), archive.problem.smooth
    assert smooth
    table = replace(table, precision=max(table.precision, smooth.floor * archive.models.spreads[table.asinh_scale]))
    freed = Candidate(estimated(entry.net, table.column_signs))
    trained = archive.problem.trainer(table).train([freed], _STRICT_EVIDENCE)
    net = simplify(trained[0].net, table.column_signs) if trained else None
    return (net and archive.judge(net)) or entry


def _with_free_scale(net: Node, table: Table, scale: float) -> Node:
    """A weight of 1 may suit the median of skewed noise, and yet miss its mean."""
    if scale == math.inf:
        return net
    values = Evaluation(net, table).value * table.multiplier
    errors = (table.target - values) / np.hypot(values, scale)
    is_biased = abs(errors.mean()) > 3 * errors.std() / math.sqrt(len(errors))
    return total(*(term._replace(mode=FREE) for term in net.terms)) if is_biased else net


def rivals(archive: Archive, ranked: Sequence[Entry] = ()) -> list[Entry]:
    """Entries nearly as short as the first of `ranked`, by default the archive's best, that are other functions.

    Formulas that agree on the data are told apart on rows whose columns are shuffled and scaled.
    """
    best, *others = ranked or archive.entries
    table = sample(archive.table_for(best.noise), 200, 0)
    generator, rows = np.random.default_rng(0), np.tile(np.arange(len(table)), 8)
    # Beyond the data too, which is where formulas of one column part.
    columns: Array = generator.permuted(table.columns[:, rows], axis=1)
    columns = columns * np.exp(generator.uniform(-1, 1, columns.shape))
    indicators = sorted(archive.problem.indicators)
    columns[indicators] = table.columns[indicators][:, rows]
    elsewhere = replace(table.take(rows), columns=columns)

    def differ(first: Node, second: Node) -> bool:
        gaps = abs(Evaluation(first, elsewhere).residuals - Evaluation(second, elsewhere).residuals)
        return bool(np.mean(gaps > 3 * best.noise.sigma + 1e-8) > 0.02)

    found = [best]
    for entry in others:
        if entry.length < best.length + RIVAL_NATS and all(differ(entry.net, known.net) for known in found):
            found.append(entry)
    return found[1 : _MOST_RIVALS + 1]
