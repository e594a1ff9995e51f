"""Implicit roots: their SymPy expression, their nodes, and their derivatives by the implicit function theorem."""

import math
from collections.abc import Sequence
from typing import Any

import sympy

from symnet.trained_ops.errors import SymnetValueError

from ..frontend.binding import import_body, import_limits
from ..frontend.importer import Importer, Scope, Steps, handles
from ..frontend.naming import head
from ..frontend.text import Callee, ParsedCall
from ..frontend.vocabulary import SOLVER_CALLEES
from ..ir.body import Problem, every_node, items, variables
from ..ir.derivative import differentiate
from ..ir.graph import Node, walk
from ..ir.loops import Nodes, Tangents, is_finite
from ..ir.record import OPERATORS
from .breakpoints import Features
from .full_range import in_full_range, may_come_back
from .problem import body_at, body_tangents, define_solver, operands_of, pose
from .residuals import FAILURES, Equations, Residuals, divided, rounding_scale
from .roots import root_from_guess, root_in_bracket, root_of_system

MOST_UNKNOWNS = 32
_SHORT_EQUATION = 30


class ImplicitRoot(sympy.Expr):  # type: ignore[misc, unused-ignore]
    """`ImplicitRoot(residuals, unknowns, guesses, bracket, number)`: one of the unknowns, where the residuals are 0.

    The first four are Tuples, of which `guesses` and `bracket` may be empty.
    """

    is_commutative = is_real = True

    @property
    def bound_symbols(self) -> list[Any]:
        return list(self.args[1])

    @property
    def free_symbols(self) -> set[Any]:
        residuals, unknowns, guesses, bracket, _ = self.args
        free: set[Any] = (residuals.free_symbols - set(unknowns)) | guesses.free_symbols | bracket.free_symbols
        return free

    @property
    def is_number(self) -> bool:
        # SymPy would try to compare it, and cannot evaluate it.
        return False

    def _eval_subs(self, old: Any, new: Any) -> Any:
        residuals, unknowns, guesses, bracket, number = self.args
        if old.free_symbols.isdisjoint(unknowns) and (changed := residuals._subs(old, new)) != residuals:
            renamed = {unknown: unknown.as_dummy() for unknown in unknowns if unknown in new.free_symbols}
            residuals = residuals.xreplace(renamed)._subs(old, new) if renamed else changed
            unknowns = unknowns.xreplace(renamed)
        return self.func(residuals, unknowns, guesses._subs(old, new), bracket._subs(old, new), number)

    def _eval_derivative(self, symbol: Any) -> Any:
        residuals, unknowns, *_, number = self.args
        if symbol in unknowns:
            return sympy.S.Zero
        column = sympy.Matrix(residuals)
        jacobian = column.jacobian(unknowns)
        replaced = jacobian.copy()
        replaced[:, int(number)] = -column.diff(symbol)
        derivative = replaced.det("laplace") / jacobian.det("laplace")
        roots = {unknown: self.func(*self.args[:-1], sympy.Integer(i)) for i, unknown in enumerate(unknowns)}
        stand_ins = {unknown: sympy.Dummy() for unknown in unknowns}
        return derivative.subs(stand_ins).xreplace({stand_ins[unknown]: root for unknown, root in roots.items()})

    def _as_call(self) -> Any:
        """In the form that text has."""
        residuals, unknowns, guesses, bracket, number = self.args
        if len(unknowns) == 1:
            return sympy.Function("implicit")(*residuals, *unknowns, *bracket, *guesses)
        return sympy.Function(f"implicit_{unknowns[number].name}")(residuals, unknowns, guesses)

    def _sympystr(self, printer: Any) -> Any:
        return printer._print(self._as_call())

    _latex = _pretty = _sympystr


def written_root(relation: Any, unknown: Any, *rest: Any) -> ParsedCall:
    """Text's `implicit(relation, unknown)`, which may go on with the two ends of a bracket, and then with a guess."""
    if relation.func is sympy.Eq:
        left, right = relation.args
        relation = ParsedCall(sympy.Add, (left, ParsedCall(sympy.Mul, (sympy.S.NegativeOne, right))))
    bracket, guess = (rest[:2], rest[2:]) if len(rest) > 1 else ((), rest)
    parts = (ParsedCall(sympy.Tuple, part) for part in ((relation,), (unknown,), guess, bracket))
    return ParsedCall(ImplicitRoot, (*parts, sympy.S.Zero))


SOLVER_CALLEES["implicit"] = Callee(written_root, 2, 5, expands=True)


def _jacobian(node: Node, point: Nodes) -> list[Node]:
    one, count = node.graph.constant(1), len(point)
    columns = [body_tangents(node, point, [one if i == j else None for i in range(count)]) for j in range(count)]
    return [column[row] or node.graph.constant(0) for row in range(count) for column in columns]


