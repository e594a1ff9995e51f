"""Whether other unknowns would fit as well, since hidden states can follow them.

Only the measured states are tied to the data. If another course of the hidden ones goes with other rates, the formula
that was found is the shortest of many. This adds polynomials to the unknowns, and looks for a change of the rates that
the measurements hardly see.
"""

import itertools
import math
from dataclasses import replace

import numpy as np

from symnet.regression.forms.bodies import Corrected, Model, Network, Polynomial, table_of, values_at
from symnet.regression.forms.judge import Judge, Judged
from symnet.regression.forms.odes.collocation_form import CollocationForm
from symnet.regression.model import Term, power, product, total
from symnet.regression.table import Array

_DEGREES = 0, 1, 2, 3
# A change of the rates by this share of what the unknowns add to them is a large one. The data hardly see it if it
# adds less than this to χ².
_LARGE, _UNSEEN = 0.3, 4.0
_ROWS_PER_NUMBER = 4
# A polynomial only approximates another function, so cleaner data count as having this much noise.
_LEAST_NOISE = 1e-4


def _unseen_change(form: CollocationForm, found: Judged, degree: int) -> Model | None:
    model = found.model
    for unknown, arguments in enumerate(form.arguments(model)):
        body = Corrected.of(model.bodies[unknown], arguments, degree)
        size = float(np.sqrt(np.mean(values_at(body, arguments) ** 2))) or 1.0
        plain = replace(Polynomial.zero(arguments, degree), size=size)
        model = model.having(unknown, replace(body, correction=plain))
    if _ROWS_PER_NUMBER * len(model.numbers) > form.measurements.count and degree > 2:
        return None
    fit = form.begin(model, found.noises, held=True)
    fit.tightly(1)
    path = replace(fit.path, free=np.arange(len(model.numbers)))
    if not (calls := fit.system.calls(path)):
        return None
    # Each point counts by the time that it stands for, and each state by its own size.
    weights = np.sqrt(abs(path.mesh.increments(np.ones((len(path.states), 1))))) / (abs(path.states).max(0) + 1e-300)
    added = np.linalg.norm(weights * sum(call.effects * call.values[:, None] for call in calls))
    steps = 1e-6 * path.sizes
    rates = fit.system.rates(path.mesh, path.states, path.numbers + np.diag(steps)) - path.rates
    changes = (weights * rates).reshape(len(steps), -1) / (steps[:, None] * _LARGE * added)
    seen = fit.jacobian() / max(form.measurements.level(found.noises), _LEAST_NOISE) / math.sqrt(_UNSEEN)
    if not (np.isfinite(changes).all() and np.isfinite(seen).all()):
        return None
    # The largest change of the rates for which the misfit is at most 1. No number moves by much more than its size.
    whitening = np.linalg.inv(np.linalg.qr(np.vstack([seen.T, np.diag(0.1 / path.sizes)]), mode="r"))
    _, largest, directions = np.linalg.svd(changes.T @ whitening, full_matrices=False)
    return model.moved(model.numbers + whitening @ directions[0] / largest[0]) if largest[0] > 1 else None


def _as_network(changed: Corrected, arguments: Array) -> Network:
    """The formula's terms and monomials, without those that matter little."""
    assert isinstance(changed.body, Network)
    table, columns = table_of(arguments), range(len(arguments))
    chosen = (itertools.combinations_with_replacement(columns, d) for d in range(changed.correction.degree + 1))
    monomials = (product(map(power, each)) for each in itertools.chain(*chosen))
    terms = list(dict.fromkeys([*(term.factors for term in changed.body.net.terms), *monomials]))
    design = np.array([values_at(Network(total(Term(1.0, term)), table), arguments) for term in terms]).T
    values, norms = values_at(changed, arguments), np.linalg.norm(design, axis=0) + 1e-300
    shares = np.linalg.lstsq(design / norms, values, rcond=1e-6)[0]
    kept = np.flatnonzero(abs(shares) >= min(0.01 * np.linalg.norm(values), abs(shares).max()))
    return Network(total(*(Term(float(shares[k] / norms[k]), terms[k]) for k in kept)), table)


def ambiguous(judge: Judge, found: Judged | None) -> tuple[list[str], list[Judged]]:
    """The unknowns that the data do not determine, and a model that shows it, if one can be fitted."""
    form = judge.form
    if not (found and isinstance(form, CollocationForm)):
        return [], []
    for degree in _DEGREES:
        if not (changed := _unseen_change(form, found, degree)):
            continue
        shares, model = [], changed
        for unknown, arguments in enumerate(form.arguments(found.model)):
            body, before = changed.bodies[unknown], values_at(found.model.bodies[unknown], arguments)
            assert isinstance(body, Corrected)
            shares.append(np.linalg.norm(values_at(body, arguments) - before) / (np.linalg.norm(before) + 1e-300))
            model = model.having(unknown, _as_network(body, arguments))
        names = [name for name, share in zip(form.names, shares, strict=True) if share > max(shares) / 4]
        if not (rival := judge.refit(model, found.noises)):
            return names, []
        fits = rival.misfit < found.misfit + 2 * _UNSEEN or all(noise.sigma < _LEAST_NOISE for noise in rival.noises)
        return names, [rival] * (fits and form.differ(rival.model, found.model))
    return [], []
