"""The user's `constraints` and `ranges`, read and checked."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
from sympy.core.function import AppliedUndef

from symnet.compiler.frontend.leaves import listing
from symnet.compiler.frontend.naming import head, name_of
from symnet.compiler.frontend.supplied import SuppliedFunctions
from symnet.compiler.frontend.text import parse
from symnet.compiler.frontend.vocabulary import callees
from symnet.errors import SymnetTypeError, SymnetValueError
from symnet.regression.forms.reading import Written, called_names, calls_in, undefined, with_calculus, with_functions

_ORDERS = {sympy.Gt: 1, sympy.Ge: 1, sympy.Lt: -1, sympy.Le: -1, sympy.Eq: 1}


class Relation(NamedTuple):
    """`margin` is 0 or more where it holds, or 0 for an equation. In it, a target is a function of all the columns.

    `ranges` are those that the user gave for its variables.
    """

    text: str
    margin: sympy.Expr
    kind: Any
    ranges: dict[sympy.Symbol, tuple[float, float]]


def _parts(relation: Any, text: str) -> Iterator[tuple[Any, Any, Any]]:
    kind = getattr(relation, "func", None)
    if kind is sympy.And:
        yield from (each for part in relation.args for each in _parts(part, text))
    elif kind in _ORDERS:
        larger, smaller = relation.args[:: _ORDERS[kind]]
        yield kind, larger, smaller
    elif isinstance(relation, bool | sympy.logic.boolalg.BooleanAtom):
        raise SymnetTypeError(
            f"a constraint is just {relation}, since Python or SymPy has already evaluated it. Write it as text, or "
            "with sympy.Eq and sympy.Derivative"
        )
    else:
        examples = "'y >= 0', 'diff(y, x) >= 0', 'f(0) = 0' or 'limit(y, x, oo) = 1'"
        raise SymnetTypeError(f"the constraint {text[:80]!r} is no equation or inequality. Write it like {examples}")


def _margin(difference: Any, text: str, written: Written, targets: Sequence[str]) -> sympy.Expr:
    known = {symbol.name: symbol for symbol in (*written.columns, *written.parameters)}
    known |= dict.fromkeys(("oo", "inf", "infinity"), sympy.oo) | known
    variables = {name: each.variables for name, each in written.unknowns.items()}
    variables |= dict.fromkeys(targets, written.columns)
    # A bare name stands for the function of its own variables.
    known |= {name: sympy.Function(name)(*own) for name, own in variables.items()}
    known = {each.name: each for own in variables.values() for each in own} | known
    # A target may be named after a state that is the argument of an unknown.
    called = (written.named[call.name] for call in calls_in(difference) if call.name in written.named)
    known |= {each.name: each for own in called for each in own.variables if each.name in targets}
    if isinstance(difference, sympy.Basic):
        # SymPy would take a derivative of a bare name to be 0 once it was rebuilt.
        difference = difference.replace(sympy.Derivative, lambda *args: sympy.Function("diff")(*args))
    difference = difference.xreplace({each: known.get(each.name, each) for each in difference.atoms(sympy.Symbol)})
    difference = with_calculus(difference)
    for call in calls_in(difference):
        if call.name not in variables:
            names = listing([*written.named, *targets])
            raise SymnetValueError(f"the constraint {text!r} calls {call.name!r}, but it can only speak of {names}")
        if len(call.args) != len(own := variables[call.name]):
            example = f"{call.name}({', '.join(map(str, own))})"
            raise SymnetValueError(f"the constraint {text!r} has {call}, but it takes the arguments {example}")
    if any(arg.has(sympy.Eq) for call in calls_in(difference) for arg in call.args):
        raise SymnetValueError(f"the constraint {text!r} names an argument. Write a value at a point as subs(y, x, 0)")
    for derivative in difference.atoms(sympy.Derivative, sympy.Limit):
        taken = derivative.variables if isinstance(derivative, sympy.Derivative) else derivative.args[1:2]
        if absent := [each for each in taken if each not in derivative.args[0].free_symbols]:
            raise SymnetValueError(f"in the constraint {text!r}, {derivative.args[0]} does not depend on {absent[0]}")
    if not difference.has(AppliedUndef, *written.parameters) and not difference.is_infinite:
        names = listing([*written.named, *targets, *map(str, written.parameters)])
        raise SymnetValueError(f"the constraint {text!r} must speak of one of {names}. A derivative is diff(y, x)")
    if any(part.is_infinite for part in sympy.Add.make_args(difference)):
        raise SymnetValueError(f"the constraint {text!r} compares with infinity. Compare with a number")
    return with_functions(difference, written.unknowns)


def read_relations(given: Any, ranges: Any, written: Written, targets: Sequence[str]) -> list[Relation]:
    relations, ranges = [], _read_ranges(ranges)
    for item in [] if given is None else given if isinstance(given, list | tuple | set) else [given]:
        text, names, relation = str(item), [], item
        if isinstance(item, str):
            item = re.sub(r"(?<![<>=!])=(?!=)", "==", item)
            names = called_names(item)
            relation = parse(item, callees(SuppliedFunctions(dict.fromkeys(names, print))))
        for kind, *sides in _parts(relation, text):
            larger, smaller = (undefined(side, names) if isinstance(item, str) else side for side in sides)
            margin = _margin(larger - smaller, text, written, targets)
            own = {each: ranges[each.name] for each in margin.atoms(sympy.Symbol) if each.name in ranges}
            relations.append(Relation(text, margin, kind, own))
    if ranges and not relations:
        raise SymnetValueError("ranges says where the constraints hold. Give constraints too")
    known = {each.name for relation in relations for each in (*relation.ranges, *written.columns)}
    if strangers := sorted(ranges.keys() - known):
        raise SymnetValueError(f"ranges names {strangers[0]!r}, which no constraint reads. Correct the name")
    return relations


def _read_ranges(given: Any) -> dict[str, tuple[float, float]]:
    ranges = {}
    if not isinstance(given, Mapping | None):
        raise SymnetTypeError(f"ranges must be a dict such as {{'x': (0, 10)}}, not {head(given)}")
    for key, ends in (given or {}).items():
        try:
            low, high = map(float, ends)
        except (TypeError, ValueError):
            low = high = math.nan
        if not -math.inf < low <= high < math.inf:
            raise SymnetValueError(
                f"the range of {name_of(key)!r} must be two finite numbers, (low, high), not {str(ends)[:40]}. "
                "For what happens at infinity, constrain a limit"
            )
        ranges[name_of(key)] = low, high
    return ranges
