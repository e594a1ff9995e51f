"""The boxes and arrows of a picture, in as much detail as can be read."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import networkx as nx
import numpy as np

from symnet.compiler.frontend.naming import natural_order
from symnet.compiler.ir.formula import Layout
from symnet.compiler.ir.graph import Graph, Node
from symnet.inspection.formatting import printable
from symnet.inspection.labels import computed_by, is_leaf, label_nodes, label_parts
from symnet.state import ModuleState

_STAGES = 8
_MOST_NAMES = 8
_COUNTED = {"unit": "unit", "sign": "sign node", "torch": "torch node", "loop": "loop"}


class Box(NamedTuple):
    kind: str
    title: str
    notes: tuple[str, ...] = ()
    is_bare_sign: bool = False  # it carries ±1, not a value


@dataclass
class Sketch:
    caption: str
    boxes: dict[str, Box] = field(default_factory=dict)
    arrows: list[tuple[str, str]] = field(default_factory=list)


def sketch(net: ModuleState, most_nodes: int, most_crossed: float) -> Sketch:
    """Every node if there are few, else the formula's parts, else stages."""
    census = _census(Counter(kind for _, kind in net.dag.nodes(data="kind"))) or "no operations"

    def fits(drawn: Sketch) -> bool:
        boxes = sum(box.kind != "result" for box in drawn.boxes.values())
        return boxes <= most_nodes and len(drawn.arrows) <= 3 * most_nodes and _rows_crossed(drawn) <= most_crossed

    is_small = sum(kind != "constant" for _, kind in net.dag.nodes(data="kind")) <= most_nodes
    if is_small and fits(drawn := _every_node(net, Sketch(census))):
        return drawn
    if fits(drawn := _by_part(net, Sketch(f"{census}, grouped by the formula's parts"))):
        return drawn
    return _by_stage(net, Sketch(f"{census}, grouped by their distance from the inputs"))


def _rows_crossed(drawn: Sketch) -> int:
    """The arrows' lengths in rows of boxes, if each box stands as near to the results as it can."""
    generations = nx.topological_generations(nx.DiGraph(drawn.arrows).reverse())
    rows = {key: row for row, keys in enumerate(generations) for key in keys}
    return sum(rows[source] - rows[target] for source, target in drawn.arrows)


def _census(kinds: Counter[str]) -> str:
    return ", ".join(
        f"{kinds[kind]:,} {noun}{'s' * (kinds[kind] > 1)}" for kind, noun in _COUNTED.items() if kinds[kind]
    )


def _result_names(layout: Layout, name: str = "result") -> Iterator[str]:
    if layout.kind == "scalar" or layout.shape is not None:
        yield from (f"{name}{list(index) or ''}" for index in np.ndindex(layout.shape or ()))
    else:
        for place, part in enumerate(layout.parts):
            yield from _result_names(part, printable(str(layout.keys[place])) if layout.keys else f"{name}[{place}]")


def _connect(net: ModuleState, drawn: Sketch, graph: Graph, boxes: dict[Node, Box], homes: dict[Node, Node]) -> Sketch:
    """`homes` gives, for a node that has no box, the node in whose box it is written."""
    # A constant is already written in the box that uses it.
    outputs = set(graph.outputs)
    shown = {node: f"n{node.id}" for node, box in boxes.items() if box.kind != "constant" or node in outputs}
    drawn.boxes = {key: boxes[node] for node, key in shown.items()}
    uses = ((arg, homes.get(node, node)) for node in graph.ordered() for arg in node.args if arg in shown)
    drawn.arrows = [(shown[arg], shown[user]) for arg, user in dict.fromkeys(uses)]
    for place, (output, name) in enumerate(zip(graph.outputs, _result_names(net.compiled.formula.layout), strict=True)):
        drawn.boxes[f"r{place}"] = Box("result", name)
        drawn.arrows.append((shown[output], f"r{place}"))
    return drawn


