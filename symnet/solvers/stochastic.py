"""`symnet.sde`."""

import itertools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import sympy
from sympy.core.function import AppliedUndef

from symnet.compiler.frontend.leaves import listing
from symnet.compiler.frontend.naming import head, is_small, name_of
from symnet.compiler.solvers.sde import SDE
from symnet.errors import SymnetKeyError, SymnetTypeError, SymnetValueError

_METHODS = ("auto", "euler", "milstein")
# Beyond this many nodes, SymPy is not asked whether two noises commute.
_LARGEST_EXPANDED = 400
_ROUNDING = 1e-12
Rows = list[list[Any]]


def _expression(value: Any, role: str) -> Any:
    if (
        isinstance(value, bool)
        or not isinstance(value, sympy.Expr | numbers.Real)
        or getattr(value, "is_Matrix", False)
    ):
        raise SymnetTypeError(f"{role} must be a SymPy expression or a real number, not a {type(value).__name__}")
    return sympy.sympify(value, strict=True)


def _by_state(given: Any, states: Sequence[Any], role: str) -> dict[Any, Any]:
    """A dict by state or name, a list or matrix with a row for each state, or the one state's value."""
    if isinstance(given, sympy.MatrixBase | np.ndarray):
        given = given.tolist()
    if not isinstance(given, Mapping):
        entries = given if isinstance(given, list | tuple) else [given]
        if len(entries) != len(states):
            raise SymnetValueError(f"{role} needs an entry for each of the states {listing(states)}. Give a dict")
        return dict(zip(states, entries, strict=True))
    return {_state(key, states, role): value for key, value in given.items()}


def _state(key: Any, states: Sequence[Any], role: str) -> Any:
    for state in (*(state for state in states if state == key), *states):
        if name_of(state) == name_of(key):
            return state
    raise SymnetKeyError(f"{role} names {head(key)}, which has no equation. Give it a drift, which may be 0")


def _noise_matrix(diffusion: Any, states: Sequence[Any]) -> tuple[Rows, list[Any] | None]:
    """A row for each state and a column for each Wiener process; and for diagonal noise, each process's state."""
    given = _by_state(diffusion, states, "diffusion")
    lists = {
        key: list(row) for key, row in given.items() if isinstance(row, list | tuple | sympy.MatrixBase | np.ndarray)
    }
    rows = {
        key: [_expression(e, f"the diffusion of {key}") for e in lists.get(key, [row])] for key, row in given.items()
    }
    rows = {key: row for key, row in rows.items() if key in lists or not row[0].is_zero}
    if not lists:
        noisy = [state for state in states if state in rows]
        return [[rows[state][0] if state == own else sympy.S.Zero for own in noisy] for state in states], noisy
    if len(widths := {len(row) for row in rows.values()}) > 1:
        raise SymnetValueError("the lists in diffusion differ in length. Give each a factor for every Wiener process")
    (width,) = widths
    return [rows.get(state, [sympy.S.Zero] * width) for state in states], None


def _correlations(correlation: Any, states: Sequence[Any], noisy: list[Any] | None) -> Any:
    if not isinstance(correlation, Mapping) or not all(type(key) is tuple and len(key) == 2 for key in correlation):
        raise SymnetTypeError("correlation must be a dict by pairs of states, such as {(x, y): 0.5}")
    if noisy is None:
        raise SymnetValueError("correlation is for one noise to each state. Put it into the lists of diffusion")
    matrix = sympy.eye(len(noisy))
    seen: dict[frozenset[Any], Any] = {}
    for pair, value in correlation.items():
        role = f"the correlation of {head(pair[0])} and {head(pair[1])}"
        r, ends = _expression(value, role), [_state(key, states, "correlation") for key in pair]
        if r.is_number and not (r.is_real and abs(r) <= 1):
            raise SymnetValueError(f"{role} is {value}. Give a coefficient from -1 to 1")
        if seen.setdefault(frozenset(ends), r) != r or (ends[0] == ends[1] and not (r - 1).is_zero):
            raise SymnetValueError(f"{role} {'must be 1' if ends[0] == ends[1] else 'is given twice, differently'}")
        if all(end in noisy for end in ends):
            i, j = map(noisy.index, ends)
            matrix[i, j] = matrix[j, i] = r
    if noisy and not matrix.free_symbols and (lowest := np.linalg.eigvalsh(np.array(matrix, float))[0]) < -_ROUNDING:
        raise SymnetValueError(
            f"the correlations of {listing(noisy)} cannot all hold: their matrix is not positive semidefinite "
            f"(it has the eigenvalue {lowest:.3g}). Check them; a pair that is left out counts as 0"
        )
    return matrix


def _cholesky(matrix: Any) -> Any:
    """SymPy's own refuses a singular matrix, which a correlation of 1 makes."""
    lower = sympy.zeros(*matrix.shape)
    for j in range(matrix.rows):
        rest = matrix[j:, j] - lower[j:, :j] * lower[j, :j].T
        if not (rest[0].is_number and abs(rest[0]) <= _ROUNDING):
            lower[j:, j] = sympy.Matrix([sympy.sqrt(rest[0]), *(entry / sympy.sqrt(rest[0]) for entry in rest[1:])])
    return lower


