"""Special functions whose nodes are not one C expression: with several results, or with a table from the units."""

import torch

from ...ir.graph import Graph, Node, walk
from ...ir.interpreter import interpret, on_tensors
from ...ir.record import OPERATORS

_TABLE_OF_FACTORIALS = ("factorial_factors", "shifted", "look_up")


def has_c_form(node: Node) -> bool:
    """Whether C can compute this function at these arguments."""
    if node.op == "holomorphic":
        return bool(OPERATORS[node.attr].c_complex)
    if node.op == "scaled_special" and node.attr.is_complex:
        return bool(OPERATORS[node.attr.name].c_complex)
    if node.op == "look_up":
        return not any(OPERATORS[part.op].reads_tensor for part in walk(node.args[:1]))
    name, args = (node.attr.name, node.args[::2]) if node.op == "scaled_special" else (node.op, node.args)
    record = OPERATORS[name]
    return name in _TABLE_OF_FACTORIALS or bool(record.c and (not record.c_applies or record.c_applies(*args)))


def _scaled_part(call: Node, position: int) -> Node:
    """The real mantissa, the imaginary one, or the exponent of a `scaled_special`."""
    record, graph = OPERATORS[call.attr.name], call.graph
    pairs = [f"{{{i}}}, {{{i + 1}}}" for i in range(0, len(call.args), 2)]
    args = [f"within_range({pair})" for pair in pairs]
    is_rounded = " || ".join(f"is_beyond_range({pair})" for pair in pairs)

    def field(value: str, name: str) -> Node:
        return graph.add("C expression", call.args, f"unless_rounded({value}, {is_rounded}).{name}")

    if not call.attr.is_complex:
        value = (record.c_scaled or f"wide({record.c}, 0)").format(*args)
        return graph.constant(0.0) if position == 1 else field(value, "exponent" if position else "mantissa")
    assert record.c_complex is not None
    re, im = (record.c_complex.format(*args, part) for part in (0, 1))
    return field(
        (f"aligned({re}, {im})", f"aligned({im}, {re})")[position % 2], "mantissa" if position < 2 else "exponent"
    )


def _factorial(table: Node, n: Node, smooth: Node) -> Node:
    """The units' weights are folded by now, so the table of their products is a constant."""
    like = torch.zeros((), dtype=torch.float64, device="cpu")
    values = interpret([table], on_tensors(like))[table].numpy()
    is_listed = (n >= 0) & (n < len(values)) & n.call("eq", n.call("floor")) & (smooth < torch.inf)
    return is_listed.select(n.graph.add("lookup", (n,), values.tobytes()), smooth)


def with_special_steps(graph: Graph) -> Graph:
    """`graph` with steps that the C writers know in place of those nodes, where they have a C form."""

    def rule(new: Graph, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op == "look_up" and has_c_form(node):
            return _factorial(*args)
        if node.op != "item" or args[0].op not in ("holomorphic", "scaled_special") or not has_c_form(args[0]):
            return None
        if args[0].op == "scaled_special":
            return _scaled_part(args[0], node.attr)
        template = f"to_double({OPERATORS[args[0].attr].c_complex})".format("{0}", "{1}", node.attr)
        return new.add("C expression", args[0].args, template)

    return graph if graph.ops.isdisjoint(("look_up", "holomorphic", "scaled_special")) else graph.rewrite(rule)