def _every_node(net: ModuleState, drawn: Sketch) -> Sketch:
    boxes = {}
    for node, label in label_nodes(net.compiled.formula, net.compiled.unit_graph).items():
        kind = net.dag.nodes[node.id]["kind"]
        notes = (computed_by(net, node),) if kind == "unit" else ()
        title = f"{label.name} = {label.step}" if label.step else label.name
        boxes[node] = Box(kind, title, notes, node.op in ("sign_of", "sign_product"))
    return _connect(net, drawn, net.compiled.unit_graph, boxes, {})


def _by_part(net: ModuleState, drawn: Sketch) -> Sketch:
    labels, homes = label_parts(net.compiled.formula)
    made_of: dict[Node | None, Counter[str]] = defaultdict(Counter)
    for _, attributes in net.dag.nodes(data=True):
        made_of[homes.get(net.compiled.formula.graph.nodes[attributes["origin"]])][attributes["kind"]] += 1
    boxes = {}
    for node, label in labels.items():
        if is_leaf(node):
            boxes[node] = Box(node.op if node.op in ("input", "parameter") else "constant", label.name)
        else:
            census = _census(made_of[node])
            kind = next((kind for kind in ("loop", "unit", "torch") if made_of[node][kind]), "group")
            boxes[node] = Box(kind, f"{label.name} = {label.step}", (census,) * bool(census))
    _connect(net, drawn, net.compiled.formula.graph, boxes, homes)
    # Each part names the inputs that it reads, so one box for them all saves a sheaf of arrows.
    inputs = {key: drawn.boxes.pop(key).title for key, box in list(drawn.boxes.items()) if box.kind == "input"}
    if inputs:
        drawn.boxes["input"] = _leaves_box("input", list(inputs.values()))
    drawn.arrows = list(dict.fromkeys(("input" if source in inputs else source, user) for source, user in drawn.arrows))
    return drawn


def _leaves_box(kind: str, names: list[str]) -> Box:
    first = [printable(name) for name in sorted(names, key=natural_order)[:_MOST_NAMES]]
    if len(names) > _MOST_NAMES:
        return Box(kind, ", ".join([*first, "…"]), (f"{len(names):,} {kind}s",))
    return Box(kind, ", ".join(first))


def _by_stage(net: ModuleState, drawn: Sketch) -> Sketch:
    nodes = net.compiled.unit_graph.ordered()
    depths: dict[Node, int] = {}
    for node in nodes:
        depths[node] = 1 + max(depths[arg] for arg in node.args) if node.args else 0
    width = max(1, -(-max(depths.values(), default=0) // _STAGES))
    keys: dict[Node, str] = {}
    members: dict[str, list[dict[str, str]]] = defaultdict(list)
    for node in nodes:
        attributes = net.dag.nodes[node.id]
        if attributes["kind"] != "constant":
            keys[node] = f"stage{(depths[node] - 1) // width + 1}" if node.args else attributes["kind"]
            members[keys[node]].append(attributes)
    for key, inside in members.items():
        if key in ("input", "parameter"):
            drawn.boxes[key] = _leaves_box(key, [each["name"] for each in inside])
        else:
            ops = Counter(each["op"] for each in inside if each["kind"] != "sign" and not each.get("tuned"))
            commonest = ", ".join(f"{count:,} {op}" for op, count in ops.most_common(5))
            drawn.boxes[key] = Box("group", _census(Counter(each["kind"] for each in inside)), (commonest,) * bool(ops))
    outputs = net.compiled.unit_graph.outputs
    drawn.boxes["result"] = Box("result", f"{len(outputs):,} results" if len(outputs) != 1 else "result")
    arrows = [(keys[arg], keys[node]) for node in keys for arg in node.args if arg in keys and keys[arg] != keys[node]]
    drawn.arrows = list(dict.fromkeys(arrows + [(keys[output], "result") for output in outputs if output in keys]))
    return drawn