def _commutes(rows: Rows, states: Sequence[Any]) -> bool:
    """Whether each pair of Wiener processes can be shown to move the states alike in either order."""
    columns = [
        {x: b for x, b in zip(states, column, strict=True) if not b.is_zero} for column in zip(*rows, strict=True)
    ]

    def along(first: Mapping[Any, Any], factor: Any) -> Any:
        return sympy.Add(*(first[state] * factor.diff(state) for state in factor.free_symbols & first.keys()))

    for one, other in itertools.combinations(columns, 2):
        for state in one.keys() | other.keys():
            gap = along(one, other.get(state, sympy.S.Zero)) - along(other, one.get(state, sympy.S.Zero))
            if not is_small(gap, _LARGEST_EXPANDED) or not sympy.expand(sympy.nsimplify(gap, rational=True)).is_zero:
                return False
    return True


def _is_milstein(method: str, rows: Rows, states: Sequence[Any]) -> bool:
    if method == "milstein" and not _commutes(rows, states):
        raise SymnetValueError(
            "Milstein's scheme needs noise that commutes, as it does if each state's diffusion holds no other state "
            'with noise. Use method="euler"'
        )
    # A supplied function may have no derivative.
    is_supplied = any(call.has(*states) for row in rows for entry in row for call in entry.atoms(AppliedUndef))
    return method == "milstein" or (method == "auto" and not is_supplied and _commutes(rows, states))


def sde(
    drift: Mapping[Any, Any],
    diffusion: Any,
    t: Any,
    *,
    initial: Any,
    path: Any,
    step: Any,
    start: Any = 0,
    correlation: Mapping[tuple[Any, Any], Any] | None = None,
    method: str = "auto",
    substeps: int = 1,
) -> dict[Any, Any]:
    """The solution of the Itô equation dx = drift dt + diffusion dW: each state at time `t`, as a SymPy expression.

    Args:
        drift: `{state: expression}`, in the states, `t` and any other symbols.
        diffusion: `{state: expression}` gives each state a Wiener process of its own. `{state: [a, b]}`, or a Matrix
            with a row for each state, gives the factors of processes that all the states share.
        t: The symbol for time.
        initial: `{state: value}` at the time `start`.
        path: A symbol for a whole number that selects the noise. The same number gives the same path.
        step: The length of a step.
        start: The time of the initial values.
        correlation: `{(x, y): r}` correlates the processes of two states.
        method: `"euler"`, `"milstein"`, or `"auto"` for Milstein's scheme where the noise commutes.
        substeps: Each step sums the noise of this many shorter ones, so that it follows the path of `step/substeps`.

    >>> import sympy, symnet, torch
    >>> x, t, path = sympy.symbols("x t path")
    >>> solution = symnet.sde({x: -x}, {x: 0.5}, t, initial={x: 1}, path=path, step=0.01)
    >>> round(symnet.compile(solution[x])(t=1, path=torch.arange(10_000)).mean().item(), 2)
    0.37
    """
    if not isinstance(drift, Mapping) or not drift:
        raise SymnetTypeError("drift must be a dict with an expression for each state, such as {x: -k*x}")
    states = list(drift)
    for symbol in (t, *states):
        if not isinstance(symbol, sympy.Symbol if symbol is t else sympy.Symbol | AppliedUndef) or t in states:
            raise SymnetTypeError(f"the time and the states must be different SymPy symbols, not {head(symbol)!r}")
    if method not in _METHODS:
        raise SymnetValueError(f"method must be {', '.join(map(repr, _METHODS))}, not {head(method)!r}")
    if not isinstance(substeps, numbers.Integral) or substeps < 1:
        raise SymnetValueError(f"substeps must be a whole number from 1 up, not {substeps!r}")
    path = _expression(sympy.Symbol(path, integer=True) if isinstance(path, str) else path, "path")
    step, start = _expression(step, "step"), _expression(start, "start")
    if path.is_number and not (path.is_real and abs(path) < 2**53 and float(path).is_integer()):
        raise SymnetValueError(f"path must be a symbol, or a whole number below 2^53 in size, not {path}")
    if step.is_positive is False or (step.is_number and not step.is_positive):
        raise SymnetValueError(f"step must be positive and finite, not {step}")
    if held := [state for state in states if step.has(state) or path.has(state)]:
        raise SymnetValueError(f"step and path cannot depend on the state {held[0]}")
    given = _by_state(initial, states, "initial")
    if missing := [state for state in states if state not in given]:
        raise SymnetKeyError(f"there is no initial value for {listing(missing)}. Add it to initial")
    first = [_expression(given[state], f"the initial value of {state}") for state in states]

    # Dummies, so that subs(t, 1) sets the time of the result and leaves the equation alone.
    bound = {symbol: sympy.Dummy(symbol.name, real=True) for symbol in (t, *states)}
    noise, noisy = _noise_matrix(diffusion, states)
    noise = [[entry.xreplace(bound) for entry in row] for row in noise]
    mixed, is_steady = noise, True
    if correlation:
        lower = _cholesky(_correlations(correlation, states, noisy)).xreplace(bound)
        mixed = (sympy.Matrix(len(states), lower.rows, sympy.flatten(noise)) * lower).tolist()
        is_steady = not lower.has(*bound.values())
    # Constant mixtures of noises that commute do so too.
    is_milstein = _is_milstein(method, noise if is_steady else mixed, [bound[state] for state in states])
    drifts = [_expression(drift[state], f"the drift of {state}").xreplace(bound) for state in states]
    system = sympy.Lambda(
        tuple(bound.values()), sympy.Tuple(*((a, *row) for a, row in zip(drifts, mixed, strict=True)))
    )
    options = int(is_milstein), int(substeps), len(states)
    return {state: SDE(i, system, tuple(first), t, start, path, step, options) for i, state in enumerate(states)}
