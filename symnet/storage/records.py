"""A Formula as JSON data, and back again with every part checked."""

import math
from typing import Any

import sympy

from symnet.compiler.frontend.structure import DEEPEST_NESTING
from symnet.compiler.ir.body import Body, Loop, Problem
from symnet.compiler.ir.formula import Formula, FunctionSlot, Layout, Slot, TunedNode
from symnet.compiler.ir.graph import Graph, Node
from symnet.compiler.ir.limits import check_nodes
from symnet.compiler.operators import OPERATORS
from symnet.storage.values import decode, encode
from symnet.trained_ops.descriptions import require

_DEEPEST_BODY = 32


def format_for(formula: Formula) -> int:
    records = [OPERATORS[node.op] for node in formula.graph.ordered()]
    return max((max(record.file_format, 2 if record.has_body else 1) for record in records), default=1)


def _attribute_record(node: Node) -> Any:
    if not OPERATORS[node.op].has_body:
        return encode(node.attr)
    return [
        {"arity": field.arity} | _graph_record(field.graph) if isinstance(field, Body) else encode(field)
        for field in node.attr
    ]


def _graph_record(graph: Graph) -> dict[str, Any]:
    numbers = {node: number for number, node in enumerate(graph.ordered())}
    return {
        "nodes": [[node.op, [numbers[arg] for arg in node.args], _attribute_record(node)] for node in numbers],
        "outputs": [numbers[output] for output in graph.outputs],
    }


def formula_record(formula: Formula) -> dict[str, Any]:
    return {
        **_graph_record(formula.graph),
        "layout": encode(formula.layout),
        "inputs": encode(formula.inputs),
        "parameters": encode(formula.parameters),
        "functions": encode(formula.functions),
    } | ({"weights": encode(formula.weights)} if formula.weights else {})


def _are_counts(values: Any, below: Any = None) -> bool:
    if not isinstance(values, tuple | list) or not all(type(value) is int and value >= 0 for value in values):
        return False
    return below is None or all(value < limit for value, limit in zip(values, below, strict=True))


def _is_leaf(leaf: Any) -> bool:
    return all(map(_is_leaf, leaf)) if isinstance(leaf, tuple) else isinstance(leaf, sympy.Basic)


def _slot(leaf: Any, name: Any, shape: Any, open_ended: Any) -> Slot:
    require(_is_leaf(leaf) and isinstance(name, str) and _are_counts(shape), "an input or a parameter is malformed")
    return Slot(leaf, name, shape, bool(open_ended))


def _layout(fields: Any, start: int, depth: int = 0) -> tuple[Layout, int]:
    """The layout, and where its outputs end."""
    kind, stated_start, shape, stored_parts, keys = fields
    require(stated_start == start and depth <= DEEPEST_NESTING, "the result's layout is malformed")
    require(shape is None or _are_counts(shape), "the result's shape is malformed")
    parts, end = [], start
    for stored in stored_parts:
        part, end = _layout(stored, end, depth + 1)
        parts.append(part)
    if kind in ("scalar", "matrix", "array"):
        end += math.prod(shape)
    else:
        require(kind in ("list", "tuple", "dict"), "the result's kind is unknown")
    require(shape is None or math.prod(shape) == end - start, "the result's shape does not fit its entries")
    return Layout(kind, start, shape, tuple(parts), keys), end


def _is_sound(formula: Formula, op: str, args: tuple[Node, ...], attr: Any, arity: int | None) -> bool:
    """`arity` is that of the body in which the node stands, if it does."""
    record = OPERATORS[op]
    if op == "item":
        if len(args) != 1 or not OPERATORS[args[0].op].several_results:
            return False
        source = args[0].attr
        return _are_counts([attr], [math.prod(source) if args[0].op == "solve" else source.results])
    if any(OPERATORS[arg.op].several_results for arg in args):
        return False
    if op == "argument":
        return not args and _are_counts([attr], [arity or 0])
    if arity is not None and op in ("input", "parameter", "weight"):
        return False
    if record.accepts:
        return isinstance(attr, record.attribute) and record.accepts(attr, len(args))
    if isinstance(attr, Loop):
        fits = len(args) == 1 + attr.body.arity and len(attr.body.graph.outputs) == 1 + attr.carried
        return fits and not attr.resumes and _are_counts([attr.carried], [len(args)])
    if isinstance(attr, Problem):
        is_named = all(isinstance(variable, sympy.Symbol) for variable in attr.variables)
        return is_named and _are_counts([attr.results]) and 0 <= attr.body.arity - len(attr.variables) <= len(args)
    if op in ("input", "parameter"):
        return not args and _are_counts(attr[:1]) and _are_counts(attr[1], formula.slot(op, attr[0]).shape)
    if op == "weight":
        return not args and _are_counts(attr.entry, [len(dict(formula.weights)[attr.slot].written)])
    if op == "gather":
        return (
            attr[0] in ("input", "parameter")
            and _are_counts(attr[1:])
            and 0 < len(args) == len(formula.slot(*attr).shape)
        )
    if op == "function":
        slot, output, orders = attr
        check_nodes(sum(orders), "a derivative")
        known = _are_counts([slot, output], [len(formula.functions), len(formula.functions[slot].names)])
        return known and _are_counts(orders) and 0 < len(args) == len(orders)
    is_stored = not record.is_structural or record.file_format > 1
    return is_stored and isinstance(attr, record.attribute) and len(args) == record.arity


def _read_graph(formula: Formula, graph: Graph, record: Any, arity: int | None = None, depth: int = 0) -> Graph:
    def field(stored: Any) -> Any:
        if not (isinstance(stored, dict) and "nodes" in stored):
            return decode(stored)
        require(depth < _DEEPEST_BODY and _are_counts([stored["arity"]]), "a body is malformed")
        return Body(_read_graph(formula, Graph(), stored, stored["arity"], depth + 1), stored["arity"])

    check_nodes(len(record["nodes"]))
    nodes: list[Node] = []
    for op, numbers, stored in record["nodes"]:
        require(_are_counts(numbers), "a node's arguments are malformed")
        args = tuple(nodes[number] for number in numbers)
        attr = tuple(map(field, stored)) if OPERATORS[op].has_body else decode(stored)
        kind = OPERATORS[op].attribute
        attr = kind(*attr) if hasattr(kind, "_fields") else attr
        require(_is_sound(formula, op, args, attr, arity), f"node {len(nodes)} is malformed")
        nodes.append(graph.add(op, args, attr))
    require(_are_counts(record["outputs"]), "the outputs are malformed")
    graph.outputs = tuple(nodes[number] for number in record["outputs"])
    return graph


def formula_from(record: Any) -> Formula:
    layout, count = _layout(decode(record["layout"]), 0)
    functions = tuple(FunctionSlot(names, bool(stacked)) for names, stacked in decode(record["functions"]))
    require(all(isinstance(name, str) for slot in functions for name in slot.names), "a function's name is not text")
    inputs, parameters = (tuple(_slot(*slot) for slot in decode(record[kind])) for kind in ("inputs", "parameters"))
    weights = tuple((name, TunedNode(*place)) for name, place in decode(record.get("weights", [])))
    formula = Formula(Graph(), layout, inputs, parameters, functions, weights)
    require(len(_read_graph(formula, formula.graph, record).outputs) == count, "the outputs do not fit the layout")
    return formula
