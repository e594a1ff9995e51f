"""Sums and products: a short one is written out, and any other becomes a loop."""

import functools
import math
from typing import Any

import sympy

from symnet.errors import LimitError, SymnetError

from ..ir.body import every_node, variables
from ..ir.graph import Node
from ..ir.limits import MAX_TERMS, check_nodes
from ..ir.record import OPERATORS
from ..solvers.problem import pose
from .binding import entries, recaptured, shaped_like
from .importer import Importer, Scope, Steps, Value, as_number, handles, import_numbers, is_whole
from .matrices import matrix_product
from .naming import head, is_small, is_variable
from .refusals import UNEVALUATED_BRANCH, refusal

# Up to this many terms are written out, where the passes, tracers and `trainable="units"` can see each of them.
_LONGEST_UNROLLED = 4096
# The same for a term that reads a table or calls a special function, for which a known index gives better code.
_LONGEST_SPECIALISED = 32_768
# After this many terms, the growth of the graph so far foretells its size.
_SAMPLED_TERMS = 16


def _invariants(body: Any, index: Any) -> list[Any]:
    """The largest parts of `body` that do not hold `index`."""
    # Holding a part keeps its id its own.
    parts: dict[int, tuple[Any, tuple[Any, ...]]] = {}
    varies: dict[int, bool] = {}
    found, stack = [], [body]
    while stack:
        part = stack[-1]
        _, args = parts.setdefault(id(part), (part, getattr(part, "args", ())))
        if waiting := [arg for arg in args if id(arg) not in varies]:
            stack += waiting
            continue
        if id(stack.pop()) not in varies:
            varies[id(part)] = (is_variable(part) and part == index) or any(varies[id(arg)] for arg in args)
            found += [arg for arg in args if varies[id(part)] and not varies[id(arg)]]
    return found if varies[id(body)] else [body]


def _span(low: Any, high: Any, first: Node, last: Node) -> int | None:
    """How far the last index lies from the first, if that is known now."""
    if is_whole(first) and is_whole(last):
        return int(last.attr - first.attr)
    if not (low.is_Float or high.is_Float) and is_small(low) and is_small(high) and (high - low).is_Integer:
        return int(high - low)
    return None


def _import_limit(limit: Any, scope: Scope, expr: Any) -> Steps[Node]:
    """A whole Float is a count, and no constant to train."""
    is_count = isinstance(limit, sympy.Float) and float(limit).is_integer()
    return (yield from import_numbers([sympy.Integer(int(limit)) if is_count else limit], scope, expr))[0]


@handles(sympy.Sum, sympy.Product)
def _series(importer: Importer, expr: Any, scope: Scope) -> Steps[Value]:
    *inner, (_, low, high) = expr.limits
    # SymPy's constructors walk the whole body.
    body = sympy.Basic.__new__(expr.func, expr.function, *inner) if inner else expr.function
    first, last = (yield from _import_limit(low, scope, expr)), (yield from _import_limit(high, scope, expr))
    if first.is_number(-math.inf) or last.is_number(math.inf):
        raise refusal(expr, f"Call .doit() for a closed form. {UNEVALUATED_BRANCH}")
    span = _span(low, high, first, last)
    if span is None:
        return _looped(importer, expr, body, scope, first, last)
    size = count = abs(span + 1)
    for _, start, end in inner:
        size *= abs(int(end - start) + 1) if start.is_Integer and end.is_Integer else count
    if size > _LONGEST_UNROLLED and not (importer.is_complex and isinstance(expr, sympy.Product)):
        if count > MAX_TERMS or (size > MAX_TERMS and all(bound.is_Integer for limit in inner for bound in limit[1:])):
            raise LimitError(
                f"{head(expr, 1)} is past the limit of {MAX_TERMS:,} terms. Call .doit() for a closed form"
            )
        inlined = set(importer.functions.being_inlined)
        try:
            value = _looped(importer, expr, body, scope, first, last)
            if size > _LONGEST_SPECIALISED or all(map(_is_elementary, entries(value))):
                return value
        except SymnetError:
            # The term needs to know its index, as the order of a derivative does.
            importer.functions.being_inlined = inlined
    return (yield from _unrolled(importer, expr, body, scope, first, span))


def _is_elementary(result: Node) -> bool:
    records = (OPERATORS[node.op] for node in every_node(*result.args[0].attr.graphs) if node.args)
    return all(record.c or record.expand or (record.is_structural and not record.reads_tensor) for record in records)


def _looped(importer: Importer, expr: Any, body: Any, scope: Scope, first: Node, last: Node) -> Value:
    op, index = "Sum" if isinstance(expr, sympy.Sum) else "Product", expr.limits[-1][0]
    bound = variables(importer.graph, 1)
    term = recaptured(importer, importer.run(body, scope.binding({index: bound[0]})), {index: bound[0]})
    if op == "Product" and not isinstance(term, Node):
        raise refusal(expr, "A product of matrices needs whole numbers for its limits")
    symbol = index if isinstance(index, sympy.Symbol) else sympy.Symbol(index.name, integer=True)
    return shaped_like(
        term, [pose(op, (first, last), bound, [as_number(entry, expr)], [symbol])[0] for entry in entries(term)]
    )


def _unrolled(importer: Importer, expr: Any, body: Any, scope: Scope, first: Node, span: int) -> Steps[Value]:
    graph, is_sum, index = importer.graph, isinstance(expr, sympy.Sum), expr.limits[-1][0]
    # SymPy follows Karr: bounds in reverse give the inverse of what lies between them.
    direction, offsets = (1, range(span + 1)) if span >= 0 else (-1, range(span + 1, 0))
    count = offsets.stop - offsets.start
    check_nodes(count * scope.repeats, f"unrolling {head(expr, 1)}")
    terms: list[Any] = []
    growths = []
    shared: dict[int, tuple[Any, Value]] = {}
    for offset in offsets:
        size = len(graph.nodes)
        value = graph.constant(first.attr + offset) if first.is_exact else first + offset if offset else first
        bound = scope.binding({index: value}, count)
        bound.memo.update(shared)
        term = yield body, bound
        if not terms and count > 1:
            shared = {id(part): bound.memo[id(part)] for part in _invariants(body, index) if id(part) in bound.memo}
        terms.append(recaptured(importer, term, {index: value}))
        growths.append(len(graph.nodes) - size)
        if len(terms) == _SAMPLED_TERMS:
            check_nodes(min(growths) * count, f"unrolling {head(expr, 1)}")
    if not terms and getattr(expr.function, "is_Matrix", False):
        shape = expr.function.shape
        terms = [(yield sympy.ZeroMatrix(*shape) if is_sum else sympy.Identity(shape[0]), scope)]
    if terms and not isinstance(terms[0], Node):
        if is_sum:
            columns = zip(*map(entries, terms), strict=True)
            return shaped_like(terms[0], [graph.sum(column, [direction] * len(terms)) for column in columns])
        if direction == 1 or not count:
            product: Value = functools.reduce(functools.partial(matrix_product, graph), terms)
            return product
    combine = graph.sum if is_sum else graph.product
    return combine([as_number(term, expr) for term in terms], [direction] * count)
