"""The unit graph as networkx shows it."""

from collections.abc import Collection
from typing import Any

import networkx as nx

from ..ir.record import OPERATORS
from .formula import Formula
from .graph import Graph, Node, as_float


def _attributes(formula: Formula, node: Node, trained_ops: Collection[int]) -> dict[str, Any]:
    op, attr = node.op, node.attr
    if op in ("input", "parameter"):
        slot = formula.slot(op, attr[0])
        return {"op": op, "kind": op, "name": str(slot.element(attr[1])) if attr[1] else slot.name}
    if op == "weight":
        return {"op": op, "kind": "parameter", "name": f"{attr[0]}[{attr[1][0]}]"}
    if op == "constant":
        return {"op": op, "kind": op, "value": as_float(attr)}
    if op == "unit":
        return {"op": attr.name, "kind": op, "gain": attr.gain, "tuned": attr.tuned}
    if op == "invoke":
        name = ", ".join(formula.functions[attr[0]].names)
        return {"op": op, "kind": "unit" if attr[0] in trained_ops else "torch", "name": name}
    if op == "gather":
        return {"op": op, "kind": "torch", "name": formula.slot(*attr).name}
    return {"op": op, "kind": OPERATORS[op].kind}


def to_networkx(formula: Formula, graph: Graph, trained_ops: Collection[int]) -> Any:
    """A read-only MultiDiGraph whose `graph["outputs"]` lists the ids of the results."""
    dag = nx.MultiDiGraph(outputs=tuple(output.id for output in graph.outputs))
    for node in graph.ordered():
        dag.add_node(node.id, origin=node.origin, **_attributes(formula, node, trained_ops))
        for position, arg in enumerate(node.args):
            dag.add_edge(arg.id, node.id, position=position)
    return nx.freeze(dag)
