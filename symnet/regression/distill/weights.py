"""Models whose weights spell a formula: reading that formula, and rounding and pruning it."""

import contextlib
import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import sympy
import torch
from torch import nn

from symnet.errors import SymnetError
from symnet.module import Net
from symnet.regression.constants import POWERS, WEIGHTS
from symnet.regression.description_length import describe
from symnet.regression.distill.samples import Samples
from symnet.regression.expression import from_expression
from symnet.regression.model import FREE, PIVOT, Exact, Factor, Node, Term, nodes, product, substituted, total
from symnet.regression.running import available_trainer
from symnet.regression.simplify import simplify
from symnet.regression.table import Table
from symnet.regression.trainer import Candidate, NumPyTrainer
from symnet.trained_ops.layers import NALU, Layer

# As shares of the output's spread: what rounding may change at next to no cost, at most and at least.
COARSEST, _FINEST = 0.005, 1e-6
_EVIDENCE = 15
# A number within this share of a simple one was probably on its way there.
_NEAR = 0.05
_MOST_WEIGHTS = 64


def has_layers(model: Any) -> bool:
    """Whether the model is one of the paper's layers, or a sequence of them."""
    layers = list(model) if isinstance(model, nn.Sequential) else [model]
    return bool(layers) and all(isinstance(layer, Layer) for layer in layers)


@torch.no_grad()
def read_layers(model: Any, samples: Samples) -> list[Node]:
    """The formula of each output, with each gate at its mean on the samples. There are none for a large model."""
    layers: list[Any] = list(model) if isinstance(model, nn.Sequential) else [model]
    if sum(layer.W_hat.numel() for layer in layers[:-1]) + layers[-1].in_features > _MOST_WEIGHTS:
        return []
    values = torch.tensor(samples.columns.T).to(layers[0].W_hat)
    bases: list[Any] = list(range(len(samples.columns)))
    for layer in layers:
        gates = torch.ones(layer.out_features)
        if isinstance(layer, NALU):
            logits = values @ layer.G.T if layer.gate == "input" else layer.G[None]
            gates = (logits * layer.log_base).sigmoid().nanmean(0)
        rows = zip(layer.W.tolist(), gates.tolist(), strict=True)
        bases, values = [_unit(bases, weights, gate) for weights, gate in rows], layer(values)
    return bases


def _unit(bases: list[Any], weights: list[float], gate: float) -> Node:
    """gate·Σ w·x + (1 - gate)·Π |x|^w. Training only approaches -1, 0 and 1, so a number near one is taken for it."""

    def limit(number: float) -> float:
        return float(round(number)) if abs(number - round(number)) < _NEAR else number

    def term(weight: float, *factors: Factor) -> Term:
        return Term(weight, factors, FREE * (abs(weight) != 1))

    gate, pairs = limit(gate), [(base, limit(weight)) for base, weight in zip(bases, weights, strict=True)]
    terms = [term(gate * weight, Factor(base)) for base, weight in pairs]
    terms.append(term(1 - gate, *(Factor(base, weight, False, abs(weight) != 1) for base, weight in pairs if weight)))
    return total(*[each for each in terms if each.weight] or [Term(0.0)])


def read_net(model: Any, samples: Samples) -> list[Node]:
    """The formula of each output of a compiled module. There are none if it holds a solver or a user's function."""
    if not isinstance(model, Net) or model.functions or model.domain != "real":
        return []
    with contextlib.suppress(SymnetError):
        nets = [_read_formula(expr, samples.signature.leaves.values()) for expr in _entries(model.to_sympy())]
        if all(nets) and len(nets) == len(samples.targets):
            return list(filter(None, nets))
    return []


def _read_formula(expr: sympy.Expr, inputs: Collection[sympy.Expr]) -> Node | None:
    """With its floats set free. None if it has a part that the engine could only take as a further column."""
    columns = list(inputs)
    net = _trainable(from_expression(expr, columns, exact=True))
    return net if len(columns) == len(inputs) else None


def _entries(formula: Any) -> Iterator[sympy.Expr]:
    formula = formula.tolist() if isinstance(formula, sympy.MatrixBase | sympy.NDimArray) else formula
    if isinstance(formula, dict | list | tuple):
        for part in formula.values() if isinstance(formula, dict) else formula:
            yield from _entries(part)
    else:
        yield formula


def _trainable(node: Node) -> Node:
    """`sign(x)*Abs(x)**2.9` becomes one factor, which can be `x**3`."""

    def is_float(number: float) -> bool:
        return isinstance(number, Exact) and number.expr.has(sympy.Float)

    terms = []
    for weight, written, mode in node.terms:
        factors = []
        for base, power, odd, _ in written:
            if isinstance(base, Node):
                base = _trainable(base)
                if base.function in ("abs", "sign(_0)"):
                    power, odd = (power, False) if base.function == "abs" else (0.0, odd)
                    base = _opened(total(*base.terms))
            factors.append(Factor(base, float(power), odd, is_float(power)))
        terms.append(Term(float(weight), product(factors), FREE if is_float(weight) else mode & PIVOT))
    return Node(node.function, tuple(terms))


def _opened(base: int | Node) -> int | Node:
    """Without needless brackets."""
    if isinstance(base, Node) and base.function == "sum" and len(base.terms) == 1:
        weight, factors, mode = base.terms[0]
        if weight == 1 and not mode & FREE and len(factors) == 1 and factors[0][1:] == (1, True, False):
            return _opened(factors[0].base)
    return base


def training_precision(net: Node) -> float:
    """How much rounding may change, from how close training has brought the numbers to simple ones.

    Exponents of 2.0000001 show that the data were clean, and so that a term of 0.001*z beside them is real.
    """
    terms = [term for node in nodes(net) for term in node.terms]
    weights = [min(abs(abs(term.weight) / simple - 1) for simple in WEIGHTS) for term in terms if term.mode & FREE]
    powers = [min(abs(f.power - simple) for simple in POWERS if simple) for t in terms for f in t.factors if f.free]
    near = [distance for distance in weights + powers if distance < _NEAR]
    if min(near, default=1) < _FINEST:
        return _FINEST
    return min(10 * float(np.median(near)), COARSEST) if near else COARSEST


def _without_a_term(net: Node) -> Iterator[Node]:
    for node in nodes(net):
        for position in range(len(node.terms)) if len(node.terms) > 1 and type(node.function) is str else ():
            yield substituted(net, node, node._replace(terms=node.terms[:position] + node.terms[position + 1 :]))


def rounded(net: Node, table: Table, precision: float) -> Node:
    """Rounds numbers and drops terms while that shortens the description. Errors below `precision` cost little."""
    table = replace(table, precision=max(precision * float(np.std(table.weights * table.goal)), table.precision))
    trainers = available_trainer()(table), NumPyTrainer(table)
    least = math.inf
    while True:
        candidates = [Candidate(each) for each in (net, *(_without_a_term(net) if least < math.inf else ()))]
        # The trainer in C leaves out a network that is too large for it.
        trained = trainers[0].train(candidates, _EVIDENCE) or trainers[1].train(candidates[:1], _EVIDENCE)
        lengths = {
            simple: describe(simple, table.column_signs).nats + _EVIDENCE / 2 * math.log(cost + table.floor)
            for raw, cost in trained
            if (simple := simplify(raw, table.column_signs))
        }
        if not lengths or min(lengths.values()) > least - 0.1:
            return net
        net, least = min(lengths.items(), key=lambda pair: pair[1])
