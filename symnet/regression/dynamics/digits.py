"""Shows each weight of a fitted system as precisely as the data fix it, and no more so."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from symnet.regression.dynamics.terms import multiplied_out
from symnet.regression.dynamics.trajectory_fit import Fitted, NetworkPath, fit
from symnet.regression.model import FREE, Node, Term, nodes, total
from symnet.regression.table import Array

_MOST_DIGITS = 4
# A weight with a larger relative error is left as it was estimated.
_ROUGH = 0.02


def _decimal(value: float, error: float) -> tuple[float, float]:
    """The most probable short decimal near an estimate, and the logarithm of its odds against any other number."""
    options = []
    for digits in range(1, _MOST_DIGITS + 1):
        near, spacing = float(f"{value:.{digits}g}"), 10.0 ** (math.floor(math.log10(abs(value))) + 1 - digits)
        options.append((math.log(spacing / error / math.sqrt(2 * math.pi)) - ((near - value) / error) ** 2 / 2, near))
    return max(options)[::-1]


def _with_nets(fitted: Fitted, nets: Sequence[Node]) -> Fitted:
    return replace(fitted, path=fitted.path.with_nets(nets))


def _covariance(fitted: Fitted) -> Array:
    """Of the numbers. Each weight is a multiple of the one that its path was made with."""
    normal = np.nan_to_num(fitted.linear.jacobian @ fitted.linear.jacobian.T, posinf=0, neginf=0)
    return np.asarray(np.linalg.inv(normal + np.diag(1e-12 * normal.diagonal() + 1e-6)))


def _terms_of_numbers(path: NetworkPath) -> list[Term]:
    """For each number, the term that holds it."""
    return [own.built(own.numbers)[n].terms[t] for own in path.system.fits for n, t, _ in own.free]


def with_rough_weights_freed(fitted: Fitted) -> Fitted:
    """Multiplied out, and with an estimate in the place of each simple weight that the data fix only roughly.

    A rate of 0.9 ± 0.1 per year must not be shown as exactly 1.
    """
    nets = [multiplied_out(net) for net in fitted.path.nets]
    freed = _with_nets(fitted, [total(*(term._replace(mode=FREE) for term in net.terms)) for net in nets])
    errors, ends = np.sqrt(abs(_covariance(freed).diagonal())), freed.path.system.ends
    changed = []
    for net, own, end in zip(nets, freed.path.system.fits, ends, strict=True):
        by_place, root = dict(zip(own.free, errors[end - len(own.free) : end], strict=True)), len(nodes(net)) - 1
        terms = [
            term._replace(mode=FREE) if term.weight and by_place[root, k, None] > 2 * _ROUGH else term
            for k, term in enumerate(net.terms)
        ]
        changed.append(total(*terms))
    is_tight = not fitted.has_model_error
    found = None if changed == nets else fit(fitted.path.with_nets(changed), fitted.noise, tight=is_tight)
    return found if found and found.has_converged else _with_nets(fitted, nets)


def with_short_decimals(fitted: Fitted) -> NetworkPath:
    """The weights without the digits that the data do not support. Each rounding moves the others to make up for it."""
    fitted = _with_nets(fitted, fitted.path.nets)
    path, covariance = fitted.path, _covariance(fitted)
    # A term with a trained exponent has no weight that stays put.
    weights = {
        k: term.weight
        for k, term in enumerate(_terms_of_numbers(path))
        if term.weight and not any(f.free for f in term.factors)
    }
    numbers = path.numbers.copy()
    while weights := {k: weight for k, weight in weights.items() if 0 < covariance[k, k] < (_ROUGH * numbers[k]) ** 2}:
        options = {k: _decimal(w * numbers[k], abs(w) * math.sqrt(covariance[k, k])) for k, w in weights.items()}
        k = max(options, key=lambda k: options[k][1])
        if options[k][1] < 0:
            break
        effect = covariance[k] / covariance[k, k]
        numbers += effect * (options[k][0] / weights.pop(k) - numbers[k])
        covariance = covariance - np.outer(effect, covariance[k])
    return replace(path, numbers=numbers)
