"""`symnet.compare`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from symnet.errors import SymnetTypeError, SymnetValueError, UnsupportedError, import_extra
from symnet.fitting.goodness import Goodness, Likelihood
from symnet.reporting.notebook import html_page, html_table
from symnet.reporting.text import aligned, plain
from symnet.statistics.likelihoods import ROBUST_LOSSES, information_criteria


class Row(NamedTuple):
    """One fit in a `Comparison`."""

    parameters: int
    log_likelihood: float
    aic: float
    delta_aic: float
    weight: float
    bic: float
    delta_bic: float
    against: Any = None
    likelihood_ratio: float = math.nan
    p_value: float = math.nan
    f_test_p_value: float = math.nan


class Comparison:
    """The result of `compare`. Printing it gives a table, and `comparison[name]` is a row.

    A row has the fields `parameters`, `log_likelihood`, `aic`, `delta_aic`, `weight` (Akaike's), `bic` and
    `delta_bic`. Its `likelihood_ratio`, `p_value` and `f_test_p_value` are those of a test `against` a simpler fit.

    Attributes:
        rows: The rows by name, in the order in which the fits were given.
        best: The name of the fit with the lowest AIC, among those that have converged.
        notes: What a reader of the numbers should know.
    """

    def __init__(self, rows: dict[Any, Row], notes: Sequence[str], converged: Sequence[Any]) -> None:
        self.rows, self.notes = rows, tuple(notes)
        self.best = min(converged or rows, key=lambda name: rows[name].aic)

    def __getitem__(self, name: Any) -> Row:
        return self.rows[name]

    def to_frame(self) -> Any:
        """A DataFrame with a row for each fit."""
        frame = import_extra("pandas", "pandas").DataFrame(list(self.rows.values()), list(self.rows))
        return frame.rename_axis("fit")

    def to_dict(self) -> dict[str, Any]:
        """The result in the types of JSON."""
        rows = [{"fit": name} | row._asdict() for name, row in self.rows.items()]
        return {"best": self.best, "fits": plain(rows), "notes": list(self.notes)}

    def _cells(self) -> list[tuple[str, ...]]:
        table: list[tuple[str, ...]] = [
            ("fit", "parameters", "AIC", "ΔAIC", "weight", "BIC", "ΔBIC", "against", "2·Δlog L", "p", "p (F)")
        ]
        for name, row in self.rows.items():
            numbers = [f"{row.aic:.2f}", f"{row.delta_aic:.2f}", f"{row.weight:.3f}", f"{row.bic:.2f}"]
            numbers += [f"{row.delta_bic:.2f}", "" if row.against is None else str(row.against)]
            test = (f"{row.likelihood_ratio:.2f}", f"{row.p_value:.2g}", f"{row.f_test_p_value:.2g}")
            table.append((str(name), str(row.parameters), *numbers, *(text * (text != "nan") for text in test)))
        columns = [column for column in zip(*table, strict=True) if any(column[1:])]
        return list(zip(*columns, strict=True))

    def __repr__(self) -> str:
        return "\n".join([*aligned(self._cells()), *(f"note: {note}" for note in self.notes)])

    def _repr_html_(self) -> str:
        headings, *rows = self._cells()
        return html_page(html_table(headings, rows), *(f"note: {note}" for note in self.notes))


def _check_comparable(fits: Mapping[Any, Likelihood]) -> None:
    (first_name, first), *_ = fits.items()
    for name, fit in fits.items():
        if fit.loss in ROBUST_LOSSES:
            raise UnsupportedError(f"the fit {name!r} has the {fit.loss} loss, which has no likelihood to compare")
        if not math.isfinite(fit.misfit):
            raise SymnetValueError(
                f"the fit {name!r} has no likelihood of its own, since it is exact, has failed, or is part of a larger "
                "fit. Leave it out"
            )
        if fit.values.shape != first.values.shape or not np.allclose(fit.values, first.values, rtol=1e-9, atol=0):
            raise SymnetValueError(
                f"the fits {first_name!r} and {name!r} are of different data ({len(first.values):,} and "
                f"{len(fit.values):,} values). Fit the same target, on the same scale, in the same rows"
            )
        if (fit.loss == "linear") != (first.loss == "linear") or fit.has_x_errors != first.has_x_errors:
            raise SymnetValueError(
                f"the fits {first_name!r} and {name!r} have likelihoods of different kinds. Counts can be compared "
                "only with counts, and a fit with x_sigma only with another"
            )


def _tested(row: Row, fit: Likelihood, simpler: Likelihood, freedom: int) -> Row:
    ratio = max(simpler.misfit - fit.misfit, 0)
    row = row._replace(likelihood_ratio=ratio, p_value=float(special.chdtrc(freedom, ratio)))
    # With one level of noise and the same weights, the ratio of the sums of squares has an exact distribution.
    if fit.hides_noise and simpler.hides_noise and math.isclose(fit.normaliser, simpler.normaliser):
        left = len(fit.values) - fit.parameters
        statistic = math.expm1(min(ratio / len(fit.values), 700)) * left / freedom
        row = row._replace(f_test_p_value=float(special.fdtrc(freedom, left, statistic)))
    return row


def compare(fits: Mapping[Any, Any] | Sequence[Any]) -> Comparison:
    """Compare several fits to the same data by AIC, BIC and the likelihood ratio test.

    Each fit is tested against the best of those that have the next smaller number of parameters. That test holds only
    if the simpler model is a special case of the other.

    Args:
        fits: Results of `fit`, in a dict by name or in a list.

    >>> import symnet
    >>> data = {"x": [0, 1, 2, 3, 4, 5], "y": [1.1, 2.9, 5.2, 6.9, 9.1, 10.8]}
    >>> table = symnet.compare({text: symnet.fit(text, data, "y") for text in ("a*x", "a*x + b", "a*x + b + c*x^2")})
    >>> table.best, round(table["a*x + b"].f_test_p_value, 4)
    ('a*x + b', 0.0007)
    """
    named = fits if isinstance(fits, Mapping) else dict(enumerate(fits)) if isinstance(fits, list | tuple) else {}
    if not named or not all(isinstance(fit, Goodness) for fit in named.values()):
        raise SymnetTypeError("compare takes results of fit, in a dict by name or in a list")
    found = {name: fit._likelihood() for name, fit in named.items()}
    _check_comparable(found)
    notes = [f"{name} has not converged, and is not ranked" for name, fit in named.items() if not fit.converged]
    sizes = {name: fit.parameters for name, fit in found.items()}
    if len({fit.hides_noise for fit in found.values()}) > 1:
        sizes = {name: sizes[name] + fit.hides_noise for name, fit in found.items()}
        notes.append("a level of noise that was taken from the residuals is counted as a parameter here")
    criteria = np.array([information_criteria(fit.misfit, len(fit.values), sizes[name]) for name, fit in found.items()])
    converged = [name for name, fit in named.items() if fit.converged]
    is_ranked = np.array([name in (converged or named) for name in named])
    excess = criteria - criteria[is_ranked].min(0)
    weights, rows = special.softmax(np.where(is_ranked, -excess[:, 0] / 2, -math.inf)), {}
    for place, (name, fit) in enumerate(found.items()):
        (aic, bic), (delta_aic, delta_bic) = criteria[place].tolist(), excess[place].tolist()
        rows[name] = Row(sizes[name], -fit.misfit / 2, aic, delta_aic, float(weights[place]), bic, delta_bic)
        if not (smaller := [other for other in found if sizes[other] < sizes[name]]):
            continue
        against = min(smaller, key=lambda other: (-sizes[other], found[other].misfit))
        simpler = found[against]
        obstacles = {
            "one of them has not converged": not (named[name].converged and named[against].converged),
            "a fit with priors is not at its greatest likelihood": fit.has_priors or simpler.has_priors,
            'its counts are overdispersed (for Poisson counts, use loss="negative_binomial")': fit.is_overdispersed,
            "it fits worse, so it does not hold that model or has missed its best fit": fit.misfit
            > simpler.misfit + 1e-3,
        }
        if reason := next((reason for reason, holds in obstacles.items() if holds), None):
            notes.append(f"{name} is not tested against {against}: {reason}")
        else:
            rows[name] = _tested(rows[name]._replace(against=against), fit, simpler, sizes[name] - sizes[against])
    if any(row.against is not None for row in rows.values()):
        notes.append("a p-value holds only if the simpler model is a special case of the other")
    return Comparison(rows, notes, converged)
