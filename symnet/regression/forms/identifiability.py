"""What a form leaves open whatever the data are, such as how a scale is shared between two unknowns."""

import itertools
from collections import defaultdict

import numpy as np

from symnet.compiler.frontend.leaves import listing
from symnet.regression.forms.bodies import Model, values_at
from symnet.regression.forms.form import Form
from symnet.regression.forms.judge import Judge, Judged
from symnet.regression.model import columns_of
from symnet.regression.table import Array
from symnet.statistics.least_squares import decompose

# The share of a change's effect that other changes must leave: at most rounding error, or at most a polynomial's.
_NONE, _LITTLE = 1e-5, 3e-3


def _slopes(judge: Judge, found: Judged, model: Model) -> list[Array]:
    """The Jacobian's rows for each body and then for the parameters. An equation among the constraints counts too."""
    jacobian = judge.form.jacobian(model, found.noises)
    return model.split(np.hstack([jacobian, judge.equation_slopes(model, found.model, 1.0)]))


def _can_imitate(changes: Array, change: Array, tolerance: float) -> bool:
    changes = changes[changes.any(1)] / np.linalg.norm(changes[changes.any(1)], axis=1, keepdims=True)
    left = change - np.linalg.lstsq(changes.T, change, rcond=1e-8)[0] @ changes
    return bool(np.linalg.norm(left) < tolerance * np.linalg.norm(change))


def open_choices(judge: Judge, found: Judged) -> tuple[list[str], set[str]]:
    """Sentences on what the data cannot settle, and the names whose values follow from a choice of scale or offset."""
    form, corrected = judge.form, found.model
    for unknown in range(len(form.names)):
        corrected = corrected.having(unknown, form.corrected(found.model, unknown).bodies[unknown])
    loose = found.model._replace(bodies=tuple(body.loosened(exponents=False) for body in found.model.networks.values()))
    *flexible, by_parameters = _slopes(judge, found, corrected)
    *inner, _ = _slopes(judge, found, loose)
    # A correction begins with the scale and the offset.
    changes = {name: np.vstack([own[:2], more]) for name, own, more in zip(form.names, flexible, inner, strict=True)}
    changes |= {symbol.name: row[None] for symbol, row in zip(form.written.parameters, by_parameters, strict=True)}
    told: list[set[str]] = []
    sentences = []
    for name, (position, what) in itertools.product(form.names, enumerate(("a scale", "an offset"))):
        others = [other for other in changes if other != name]
        sets = (each for count in (1, 2, 3) for each in itertools.combinations(others, count))
        change = changes[name][position]
        partners = next((s for s in sets if _can_imitate(np.vstack([changes[n] for n in s]), change, _NONE)), ())
        is_constant = not columns_of(found.model.networks[form.names.index(name)].net)
        if partners and not (position and is_constant) and {what, name, *partners} not in told:
            told.append({what, name, *partners})
            between = f"{listing([name, *partners[:-1]])} and {partners[-1]}"
            sentences.append(
                f"the form leaves open how {what} is shared between {between}, so the shortest formulas were taken"
            )
    chosen, absorbed = set().union(*told), defaultdict(list)
    for position, (symbol, change) in enumerate(zip(form.written.parameters, by_parameters, strict=True)):
        rest = np.delete(by_parameters, position, axis=0)
        if symbol.name in chosen:
            continue
        if _can_imitate(rest, change, _NONE):
            sentences.append(f"the data do not fix {symbol} apart from the other parameters")
            continue
        for name, own, more in zip(form.names, flexible, inner, strict=True):
            if _can_imitate(np.vstack([own, more, rest]), change, _LITTLE):
                if _can_imitate(np.vstack([more, rest]), change, _NONE):
                    chosen.add(symbol.name)
                    sentences.append(
                        f"{symbol} could be taken into {name}, whose formula was made as short as it can be"
                    )
                else:
                    absorbed[name].append(symbol.name)
                break
    for name, symbols in absorbed.items():
        sentences.append(
            f"another {name} could make up for another {listing(symbols)}, so the values and errors rest on its formula"
        )
    return sentences, chosen


def other_offsets(form: Form, found: Judged, unknown: int) -> list[tuple[float, Model]]:
    """If the rest of the model can make up for a constant in an unknown: constants to try, with the model for each.

    A formula is easiest to find where it needs no constant. That is where the rest have none, or often where the
    unknown is 0 at one end.
    """
    model, arguments = found.model, form.arguments(found.model)[unknown]
    slopes, effect = form.jacobian(model, found.noises), form.effects(model, found.noises, unknown).ravel()
    positions = model.split(np.arange(len(slopes)))
    slopes[positions[unknown]] = 0
    if not np.isfinite(effect).all():
        return []
    following = decompose(slopes, by_differences=True).solve(effect)
    values = values_at(model.bodies[unknown], arguments)
    left = np.linalg.norm(effect - following @ slopes)
    if left > _NONE * np.linalg.norm(effect) and left * np.ptp(values) > _NONE:
        return []
    shifts = [
        1 / following[k]
        for other, body in model.networks.items()
        for k in positions[other][body.constants != 0]
        if abs(following[k]) * np.ptp(values) * np.linalg.norm(slopes[k]) > _NONE
    ]
    shifts += [-values[abs(arguments).sum(0).argmin()], -values[abs(arguments).sum(0).argmax()]]
    # A weight is trained relative to its start, so a constant term must not come too near 0.
    return [(shift, model.moved(model.numbers - 0.999 * shift * following)) for shift in map(float, shifts)]
