"""What `explain` and `draw` call each node: T1, T2, ... as in the paper, and S1, S2, ... for sign nodes."""

import itertools
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from symnet.compiler.frontend.naming import head, name_of
from symnet.compiler.ir.formula import Formula
from symnet.compiler.ir.graph import Graph, Node, Number, as_float, users_of
from symnet.compiler.operators import OPERATORS
from symnet.inspection.formatting import number_text, printable
from symnet.state import ModuleState
from symnet.trained_ops.layers import GNAC, GNALU, NALU
from symnet.trained_ops.library import MEANINGS

_LONGEST = 48
_MOST_OPERANDS = 6
_LOGIC, _SUM, _PRODUCT, _POWER, _ATOM = range(5)


class Text(NamedTuple):
    text: str
    binding: int = _ATOM

    def within(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


class Label(NamedTuple):
    name: str
    step: str  # in terms of the operands' names
    subexpression: str  # in terms of the inputs, as far as that is short


def is_leaf(node: Node) -> bool:
    """An input, a parameter, a weight or a number."""
    return OPERATORS[node.op].is_structural and not OPERATORS[node.op].arity


def label_nodes(formula: Formula, graph: Graph) -> dict[Node, Label]:
    """A label for each node of a graph that was derived from `formula`."""
    labels: dict[Node, Label] = {}
    names: dict[Node, Text] = {}
    written: dict[Node, Text] = {}
    # The same with the signs left in, which is what a run of magnitudes comes to when it gets its sign back.
    signed: dict[Node, Text] = {}
    counts: Counter[str] = Counter()
    for node in graph.ordered():
        if is_leaf(node):
            names[node] = written[node] = signed[node] = _leaf(formula, node)
            labels[node] = Label(names[node].text, "", names[node].text)
            continue
        letter = "S" if OPERATORS[node.op].kind == "sign" else "T"
        counts[letter] += 1
        names[node] = Text(f"{letter}{counts[letter]}")
        step = _combine(formula, node, [names[arg] for arg in node.args])
        whole = _combine(formula, node, [written[arg] for arg in node.args])
        if node.op == "apply_sign":
            whole = signed.get(node.args[0], whole)
        elif (passed := OPERATORS[node.op].passes_on) is not None:
            whole = written[node.args[passed]]
        elif node.args and _has_one_result(node.args[0]):
            whole = written[node.args[0]]
        written[node] = whole if len(whole.text) <= _LONGEST else names[node]
        if node.op == "magnitude":
            signed[node] = written[node.args[0]]
        elif node.op != "unit" or not node.attr.multiplicative:
            signed[node] = written[node]
        elif all(arg in signed for arg in node.args):
            text = _combine(formula, node, [signed[arg] for arg in node.args])
            signed |= {node: text} if len(text.text) <= _LONGEST else {}
        labels[node] = Label(names[node].text, step.text, (whole if len(whole.text) <= _LONGEST else step).text)
    return labels


def label_parts(formula: Formula) -> tuple[dict[Node, Label], dict[Node, Node]]:
    """The formula cut into parts P1, P2, ..., and for each node the part that it is written in.

    A node is a part of its own if it is a result, is used more than once, or would make its user too long.
    """
    users = users_of(formula.graph)
    labels: dict[Node, Label] = {}
    texts: dict[Node, Text] = {}
    numbers = itertools.count(1)

    def cut(node: Node) -> None:
        labels[node] = Label(f"P{next(numbers)}", texts[node].text, texts[node].text)
        texts[node] = Text(labels[node].name)

    for node in formula.graph.ordered():
        if is_leaf(node):
            texts[node] = _leaf(formula, node)
            labels[node] = Label(texts[node].text, "", texts[node].text)
            continue
        inline = sorted((arg for arg in node.args if arg not in labels), key=lambda arg: len(texts[arg].text))
        while len(_combine(formula, node, [texts[arg] for arg in node.args]).text) > _LONGEST and inline:
            if len(node.args) > _MOST_OPERANDS:
                break  # only the first few are written in any case
            cut(inline.pop())
        texts[node] = _combine(formula, node, [texts[arg] for arg in node.args])
        if len(users[node]) > 1 or users[node] == [None] or len(texts[node].text) > _LONGEST:
            cut(node)
    homes: dict[Node, Node] = {}
    for node in reversed(formula.graph.ordered()):
        user = users[node][0]
        homes[node] = node if node in labels or user is None else homes[user]
    return labels, homes


def computed_by(net: ModuleState, node: Node) -> str:
    """The unit, or the kind of node, that does the work."""
    attributes = net.dag.nodes[node.id]
    if node.op == "unit":
        if node.attr.tuned:
            return f"tuned {'G-NALU' if node.attr.multiplicative else 'G-NAC'} {node.attr.name}"
        layer = net.units[node.attr.name].layer_list()[-1]
        return (
            f"{'G-' * isinstance(layer, GNAC | GNALU)}{'NALU' if isinstance(layer, NALU) else 'NAC'} {node.attr.name}"
        )
    if node.op == "invoke":
        return "trained unit" if attributes["kind"] == "unit" else "user's function"
    return {"sign": "sign node", "torch": f"torch {node.op}"}.get(attributes["kind"], attributes["kind"])


def _has_one_result(call: Node) -> bool:
    if OPERATORS[call.op].has_body:
        return bool(call.attr.results == 2)  # a value and a status
    return call.op == "invoke" and len(call.attr[1]) == 1 and not any(call.attr[1][0][1])


def _leaf(formula: Formula, node: Node) -> Text:
    if node.op in ("input", "parameter"):
        return Text(printable(name_of(formula.slot(node.op, node.attr[0]).element(node.attr[1]))))
    if node.op == "weight":
        return Text(f"{node.attr[0]}[{node.attr[1][0]}]")
    return Text(printable(head(node.attr))) if node.op == "number" else _number(node.attr)


def _number(value: Number) -> Text:
    short = isinstance(value, int | Fraction) and max(abs(value.numerator), value.denominator) < 10**9
    text = str(value) if short else number_text(as_float(value), 8)
    return Text(text, _SUM if text.startswith("-") else _PRODUCT if "/" in text else _ATOM)


def _combine(formula: Formula, node: Node, operands: Sequence[Text]) -> Text:
    op, attr, record = node.op, node.attr, OPERATORS[node.op]
    if record.notation:
        return Text(record.notation.format(*(operand.text for operand in operands)))
    if record.infix:
        return Text(f" {record.infix} ".join(operand.within(_SUM) for operand in operands), _LOGIC)
    if op == "unit" and not attr.tuned:
        multiplicative, weights = MEANINGS[attr.name]
        gain = int(attr.gain) if attr.gain % 1 == 0 else attr.gain
        return _product(operands, [weight * gain for weight in weights]) if multiplicative else _sum(operands, weights)
    if record.is_arithmetic:
        start = (_sum if op == "sum" else _product)(operands[:_MOST_OPERANDS], attr[:_MOST_OPERANDS])
        more = f" {'+' if op == 'sum' else '*'} {len(operands) - _MOST_OPERANDS:,} more"
        return Text(start.text + more, _SUM) if len(operands) > _MOST_OPERANDS else start
    if op in ("apply_sign", "sign_product"):
        return _product(operands, (1, 1))
    if op == "negate":
        return _sum(operands, (-1,))
    if op == "pow":
        return Text(f"{operands[0].within(_ATOM)}^{operands[1].within(_ATOM)}", _POWER)
    if op == "select":
        return Text(f"{operands[1].within(_SUM)} if {operands[0].text} else {operands[2].within(_SUM)}", _LOGIC)
    if op == "item":
        return Text(f"{operands[0].text}[{attr}]")
    listed = ", ".join(
        [operand.text for operand in operands[:_MOST_OPERANDS]] + ["…"] * (len(operands) > _MOST_OPERANDS)
    )
    if record.has_body:  # by the name that it has in the formula: Sum, Integral
        return Text(f"{formula.graph.nodes[node.origin].op}({listed})")
    if op == "gather":
        return Text(f"{printable(formula.slot(*attr).name)}[{listed}]")
    if op in ("function", "invoke"):
        names = formula.functions[attr[0]].names
        return Text(f"{printable(names[attr[1]] if op == 'function' else ','.join(names))}({listed})")
    return Text(f"{attr.name if op == 'unit' else op}({listed})")


def _sum(terms: Sequence[Text], signs: Sequence[Number]) -> Text:
    parts = [
        f" + {term.text}" if sign > 0 else f" - {term.within(_PRODUCT)}"
        for term, sign in zip(terms, signs, strict=True)
    ]
    text = "".join(parts).replace(" + -", " - ") if len(parts) > 1 else parts[0]
    return Text(text[3:] if text.startswith(" +") else f"-{text[3:]}", _SUM)


def _product(factors: Sequence[Text], exponents: Sequence[Number]) -> Text:
    above: list[Text] = []
    below: list[Text] = []
    for factor, exponent in zip(factors, exponents, strict=True):
        if abs(exponent) == 0.5:
            factor = Text(f"sqrt({factor.text})")
        elif abs(exponent) != 1:
            factor = Text(f"{factor.within(_ATOM)}^{_number(max(exponent, -exponent)).within(_ATOM)}", _POWER)
        (above if exponent > 0 else below).append(factor)
    if len(above) == 1 and not below:
        return above[0]
    numerator = "*".join(factor.within(_PRODUCT) for factor in above) or "1"
    return Text("/".join([numerator, *(factor.within(_POWER) for factor in below)]), _PRODUCT)
