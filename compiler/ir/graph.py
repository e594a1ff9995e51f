"""One node type, interned as it is built, and the walks over it. Nothing here recurses.

A node's `op` names a record of the operator table, which says what its `attr` holds.
"""

import math
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from fractions import Fraction
from typing import Any, TypeAlias

from .attributes import UnitCall
from .limits import check_digits, check_nodes

Number: TypeAlias = int | Fraction | float
Operand: TypeAlias = "Node | Number"


class Node:
    """An operator applied to earlier nodes. Arithmetic on nodes builds more of them."""

    __slots__ = ("args", "attr", "graph", "id", "op", "origin")

    def __init__(self, graph: "Graph", op: str, args: tuple["Node", ...], attr: Any) -> None:
        self.graph = graph
        self.op = op
        self.args = args
        self.attr = attr
        self.id = len(graph.nodes)
        # The id of the formula node that this one came from.
        self.origin: int = self.id if graph.origin is None else graph.origin

    def __repr__(self) -> str:
        return f"Node({self.id}, {self.op}, {[arg.id for arg in self.args]}, {self.attr!r})"

    def call(self, op: str, *others: Operand) -> "Node":
        """Apply an operator of the table, with this node as its first argument."""
        return self.graph.call(op, self, *others)

    def select(self, if_true: Operand, if_false: Operand) -> "Node":
        """Choose between two values by this condition."""
        if self.op == "truth":
            return self.graph.lift(if_true if self.attr else if_false)
        return self.graph.call("select", self, if_true, if_false)

    def is_number(self, value: Number) -> bool:
        """Whether this is a constant equal to `value`."""
        return self.op == "constant" and bool(self.attr == value)

    @property
    def is_exact(self) -> bool:
        """Whether this is a constant whole number or fraction."""
        return self.op == "constant" and type(self.attr) in (int, Fraction)

    def __add__(self, other: Operand) -> "Node":
        return self.graph.sum((self, other), (1, 1))

    def __radd__(self, other: Number) -> "Node":
        return self.graph.sum((other, self), (1, 1))

    def __sub__(self, other: Operand) -> "Node":
        return self.graph.sum((self, other), (1, -1))

    def __rsub__(self, other: Number) -> "Node":
        return self.graph.sum((other, self), (1, -1))

    def __neg__(self) -> "Node":
        return self.graph.sum((self,), (-1,))

    def __abs__(self) -> "Node":
        return self.call("abs")

    def __mul__(self, other: Operand) -> "Node":
        return self.graph.product((self, other), (1, 1))

    def __rmul__(self, other: Number) -> "Node":
        return self.graph.product((other, self), (1, 1))

    def __truediv__(self, other: Operand) -> "Node":
        return self.graph.product((self, other), (1, -1))

    def __rtruediv__(self, other: Number) -> "Node":
        return self.graph.product((other, self), (1, -1))

    def __pow__(self, exponent: Operand) -> "Node":
        if not isinstance(exponent, Node):
            return self.graph.product((self,), (exponent,))
        return self**exponent.attr if exponent.is_exact else self.call("pow", exponent)

    def __lt__(self, other: Operand) -> "Node":
        return self.graph.call("lt", self, other)

    def __le__(self, other: Operand) -> "Node":
        return self.graph.call("le", self, other)

    def __gt__(self, other: Operand) -> "Node":
        return self.graph.call("lt", other, self)

    def __ge__(self, other: Operand) -> "Node":
        return self.graph.call("le", other, self)

    def __and__(self, other: "Node") -> "Node":
        return self.call("and", other)

    def __or__(self, other: "Node") -> "Node":
        return self.call("or", other)

    def __invert__(self) -> "Node":
        return self.args[0] if self.op == "not" else self.call("not")


Rule: TypeAlias = Callable[["Graph", Node, tuple[Node, ...]], Node | None]