def _curvature(node: Node, jacobian: Nodes, point: Nodes) -> Node | None:
    nodes = node.attr.body.graph.ordered()
    is_elementary = all(OPERATORS[inner.op].c or OPERATORS[inner.op].is_arithmetic for inner in nodes if inner.args)
    if len(point) > 1 or len(nodes) > _SHORT_EQUATION or not is_elementary:
        return None
    features = Features(body_at(node, point), point[0])
    # Halley's method stops sooner, which is safe only where the equation is smooth.
    return None if features.switches or features.stepped else differentiate(jacobian, point[0])[0]


def _equations(node: Node) -> Equations:
    unknowns = variables(node.graph, node.attr.results - 1)
    values, jacobian = body_at(node, unknowns), _jacobian(node, unknowns)
    sizes, curvature = [rounding_scale(value, unknowns) for value in values], _curvature(node, jacobian, unknowns)
    fixed = [entry.call("detach") for entry in (*jacobian, *filter(None, [curvature]))]
    is_at_risk = may_come_back(values)

    def at(point: Nodes) -> Residuals:
        n, found = len(point), in_full_range([*values, *sizes, *fixed], unknowns, point, is_needed=is_at_risk)
        return Residuals(found[:n], found[n : 2 * n], found[2 * n : n * (n + 2)], *found[n * (n + 2) :])

    return at


def _tied_to_weights(node: Node, roots: Nodes) -> Nodes:
    """Newton steps of length 0, which give the weights that the body reads their derivatives, up to the third."""
    roots = [root.call("detach") for root in roots]
    for _ in range(2):
        (steps,) = divided(_jacobian(node, roots), [[f - f.call("detach") for f in body_at(node, roots)]])
        roots = [root - is_finite(step).select(step, 0) for root, step in zip(roots, steps, strict=True)]
    return roots


def _build(node: Node) -> list[Node]:
    graph, count, (has_guess,) = node.graph, node.attr.results - 1, node.attr.options
    guess, ends = operands_of(node)[: count * has_guess], operands_of(node)[count * has_guess :]
    equations, bracket = _equations(node), [ends[0].call(op, ends[1]) for op in ("min", "max") if ends]
    roots: Nodes
    if count > 1:
        roots, status = root_of_system(equations, guess or [graph.constant(1)] * count)
    elif ends and not any(end.op == "constant" and abs(end.attr) == math.inf for end in ends):
        *roots, status = root_in_bracket(equations, bracket[0], bracket[1], guess[0] if guess else None)
    else:
        start = graph.constant(1)
        if bracket:
            low, high = bracket
            below = is_finite(high).select(high - abs(high).call("max", 1), 1)
            start = is_finite(low).select(low + abs(low).call("max", 1), below)
            start = ((low <= guess[0]) & (guess[0] <= high)).select(guess[0], start) if guess else start
        *roots, status = root_from_guess(equations, guess[0] if guess and not bracket else start, bracket)
    reads_weights = any(inner.op in ("gather", "function") for inner in every_node(*node.attr.graphs))
    return [*(_tied_to_weights(node, roots) if reads_weights else roots), status]


def _tangents(node: Node, directions: Sequence[Tangents]) -> list[Tangents]:
    roots, zero = items(node)[:-1], node.graph.constant(0)
    changes = [body_tangents(node, roots, [None] * len(roots), direction) for direction in directions]
    moving = [[-(change or zero) for change in column] for column in changes if any(column)]
    solved = iter(divided(_jacobian(node, roots), moving) if moving else ())
    return [[*next(solved), None] if any(column) else [None] * node.attr.results for column in changes]


def _meaning(problem: Problem, operands: Sequence[Any], unknowns: Sequence[Any], residuals: Sequence[Any]) -> list[Any]:
    guesses = len(unknowns) * problem.options[0]
    parts = [sympy.Tuple(*part) for part in (residuals, unknowns, operands[:guesses], operands[guesses:])]
    return [ImplicitRoot(*parts, sympy.Integer(number)) for number in range(len(unknowns))]


define_solver("implicit", build=_build, tangents=_tangents, meaning=_meaning, failures=FAILURES, needs_doubles=True)


@handles(ImplicitRoot)
def _root(importer: Importer, expr: Any, scope: Scope) -> Steps[Node]:
    residuals, unknowns, guesses, bracket = (part.args for part in expr.args[:4])
    if not all(isinstance(unknown, sympy.Symbol) for unknown in unknowns):
        raise SymnetValueError(f"the unknown of implicit must be a name, not {head(unknowns[0])}")
    given = yield from import_limits(importer, (*guesses, *bracket), scope, expr)
    # A root does not depend on where the search starts, so a Float there is not trained.
    operands = [node if node.op == "constant" else node.call("detach") for node in given]
    bound, outputs = yield from import_body(importer, residuals, unknowns, scope, expr)
    if missing := [unknown for unknown, leaf in zip(unknowns, bound, strict=True) if leaf not in walk(outputs)]:
        raise SymnetValueError(f"the unknown {head(missing[0])} is not in the equation. Correct its name")
    if not operands and all(node.args or node in bound or node.op in ("constant", "number") for node in walk(outputs)):
        # A node needs an argument.
        guesses = operands = [importer.graph.constant(1)] * len(bound)
    return pose("implicit", operands, bound, outputs, unknowns, options=(bool(guesses),))[int(expr.args[4])]
