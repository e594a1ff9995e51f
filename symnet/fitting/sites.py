"""The places where a formula can be wrong, and the formula with some of them changed.

An *edge* is one use of a node: an operand of a sum, product or function, or the result. Each has a factor and an
exponent, written or not. These are the weights that `trainable="units"` tunes, and the implicit ones besides.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import sympy

from symnet.compiler.frontend.exporter import Values, export_nodes, meaning
from symnet.compiler.frontend.importer import is_condition
from symnet.compiler.ir.formula import Formula
from symnet.compiler.ir.graph import Node, Number, walk
from symnet.compiler.operators import OPERATORS
from symnet.compiler.operators.structural import number

# The user, or None for the result, and the operand's position.
Edge: TypeAlias = tuple[Node | None, int]
FACTOR, EXPONENT, MISSING = "factor", "exponent", "missing"
_NO_VALUES = Values({}, {})
_PERIODIC = frozenset(("sin", "cos", "tan", "cot", "sec", "csc", "sinc", "mod", "frac", "besselj", "bessely"))
_LONGEST_LABEL = 60


class Site(NamedTuple):
    """One number, `written` at present, that acts on `edges`. MISSING is the exponent 0 of a `column` not there."""

    kind: str
    edges: tuple[Edge, ...]
    written: float
    # The same as SymPy's number, and what it is the factor or exponent of.
    number: Any
    subject: Any
    column: int = -1
    # Inside a periodic function, where only a start near the right value leads to it.
    periodic: bool = False

    def overlaps(self, other: "Site") -> bool:
        return (self.kind, self.column) == (other.kind, other.column) and not set(self.edges).isdisjoint(other.edges)


class Change(NamedTuple):
    site: Site
    value: float
    # For the exponent of a base that is negative somewhere: |x|^w, times the sign of x if odd.
    odd: bool | None = None
    # The simple number that `value` has been snapped to.
    exact: Any = None

    @property
    def number(self) -> Any:
        return sympy.Float(self.value) if self.exact is None else self.exact


def operand(formula: Formula, edge: Edge) -> Node:
    return (edge[0].args if edge[0] else formula.graph.outputs)[edge[1]]


def in_product(edge: Edge) -> bool:
    return edge[0] is not None and edge[0].op == "product"


def written_exponent(edge: Edge) -> Number:
    return edge[0].attr[edge[1]] if edge[0] and in_product(edge) else 1


def written_sign(edge: Edge) -> int:
    return edge[0].attr[edge[1]] if edge[0] and edge[0].op == "sum" else 1


def _is_negation(node: Node | None) -> bool:
    return node is not None and node.op == "sum" and len(node.args) == 1


def _edges(formula: Formula) -> Iterator[Edge]:
    """Those that carry a real number, from the result inwards."""
    yield None, 0
    for node in reversed(formula.graph.ordered()):
        fixed = OPERATORS[node.op].fixed_arguments if node.op in OPERATORS else ()
        for position, arg in enumerate(node.args):
            if node.op != "item" and position not in fixed and not is_condition(arg):
                yield node, position


class Sites:
    """`columns` are the symbols of the data's columns, by input slot, that may have been left out of a term."""

    def __init__(self, formula: Formula, columns: Mapping[int, Any]) -> None:
        self.formula = formula
        self.columns = columns
        self._expressions = export_nodes(formula, formula.graph, _NO_VALUES)
        order = formula.graph.ordered()
        self._varying: set[Node] = set()
        for node in order:
            if node.op == "input" or not self._varying.isdisjoint(node.args):
                self._varying.add(node)
        self._periodic = set(walk([node for node in order if node.op in _PERIODIC]))
        edges = list(_edges(formula))
        factors = [self._site(FACTOR, edge) for edge in edges if self._has_factor(edge)]
        exponents = [self._site(EXPONENT, edge) for edge in edges if self._has_exponent(edge)]
        self.all = [*factors, *exponents, *self._tied(edges, factors, exponents), *self._missing(factors)]

    def _has_factor(self, edge: Edge) -> bool:
        node = operand(self.formula, edge)
        if in_product(edge):
            # Elsewhere in a product it would only repeat the product's own factor.
            is_root = written_exponent(edge) % 1 != 0
            if node not in self._varying:
                return is_root and bool(self._expressions[node].is_negative)
            return is_root or node.op == "sum"
        return not _is_negation(edge[0]) and not node.is_number(0) and self._expressions[node] is not sympy.nan

    def _has_exponent(self, edge: Edge) -> bool:
        node = operand(self.formula, edge)
        if node not in self._varying and node.op != "number":
            return False
        if in_product(edge):
            return True
        return not _is_negation(node) and (node.op != "product" or len(self._varying.intersection(node.args)) > 1)

    def _site(self, kind: str, edge: Edge) -> Site:
        subject = self._expressions[operand(self.formula, edge)]
        if kind == EXPONENT:
            written = number(written_exponent(edge))
        else:
            written, rest = subject.as_coeff_Mul()
            written, subject = (written, rest) if written and written.is_finite else (sympy.S.One, subject)
            written *= written_sign(edge)
        return Site(kind, (edge,), float(written), written, subject, periodic=edge[0] in self._periodic)

    def _tied(self, edges: Sequence[Edge], factors: Sequence[Site], exponents: Sequence[Site]) -> list[Site]:
        """A slip that was copied: one number in several places, or a variable in the wrong unit wherever it stands."""
        groups: dict[Any, list[Site]] = defaultdict(list)
        for site in exponents:
            groups[EXPONENT, site.subject, site.written].append(site)
        for site in factors:
            if abs(site.written) != 1:
                groups[FACTOR, abs(site.written)].append(site)
        uses: dict[Node, list[Edge]] = defaultdict(list)
        for edge in edges:
            if (node := operand(self.formula, edge)) in self._varying:
                uses[node].append(edge)
        for node, shared in uses.items():
            for kind in (FACTOR, EXPONENT):
                subject = self._expressions[node]
                groups[kind, node] = [
                    Site(kind, (edge,), 1.0, sympy.S.One, subject, periodic=edge[0] in self._periodic)
                    for edge in shared
                ]
        tied: dict[Any, Site] = {}
        for members in groups.values():
            together = tuple(site.edges[0] for site in members)
            if len(together) > 1:
                site = members[0]._replace(edges=together, periodic=any(site.periodic for site in members))
                tied.setdefault((site.kind, frozenset(together)), site)
        return list(tied.values())

    def _missing(self, factors: Sequence[Site]) -> Iterator[Site]:
        for site in factors:
            edge = site.edges[0]
            if not in_product(edge) or written_exponent(edge) % 1:
                node = operand(self.formula, edge)
                node = node.args[0] if _is_negation(node) else node
                there = {arg.attr[0] for arg in (node.args if node.op == "product" else [node]) if arg.op == "input"}
                for column in sorted(self.columns.keys() - there):
                    yield site._replace(kind=MISSING, written=0.0, number=sympy.S.Zero, column=column)

    def _changed_operand(self, edge: Edge, expr: Any, changes: Sequence[Change]) -> Any:
        """The operand with its sign or exponent, as its user now takes it."""
        exponent, odd = number(written_exponent(edge)), None
        for change in changes:
            if change.site.kind == EXPONENT:
                same = written_exponent(edge) == change.site.written or exponent == change.site.number
                exponent, odd = change.number * (1 if same else exponent / change.site.number), change.odd

        def raised(base: Any) -> Any:
            if odd is None:
                return base if exponent is sympy.S.One else base**exponent
            return sympy.sign(base) ** int(odd) * sympy.Abs(base) ** exponent

        expr = expr if in_product(edge) else written_sign(edge) * raised(expr)
        for change in changes:
            if change.site.kind == FACTOR:
                coefficient, rest = expr.as_coeff_Mul()
                # Replacing the number, where multiplying it would leave a Float's rounding behind.
                if abs(float(coefficient)) == abs(change.site.written):
                    expr = sympy.sign(coefficient * change.site.number) * change.number * rest
                else:
                    expr = change.number / change.site.number * expr
            elif change.site.kind == MISSING:
                column = self.columns[change.site.column]
                expr *= column**change.number
        return raised(expr) if in_product(edge) else expr

    def expression(self, changes: Sequence[Change]) -> Any:
        by_edge = changes_by_edge(changes)
        done: dict[Node, Any] = {}
        for node in self.formula.graph.ordered():
            args = [done[arg] for arg in node.args]
            if node.op in ("sum", "product"):
                args = [self._changed_operand((node, i), arg, by_edge.get((node, i), ())) for i, arg in enumerate(args)]
                done[node] = (sympy.Add if node.op == "sum" else sympy.Mul)(*args)
                continue
            for i, arg in enumerate(args):
                args[i] = self._changed_operand((node, i), arg, by_edge[node, i]) if (node, i) in by_edge else arg
            done[node] = meaning(self.formula, node, args, _NO_VALUES)
        return self._changed_operand((None, 0), done[self.formula.graph.outputs[0]], by_edge.get((None, 0), ()))

    def describe(self, change: Change) -> str:
        site, edge = change.site, change.site.edges[0]
        old, new, subject = _short(site.number), _short(change.number), _short(site.subject)
        whole = edge[0] is None or (_is_negation(edge[0]) and edge[0] in self.formula.graph.outputs)
        if site.kind == MISSING:
            term = "the formula" if whole else f"the term {subject}"
            return f"exponent of {self.columns[site.column]} in {term}: 0 -> {new}"
        if len(site.edges) > 1:
            subject += " and its like" if site.kind == FACTOR and abs(site.written) != 1 else " everywhere"
        elif whole:
            subject = "the formula"
        elif self._is_ambiguous(site) and edge[0]:
            subject += f" in {_short(self._expressions[edge[0]])}"
        if site.kind == EXPONENT:
            how = {None: "", False: ", of its magnitude", True: ", keeping its sign"}[change.odd]
            return f"exponent of {subject}: {old} -> {new}{how}"
        if change.value == -site.written:
            subject = subject.replace("1", _short(abs(site.number)), 1) if site.subject == 1 and not whole else subject
            return f"sign of {subject}: {'+ -> -' if site.written > 0 else '- -> +'}"
        if site.subject == 1 and not whole:
            return f"constant{subject.removeprefix('1')}: {old} -> {new}"
        return f"factor of {subject}: {old} -> {new}"

    def _is_ambiguous(self, site: Site) -> bool:
        alike = [other for other in self.all if other.kind == site.kind and other.subject == site.subject]
        return len(alike) > 1


def changes_by_edge(changes: Sequence[Change]) -> dict[Edge, list[Change]]:
    by_edge: dict[Edge, list[Change]] = {}
    for change in changes:
        for edge in change.site.edges:
            by_edge.setdefault(edge, []).append(change)
    return by_edge


def _short(expr: Any) -> str:
    text = str(expr.xreplace({value: sympy.Symbol(f"{float(value):.6g}") for value in expr.atoms(sympy.Float)}))
    return text if len(text) <= _LONGEST_LABEL else text[:_LONGEST_LABEL] + "…"