class Graph:
    """Nodes in the order they were made, each after its arguments. Equal nodes are one node."""

    def __init__(self, *, limited: bool = False) -> None:
        self.nodes: list[Node] = []
        self.outputs: tuple[Node, ...] = ()
        # Every operator ever added, so that a pass with nothing to do can be skipped.
        self.ops: set[str] = set()
        self.origin: int | None = None
        self._limited = limited
        self._interned: dict[Hashable, Node] = {}
        self._ordered: tuple[tuple[Node, ...], list[Node]] = ((), [])

    def add(self, op: str, args: tuple[Node, ...] = (), attr: Any = None) -> Node:
        """The node for exactly this operator, arguments and attribute."""
        key: Any = (op, args, attr)
        # Python holds 2 equal to 2.0 and 0.0 equal to -0.0; a formula does not.
        if op == "constant":
            key = attr.hex() if type(attr) is float else (type(attr), attr)
        elif op == "product" and float in map(type, attr):
            key = (key, tuple(map(type, attr)))
        node = self._interned.get(key)
        if node is None:
            node = self._interned[key] = Node(self, op, args, attr)
            self.nodes.append(node)
            self.ops.add(op)
            if self._limited:
                check_nodes(len(self.nodes))
        return node

    def constant(self, value: Number | complex) -> Node:
        return self.add("constant", (), _whole_if_possible(value))

    def lift(self, operand: Operand) -> Node:
        return operand if isinstance(operand, Node) else self.constant(operand)

    def call(self, op: str, *args: Operand) -> Node:
        return self.add(op, tuple(map(self.lift, args)))

    def sum(self, terms: Iterable[Operand], signs: Iterable[int] | None = None) -> Node:
        """Add and subtract terms. Exact numbers alone are worked out at once."""
        args = tuple(map(self.lift, terms))
        attr = (1,) * len(args) if signs is None else tuple(signs)
        if attr == (1,):
            return args[0]
        if all(arg.is_exact for arg in args):
            total = 0
            for arg, sign in zip(args, attr, strict=True):
                total += sign * arg.attr
                check_digits(total)
            return self.constant(total)
        if attr == (-1,) and args[0].op == "constant":
            return self.constant(-args[0].attr)
        return self.add("sum", args, attr)

    def product(self, factors: Iterable[Operand], exponents: Iterable[Number] | None = None) -> Node:
        """Multiply powers. Exact ones are left out, and exact numbers alone are worked out at once."""
        given = tuple(map(self.lift, factors))
        powers = [
            (arg, _whole_if_possible(exponent))
            for arg, exponent in zip(given, (1,) * len(given) if exponents is None else exponents, strict=True)
            if exponent != 0 and not (arg.op == "constant" and type(arg.attr) is int and arg.attr == 1)
        ]
        if len(powers) == 1 and type(powers[0][1]) is int and powers[0][1] == 1:
            return powers[0][0]
        if all(arg.is_exact and type(exponent) is int and (arg.attr or exponent > 0) for arg, exponent in powers):
            total = Fraction(1)
            for arg, exponent in powers:
                check_digits(arg.attr, exponent)
                total *= Fraction(arg.attr) ** exponent
                check_digits(total)
            return self.constant(total)
        return self.add("product", *zip(*powers, strict=True))

    def rebuild(self, node: Node, args: tuple[Node, ...]) -> Node:
        """A node like `node`, which may belong to another graph, on new arguments."""
        return self.add(node.op, args, node.attr)

    def ordered(self) -> list[Node]:
        """The nodes that the outputs need, each after its arguments."""
        if self._ordered[0] is not self.outputs:
            self._ordered = (self.outputs, walk(self.outputs))
        return self._ordered[1]

    def rewrite(self, rule: Rule) -> "Graph":
        """A new graph, node by node. `rule(new graph, old node, new arguments)` gives None to keep a node."""
        graph = Graph()
        rewritten: dict[Node, Node] = {}
        for node in self.ordered():
            graph.origin = node.origin
            args = tuple([rewritten[arg] for arg in node.args])
            rewritten[node] = rule(graph, node, args) or graph.rebuild(node, args)
        graph.outputs = tuple(rewritten[output] for output in self.outputs)
        return graph

    def unit_calls(self) -> set[UnitCall]:
        """The distinct ways in which units are called, in loops too."""
        calls = {node.attr for node in self.ordered() if type(node.attr) is UnitCall}
        bodies = (body for node in self.ordered() for body in getattr(node.attr, "graphs", ()))
        return calls.union(*map(Graph.unit_calls, bodies))

    def library_units(self) -> set[str]:
        """The names of the library's units that are called."""
        return {call.name for call in self.unit_calls() if not call.tuned}

    def rows(self) -> list[tuple[str, tuple[int, ...], Any, int]]:
        """The nodes as flat `(op, argument ids, attr, origin)` rows."""
        return [(node.op, tuple(arg.id for arg in node.args), node.attr, node.origin) for node in self.nodes]

    @staticmethod
    def from_rows(rows: Iterable[tuple[str, Sequence[int], Any, int]], outputs: Iterable[int]) -> "Graph":
        graph = Graph()
        nodes: list[Node] = []
        for op, args, attr, graph.origin in rows:
            nodes.append(graph.add(op, tuple(nodes[arg] for arg in args), attr))
        graph.outputs = tuple(nodes[output] for output in outputs)
        return graph

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickling linked nodes would recurse as deep as the formula.
        return Graph.from_rows, (self.rows(), [output.id for output in self.outputs])


def _whole_if_possible(value: Any) -> Any:
    return value.numerator if type(value) is Fraction and value.denominator == 1 else value


def as_float(value: Number) -> float:
    """The nearest float, which for a huge exact number is infinite."""
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def walk(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """What `roots` need, short of the `known` nodes, depth first: each value is made close to its use."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Any]] = [(None, iter(roots))]
    while stack:
        for arg in stack[-1][1]:
            if arg not in seen and arg not in known:
                seen.add(arg)
                if arg.args:
                    stack.append((arg, iter(arg.args)))
                    break
                order.append(arg)
        else:
            node = stack.pop()[0]
            if node is not None:
                order.append(node)
    return order


def substitute(roots: Sequence[Node], replacements: dict[Node, Node]) -> list[Node]:
    """`roots` with some nodes replaced, in their own graph."""
    done = dict(replacements)
    for node in walk(roots, replacements):
        done[node] = node.graph.rebuild(node, tuple(done[arg] for arg in node.args))
    return [done[root] for root in roots]


def users_of(graph: Graph) -> dict[Node, list[Node | None]]:
    """Each needed node's users, once per use. None stands for an output."""
    users: dict[Node, list[Node | None]] = {node: [] for node in graph.ordered()}
    for node in graph.ordered():
        for arg in node.args:
            users[arg].append(node)
    for output in graph.outputs:
        users[output].append(None)
    return users
