"""`trainable="units"`: each sum and product that depends on the inputs becomes one wide unit of its own."""

from symnet.trained_ops.errors import SymnetValueError
from symnet.trained_ops.library import MEANINGS, Library
from symnet.trained_ops.tuned import TunedUnit

from ...ir.attributes import Element, UnitCall
from ...ir.formula import TunedNode as TunedNode
from ...ir.graph import Graph, Node, Number, as_float, users_of
from ...ir.record import OPERATORS, flat


def reached_by_gradients(graph: Graph) -> set[Node]:
    """All nodes but those that stand only in conditions, floors and indices."""
    reached = set(graph.outputs)
    for node in reversed(graph.ordered()):
        operator = OPERATORS[node.op]
        if node in reached and operator.partials is not flat:
            reached.update(arg for position, arg in enumerate(node.args) if position not in operator.fixed_arguments)
    return reached


def tune(graph: Graph, *, is_complex: bool) -> tuple[Graph, dict[str, TunedNode]]:
    """The graph with tuned `unit` nodes, and their places by name: sum0, product1, ... from the leaves up."""
    places: dict[str, TunedNode] = {}
    users, reached = users_of(graph), reached_by_gradients(graph)
    varying: set[Node] = set()

    def unit(node: Node, args: list[Node], written: list[Number], multiplicative: bool) -> Node:
        name = f"{'product' if multiplicative else 'sum'}{len(places)}"
        places[name] = TunedNode(node.origin, multiplicative, tuple(written))
        # Signs follow the exponent as it was written, so a negative base stays real wherever training takes it.
        signed = multiplicative and not is_complex
        odd = tuple(bool(weight % 2) if signed and weight % 1 == 0 else None for weight in written)
        return args[0].graph.add("unit", tuple(args), UnitCall(name, multiplicative, odd, tuned=True))

    def rule(new: Graph, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op != "input" and varying.isdisjoint(node.args):
            return None
        varying.add(node)
        if node not in reached:
            return None
        if node.op == "sum":
            return unit(node, list(args), list(node.attr), False)
        if node.op != "product":
            return None
        powers = list(zip(args, node.attr, node.args, strict=True))
        fixed = [(arg, exponent) for arg, exponent, old in powers if old not in varying]
        factors, exponents = zip(*((arg, exponent) for arg, exponent, old in powers if old in varying), strict=True)
        product = unit(node, list(factors), list(exponents), True)
        if not fixed:
            return product
        product = new.product(*zip(*fixed, (product, 1), strict=True))
        # A numeric factor is tuned as a term's weight: that of the sum above it, or else of a sum of one term.
        has_number = any(arg.op in ("constant", "number") for arg, _ in fixed)
        in_sums_only = all(user is not None and user.op == "sum" for user in users[node])
        return unit(node, [product], [1], False) if has_number and not in_sums_only else product

    return graph.rewrite(rule), places


def new_tuned_unit(place: TunedNode, library: Library) -> TunedUnit:
    """A unit whose weights are the written ones times what the library's unit for each has learned."""

    def learned(written: Number) -> float:
        if place.multiplicative:
            name = "sqrt" if written % 1 else "mul" if written > 0 else "div"
        else:
            name = "add" if written > 0 else "sub"
        layers = library[name].read_out()
        if len(layers) > 1:
            raise SymnetValueError(
                f'trainable="units" starts from single-layer units, and those of {library.name!r} have more layers. '
                'Use ops="exact", or unfreeze() to train the library itself'
            )
        return as_float(written * (layers[0].weights[0][-1] / MEANINGS[name].weights[-1]))

    return TunedUnit([learned(written) for written in place.written], multiplicative=place.multiplicative)


def open_tuned(graph: Graph, call: UnitCall, args: tuple[Node, ...]) -> Node:
    """A tuned unit's formula in plain operators, with its live weights as `weight` leaves."""
    weights = [graph.add("weight", (), Element(call.name, (position,))) for position in range(len(args))]
    if not call.multiplicative:
        return graph.sum(arg * weight for arg, weight in zip(args, weights, strict=True))
    ops = ({None: "live_power", False: "even_power", True: "odd_power"}[odd] for odd in call.odd)
    return graph.product(arg.call(op, weight) for arg, op, weight in zip(args, ops, weights, strict=True))


def opened(graph: Graph) -> Graph:
    """`graph` with `open_tuned` for each tuned unit."""
    return graph.rewrite(
        lambda new, node, args: open_tuned(new, node.attr, args) if node.op == "unit" and node.attr.tuned else None
    )
